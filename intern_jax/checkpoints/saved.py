"""One of our own checkpoints: arrays that Orbax wrote, and a record that describes and checks them."""

import functools
import hashlib
import json
from typing import Any

import jax
import orbax.checkpoint as ocp
from etils import epath
from jax import lax
from jax import numpy as jnp

from intern_jax.errors import UserError

FORMAT_VERSION = 1
# Written last: a folder without it is a save that never finished.
RECORD = "record.json"
ARRAYS = "state"


class DamagedCheckpoint(UserError):
    def __init__(self, folder: epath.Path, cause: object) -> None:
        first_line = str(cause).strip().partition("\n")[0]
        super().__init__(f"the checkpoint {folder} is damaged or unreadable: {first_line[:200]}")


def record_text(record: dict[str, Any], checksums: Any) -> str:
    content = record | {"version": FORMAT_VERSION, "checksums": checksums}
    return json.dumps({"sha256": _digest(content), "content": content}, indent=1)


@jax.jit
def checksums(state: Any) -> Any:
    """A number for each array of 32-bit elements, which any changed bit changes and the mesh does not."""

    def checksum(array: jax.Array) -> jax.Array:
        index = jnp.uint32(0)
        for axis, size in enumerate(array.shape):
            index = index * size + lax.broadcasted_iota(jnp.uint32, array.shape, axis)
        # Odd multipliers lose no bit, and being different they tell misplaced elements apart.
        return jnp.sum(lax.bitcast_convert_type(array, jnp.uint32) * (2 * index + 1), dtype=jnp.uint32)

    return jax.tree.map(checksum, state)


class Checkpoint:
    def __init__(self, folder: epath.Path) -> None:
        self.folder = folder

    @functools.cached_property
    def record(self) -> dict[str, Any]:
        try:
            file = json.loads((self.folder / RECORD).read_bytes())
            record, digest = file["content"], file["sha256"]
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise DamagedCheckpoint(self.folder, f"{RECORD}: {error}") from None
        if digest != _digest(record):
            raise DamagedCheckpoint(self.folder, f"{RECORD} does not match its checksum")
        if record["version"] > FORMAT_VERSION:
            raise UserError(f"{self.folder} has format version {record['version']}: upgrade intern_jax to read it")
        return record

    def restore(self, abstract: Any) -> Any:
        """The arrays that `abstract` names, which may be only some, with its shardings."""
        arguments = ocp.checkpoint_utils.construct_restore_args(abstract)
        try:
            with ocp.PyTreeCheckpointer() as reader:
                request = ocp.args.PyTreeRestore(abstract, restore_args=arguments, partial_restore=True)
                state = reader.restore(self.folder / ARRAYS, request)
        except (MemoryError, jax.errors.JaxRuntimeError):
            raise
        except Exception as error:  # Orbax and TensorStore raise plain Exceptions, among others.
            raise DamagedCheckpoint(self.folder, error.__cause__ or error) from None
        for path, array in jax.tree.leaves_with_path(state):
            if not isinstance(array, jax.Array):
                raise DamagedCheckpoint(self.folder, f"{_name(path)} is missing")
        return state

    def verify(self, state: Any) -> None:
        """On several hosts, all must call this together."""
        for path, checksum in jax.tree.leaves_with_path(jax.device_get(checksums(state))):
            if checksum != functools.reduce(lambda nest, key: nest[key.key], path, self.record["checksums"]):
                raise DamagedCheckpoint(self.folder, f"{_name(path)} does not match its checksum")


def complete_steps(directory: epath.Path) -> list[int]:
    folders = directory.iterdir() if directory.exists() else ()
    return sorted(int(folder.name) for folder in folders if folder.name.isdecimal() and (folder / RECORD).exists())


def _name(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="/")


def _digest(content: Any) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
