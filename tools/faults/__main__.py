"""`python -m tools.faults [SCENARIO...]`, from a checkout. A failed scenario's folder is kept."""

import argparse
import shutil
import sys
import tempfile
import traceback
from pathlib import Path

from intern_jax.files.cache import cache_folder
from tools.faults import many_hosts, one_host
from tools.faults.lab import open_lab

SCENARIOS = {
    scenario.__name__: scenario
    for scenario in (
        *(one_host.kills, one_host.stops, one_host.damage, one_host.file_size_limit, one_host.full_disk),
        *(one_host.bad_steps, many_hosts.same_curve, many_hosts.dead_hosts),
        *(many_hosts.slow_and_frozen_while_unwatched, many_hosts.errors_on_two_hosts, many_hosts.elastic),
    )
}


def main() -> int:
    parser = argparse.ArgumentParser("python -m tools.faults")
    parser.add_argument("scenarios", nargs="*", choices=SCENARIOS, help="default: all")
    failed = False
    for name in parser.parse_args().scenarios or SCENARIOS:
        folder = Path(tempfile.mkdtemp(prefix=f"faults-{name}-"))
        try:
            with open_lab(folder, cache_folder()) as lab:
                print(f"{name}: {SCENARIOS[name](lab)}", flush=True)
            shutil.rmtree(folder)
        except Exception:
            failed = True
            print(f"{name}: FAILED, see {folder}\n{traceback.format_exc()}", flush=True)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
