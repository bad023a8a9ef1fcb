"""Faults on one host. Each scenario checks the outcome, and returns what it saw."""

import random
import re
import shutil
import signal
import subprocess
import time

from tools.faults.lab import BATCH_SIZE, Lab, Run, read_lines


def kills(lab: Lab, count: int = 50) -> str:
    """A few kills come during start-up, a third are aimed at a save, and the rest follow a random step."""
    chance, settings = random.Random(0), {"steps": 30 * count + 100}
    began = time.monotonic()
    unbroken, broken = lab.run("unbroken", settings), lab.run("broken", settings)
    (host,) = unbroken.start()
    host.wait_for_step(1)
    start_up = time.monotonic() - began
    host.succeed()
    during_saves = 0
    for number, step in enumerate(sorted(chance.sample(range(1, 30 * count), count))):
        (host,) = broken.start()
        if number % 10 == 5:
            # Less than all of it, in case this start is quicker.
            time.sleep(chance.uniform(0, 0.7 * start_up))
        else:
            host.wait_for_step(step)
            time.sleep(chance.uniform(0, 0.03))
            if number % 3 == 0:
                host.wait_for(broken.is_saving)
        host.kill()
        assert host.status() == -signal.SIGKILL, host.output
        # An unfinished save of an earlier process is gone before this one compiles.
        during_saves += "Compiled" in host.output and broken.is_saving()
    broken.finish()
    assert during_saves and not broken.events("damaged_checkpoint")
    assert broken.state_hash() == unbroken.state_hash()
    assert broken.losses() == unbroken.losses() and len(broken.losses()) == settings["steps"]
    return (
        f"{count} kills, {during_saves} during a save: the same bytes after {settings['steps']} steps, each logged once"
    )


def stops(lab: Lab, ways: tuple[str, ...] = ("sigterm", "ctrl-c", "file")) -> str:
    """Only a stop can save here. While the first process runs, a second is refused."""
    run = lab.run("stops", {"steps": 10**6, "checkpoint.every": 0, "log_every": 50})
    for way in ways:
        (host,) = run.start()
        host.wait_for_step(1)
        if way == ways[0]:
            host.send(signal.SIGSTOP)  # to spare the processor
            (second,) = run.start()
            assert second.status() == 1 and second.output.startswith("error: another run is using"), second.output
            host.send(signal.SIGCONT)
        if way == "file":
            (run.path / "STOP").touch()
        else:
            # Twice, as when a launcher passes on what the whole process group got.
            host.send(signal.SIGINT if way == "ctrl-c" else signal.SIGTERM)
            time.sleep(0.02)
            host.send(signal.SIGINT if way == "ctrl-c" else signal.SIGTERM)
        host.succeed()
        stop = run.events("stop")[-1]
        assert stop["cause"] == ("file" if way == "file" else "signal") and stop["step"] == run.saved_steps()[-1]
    assert len(run.events("stop")) == len(ways) and not (run.path / "STOP").exists()
    return f"{', '.join(ways)}: saved at steps {run.saved_steps()}; a second run was refused"


def damage(lab: Lab) -> str:
    whole = lab.run("whole", {"steps": 60}).finish()
    arrays = max((whole.checkpoints / "60").rglob("d/*"), key=lambda path: path.stat().st_size)
    names = [arrays.relative_to(whole.checkpoints), "60/state/_METADATA", "60/record.json"]
    for number, (name, cut) in enumerate((name, cut) for name in names for cut in (True, False)):
        run = lab.run(f"damaged-{number}", whole.settings)
        shutil.copytree(whole.path, run.path)
        content = bytearray((run.checkpoints / name).read_bytes())
        content[len(content) // 2] ^= 1
        (run.checkpoints / name).write_bytes(content[: len(content) // 2] if cut else content)
        run.finish()
        (event,) = run.events("damaged_checkpoint")
        assert "resuming from step 40" in event["text"] and (run.checkpoints / "60.damaged").is_dir()
        assert run.state_hash() == whole.state_hash() and run.losses() == whole.losses()
    return "arrays, metadata and record, each cut and flipped: set aside, and the same bytes in the end"


def file_size_limit(lab: Lab) -> str:
    """A full disk, for those who cannot mount one."""
    run = lab.run("limit", {"steps": 40, "log_every": 20, "checkpoint.keep": 1}).finish({"steps": 20})
    return _fails_to_save(run, faults={"file_size_limit": 4096})


def full_disk(lab: Lab) -> str:
    """The work directory's disk fills with no room left, and then with room for part of a checkpoint."""
    disk = lab.folder / "disk"
    disk.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=2m", "tmpfs", disk], capture_output=True).returncode:
        return "not run: mounting a tmpfs takes root, or `unshare --map-root-user --mount`"
    try:
        run = lab.run("disk/run", {"steps": 40, "log_every": 20, "checkpoint.keep": 1}).finish({"steps": 20})
        errors = []
        for room in (0, 8192, 65536):
            (disk / "filler").write_bytes(b"")
            (disk / "filler").write_bytes(bytes(shutil.disk_usage(disk).free - room))
            errors.append(_fails_to_save(run))
        (disk / "filler").unlink()
        assert run.finish().saved_steps() == [40]
        assert [line["step"] for line in read_lines(run.path / "metrics.jsonl")] == [20, 40]
        return "\n".join(errors)
    finally:
        lab.close()
        subprocess.run(["umount", disk], check=True)


def bad_steps(lab: Lab) -> str:
    """A NaN at step 5, and noise in steps 101 to 130. One run is killed in the spike, and after the rollback."""
    faults = {"nan_rows": [4 * BATCH_SIZE, 4 * BATCH_SIZE + 1], "noise_rows": [100 * BATCH_SIZE, 130 * BATCH_SIZE]}
    settings = {"steps": 240, "checkpoint.every": 10, "recovery.spike_steps": 30}
    unbroken, broken = lab.run("spike", settings).finish(faults=faults), lab.run("spike-killed", settings)
    (rollback,) = unbroken.events("rollback")
    assert rollback["to_step"] == 80 and rollback["skipped_rows"] == [[80 * BATCH_SIZE, 130 * BATCH_SIZE]]
    losses = unbroken.losses()
    assert losses[4] is None and [event["step"] for event in unbroken.events("non_finite")] == [5]
    assert max(losses[100:]) < losses[70]

    (host,) = broken.start(faults=faults)
    host.wait_for(lambda: 110 in broken.saved_steps())
    host.kill()
    (host,) = broken.start(faults=faults)
    host.wait_for(lambda: re.search(r"back to step.*^step", host.output, re.S | re.M))
    host.kill()
    broken.finish(faults=faults)
    assert len(broken.events("rollback")) == 1
    assert broken.state_hash() == unbroken.state_hash() and broken.losses() == losses
    return f"{rollback['text']}; the same bytes when killed twice on the way"


def _fails_to_save(run: Run, **options: object) -> str:
    before = run.state_hash()
    (host,) = run.start(**options)
    error = host.output.splitlines()[-1] if host.status() == 1 else ""
    assert error.startswith("error: cannot") and "Traceback" not in host.output, host.output
    assert run.saved_steps() == [20] and run.state_hash() == before
    return error
