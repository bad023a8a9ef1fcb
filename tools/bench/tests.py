"""The tests that need a GPU, a file at a time, so that a hanging kernel costs only its own file."""

import contextlib
import io
import os
from collections.abc import Iterator
from typing import Any

from tools.bench.attention_work import in_time
from tools.bench.harness import ROOT, Result


def run(toy: bool) -> Iterator[Result]:
    files = [path for path in sorted(ROOT.glob("tests/**/test_*.py")) if "mark.gpu" in path.read_text("utf-8")]
    trials = [{"function": "tools.bench.tests:gpu_tests", "file": str(file)} for file in files]
    for file, answer in zip(files, in_time(trials, toy), strict=True):
        note = answer.get("summary") or f"FAILED: {answer['error']}"
        yield Result(str(file.relative_to(ROOT)), "intern_jax", answer.get("passed") or None, "passed", note)


def gpu_tests(file: str, toy: bool) -> dict[str, Any]:
    import pytest

    os.environ["JAX_PLATFORMS"] = "cpu" if toy else "cuda,cpu"
    outcomes: list[tuple[str, str]] = []

    class Recorder:
        def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
            if report.when == "call" or not report.passed:
                outcomes.append((report.outcome, report.nodeid.partition("::")[2]))

    with contextlib.redirect_stdout(io.StringIO()) as output:
        status = pytest.main(["-q", "-m", "gpu", "--tb=short", file], plugins=[Recorder()])
    passed = sum(outcome == "passed" for outcome, _ in outcomes)
    if not status:
        return {"passed": passed, "summary": f"{len(outcomes) - passed} skipped"}
    log = ROOT / "runs" / f"{os.path.basename(file)}.log"
    log.parent.mkdir(exist_ok=True)
    log.write_text(output.getvalue(), "utf-8")
    failures = ", ".join(name for outcome, name in outcomes if outcome == "failed")
    return {"passed": passed, "summary": f"FAILED: {failures[:300]}; see {log.relative_to(ROOT)}"}
