"""`intern-jax COMMAND`. Commands import what they need as they run, so that `--help` is instant."""

import argparse
import importlib
import logging
import os
import sys
import traceback
from collections.abc import Sequence

from intern_jax.errors import UserError

COMMANDS = ("train", "tokenize", "export")


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("intern-jax", description="InternLM2 in JAX, for GPU meshes.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name in COMMANDS:
        module = importlib.import_module(f"intern_jax.cli.{name}")
        summary = (module.__doc__ or "").partition("\n")[0]
        command = commands.add_parser(name, help=summary, description=module.__doc__, allow_abbrev=False)
        module.add_arguments(command)
        command.set_defaults(run=module.run, parser=command)
    arguments, rest = parser.parse_known_args(argv)
    if rest and "overrides" not in arguments:
        arguments.parser.error(f"unrecognized arguments: {' '.join(rest)}")
    arguments.overrides = rest

    _show_log()
    try:
        arguments.run(arguments)
    except UserError as error:
        print(f"error: {error}", file=sys.stderr)
        return _failed(1)
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return _failed(130)
    except Exception:
        traceback.print_exc()
        return _failed(1)
    return 0


def _show_log() -> None:
    logger = logging.getLogger("intern_jax")
    logger.handlers, logger.propagate = [logging.StreamHandler(sys.stdout)], False
    logger.setLevel(logging.INFO)


def _failed(status: int) -> int:
    """In a cluster, an orderly exit would wait for the other hosts while they wait for this one."""
    if "jax" in sys.modules and sys.modules["jax"].distributed.is_initialized():
        sys.stdout.flush()
        os._exit(status)
    return status


if __name__ == "__main__":
    sys.exit(main())
