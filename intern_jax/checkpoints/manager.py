"""A run's checkpoints: saving in the background, retention, and falling back past damaged ones."""

import concurrent.futures
import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import orbax.checkpoint as ocp
from etils import epath

from intern_jax.checkpoints import saved
from intern_jax.checkpoints.saved import Checkpoint, DamagedCheckpoint
from intern_jax.errors import UserError
from intern_jax.files.atomic import atomic_file
from intern_jax.mesh.hosts import from_all_hosts, is_first_host, on_first_host


class CheckpointManager:
    """All hosts call each method together. `retained` picks the steps to keep from those that exist."""

    def __init__(self, directory: epath.Path, retained: Callable[[list[int]], set[int]]) -> None:
        self.directory, self._retained = directory, retained
        self._writer = ocp.AsyncCheckpointer(ocp.PyTreeCheckpointHandler(), timeout_secs=3600)
        self._background = concurrent.futures.ThreadPoolExecutor(1)
        self._saving: concurrent.futures.Future | None = None

    def steps(self) -> list[int]:
        self.wait()
        return on_first_host(lambda: saved.complete_steps(self.directory))

    def save(self, step: int, state: Any, record: dict[str, Any]) -> None:
        """Returns once the arrays are off the devices."""
        self.wait()
        folder = self.directory / str(step)
        text = saved.record_text(record, jax.tree.map(int, jax.device_get(saved.checksums(state))))
        with self._reporting_failure(folder):
            self._writer.save(folder / saved.ARRAYS, ocp.args.PyTreeSave(state))
        self._saving = self._background.submit(self._finish, folder, text)

    def check(self) -> None:
        """Raises the error of a save that failed in the background."""
        if self._saving and self._saving.done():
            self.wait()

    def wait(self) -> None:
        saving, self._saving = self._saving, None
        if saving:
            saving.result()

    def restore_newest(
        self, abstract_for: Callable[[dict[str, Any]], Any], report: Callable[[str], None]
    ) -> tuple[dict[str, Any], Any] | None:
        """The record and state of the newest whole checkpoint. `abstract_for` sees each record before its arrays."""
        damaged: dict[int, str] = {}
        for step in reversed(self.steps()):
            checkpoint = Checkpoint(self.directory / str(step))
            try:
                with _on_all_hosts_or_none(checkpoint):
                    abstract = abstract_for(checkpoint.record)
                with _on_all_hosts_or_none(checkpoint):
                    state = checkpoint.restore(abstract)
                checkpoint.verify(state)
            except DamagedCheckpoint as error:
                damaged[step], state = str(error), None
                continue
            # Only now: when no checkpoint can be read, the fault is more likely the disk's or the network's.
            for bad_step, cause in damaged.items():
                place = on_first_host(lambda bad_step=bad_step: self._set_aside(bad_step))  # type: ignore[misc]
                report(f"{cause}; moved it to {place}, and resuming from step {step}")
            return checkpoint.record, state
        if damaged:
            raise UserError(
                f"{damaged[max(damaged)]}. No earlier one is whole: restore a copy, or name a new --workdir"
            )
        return None

    def discard_after(self, step: int) -> None:
        """Removes later checkpoints, and saves that never finished."""

        def discard() -> None:
            complete = saved.complete_steps(self.directory)
            folders = self.directory.iterdir() if self.directory.exists() else ()
            for number in sorted((int(folder.name) for folder in folders if folder.name.isdecimal()), reverse=True):
                if number > step or number not in complete:
                    self._remove(number)

        self.wait()
        on_first_host(discard)

    def _finish(self, folder: epath.Path, text: str) -> None:
        with self._reporting_failure(folder):
            self._writer.wait_until_finished()
            if not is_first_host():
                return
            if "://" in str(folder):
                (folder / saved.RECORD).write_text(text)  # An object appears whole.
            else:
                with atomic_file(str(folder / saved.RECORD)) as file:
                    file.write_text(text)
        steps = saved.complete_steps(self.directory)
        for step in set(steps) - self._retained(steps):
            self._remove(step)

    def _remove(self, step: int) -> None:
        folder = self.directory / str(step)
        # The record goes first, so that a half-removed checkpoint does not pass for a whole one.
        (folder / saved.RECORD).unlink(missing_ok=True)
        folder.rmtree(missing_ok=True)

    def _set_aside(self, step: int) -> str:
        places = (self.directory / f"{step}.damaged{'' if n == 1 else n}" for n in itertools.count(1))
        place = next(place for place in places if not place.exists())
        (self.directory / str(step)).rename(place)
        return str(place)

    @contextlib.contextmanager
    def _reporting_failure(self, folder: epath.Path) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:  # TensorStore reports a full disk as a ValueError.
            cause = "No space left on device" if "No space left" in str(error) else str(error).partition("\n")[0][:200]
            raise UserError(
                f"cannot save {folder} ({cause}). Earlier checkpoints are intact: fix it and rerun"
            ) from None


@contextlib.contextmanager
def _on_all_hosts_or_none(checkpoint: Checkpoint) -> Iterator[None]:
    """Damage may show on one host alone, since each reads its own shards."""
    damage = None
    try:
        yield
    except DamagedCheckpoint as error:
        damage = error
    if any(from_all_hosts(damage is not None)):
        raise damage or DamagedCheckpoint(checkpoint.folder, "another host could not read its part")
