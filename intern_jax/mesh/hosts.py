"""Starting JAX on one host or many, and what hosts have to agree on."""

import json
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import NamedSharding

from intern_jax.errors import UserError


@dataclass(frozen=True)
class Cluster:
    """Slurm and Open MPI supply whatever is left at None."""

    coordinator: str | None = None
    num_processes: int | None = None
    process_id: int | None = None


def join_cluster(cluster: Cluster, timeout_seconds: float) -> None:
    """Call before anything uses JAX. A process that is silent for `timeout_seconds` ends all the others."""
    given = [value is not None for value in vars(cluster).values()]
    # Only `srun` sets the step's variables: a batch script that has many tasks but runs one process has no cluster.
    launched = max(int(os.environ.get(name, 1)) for name in ("SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE")) > 1
    if not launched and not any(given):
        return
    if not launched and not all(given):
        raise UserError("outside Slurm and Open MPI, give all of --coordinator, --num_processes and --process_id")
    # That service would swallow SIGTERM, which the training loop handles.
    jax.config.update("jax_enable_preemption_service", False)
    # By default the coordinator listens on every interface, even when it is named by a loopback address.
    loopback = (cluster.coordinator or "").startswith(("127.", "localhost:", "[::1]:"))
    try:
        jax.distributed.initialize(
            cluster.coordinator,
            cluster.num_processes,
            cluster.process_id,
            coordinator_bind_address=cluster.coordinator if loopback else None,
            heartbeat_timeout_seconds=max(1, int(timeout_seconds)),
        )
    except (ValueError, IndexError) as error:
        raise UserError(
            f"cannot join the cluster with --coordinator=HOST:PORT {cluster.coordinator}: {error}"
        ) from None


def is_first_host() -> bool:
    return jax.process_index() == 0


def on_first_host(decide: Callable[[], Any]) -> Any:
    """Runs `decide` once. Every host gets its JSON-able answer, or raises its `UserError`."""
    if jax.process_count() == 1:
        return decide()
    message = b""
    if is_first_host():
        try:
            message = json.dumps({"answer": decide()}).encode()
        except UserError as error:
            message = json.dumps({"error": str(error)}).encode()
    size = int(multihost_utils.broadcast_one_to_all(np.int32(len(message))))
    # Each new size costs a compilation.
    padded = np.frombuffer(message.ljust(max(4096, 1 << size.bit_length())), np.uint8)
    reply = json.loads(np.asarray(multihost_utils.broadcast_one_to_all(padded), np.uint8).tobytes())
    if "error" in reply:
        raise UserError(reply["error"])
    return reply["answer"]


def from_all_hosts(value: Any) -> list[Any]:
    """Each host's small array, in the hosts' order."""
    return list(multihost_utils.process_allgather(np.asarray(value))) if jax.process_count() > 1 else [value]


def read_own_rows[Rows](take: Callable[[np.ndarray], Rows], indices: np.ndarray, sharding: NamedSharding) -> Rows:
    """The global batch for `indices` [micro-batches, rows], of which this host reads only its devices' rows."""
    columns = np.arange(indices.shape[1])
    needed = np.unique(
        [columns[index[1]] for index in sharding.addressable_devices_indices_map(indices.shape).values()]
    )

    def spread(part: np.ndarray) -> jax.Array:
        shape = (*indices.shape, *part.shape[2:])
        return jax.make_array_from_callback(shape, sharding, lambda at: part[:, needed.searchsorted(columns[at[1]])])

    return jax.tree.map(spread, take(indices[:, needed]))
