import pytest

from intern_jax.checkpoints.workdir import Workdir
from intern_jax.training import alerts
from intern_jax.training.alerts import Alerts
from tools.faults.lab import read_lines
from tools.faults.many_hosts import webhook


@pytest.fixture(autouse=True)
def no_proxy(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")


def test_an_alert_is_kept_and_posted(tmp_path):
    with webhook() as (url, posted):
        Alerts(Workdir(tmp_path), url).send("rollback", "back to 5", to_step=5)
    (kept,) = read_lines(tmp_path / "events.jsonl")
    assert kept["to_step"] == 5 and posted == [kept | {"text": f"intern_jax, {tmp_path}: back to 5"}]


@pytest.mark.parametrize(("ending", "cause"), [("-wrong", "404"), (" with a space", "InvalidURL")])
def test_a_failing_webhook_is_reported_without_its_url(tmp_path, monkeypatch, ending, cause):
    logged = []
    monkeypatch.setattr(alerts.logger, "warning", lambda text, *values: logged.append(text % values))
    with webhook() as (url, _):
        Alerts(Workdir(tmp_path), url + ending).send("stop", "stopped")
    assert logged == ["stopped", f"recovery.webhook did not take an alert ({cause})"]
