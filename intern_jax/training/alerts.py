"""Faults and recoveries: logged, kept in `events.jsonl`, and posted to the user's webhook."""

import datetime
import http.client
import json
import logging
import urllib.request

import jax

from intern_jax.checkpoints.workdir import Workdir

logger = logging.getLogger(__name__)


class Alerts:
    def __init__(self, workdir: Workdir, webhook: str) -> None:
        self._workdir, self._webhook = workdir, webhook

    def send(self, event: str, text: str, **details: object) -> None:
        """Never raises: a fault in reporting must not hide the one reported."""
        # The first host speaks for all, except that it may be the one that failed.
        if jax.process_index() > {"hang": 1, "crash": jax.process_count()}.get(event, 0):
            return
        if event != "crash":
            logger.warning("%s", text)
        now = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
        entry = {"time": now, "event": event, "host": jax.process_index(), "text": text} | details
        try:
            with self._workdir.events.open("a") as events:
                events.write(json.dumps(entry) + "\n")
        except OSError as error:
            logger.warning("cannot write %s: %s", self._workdir.events, error.strerror)
        if self._webhook and jax.process_index() < 2:
            self._post(entry | {"text": f"intern_jax, {self._workdir.path}: {text}"})

    def _post(self, entry: dict[str, object]) -> None:
        try:
            request = urllib.request.Request(
                self._webhook, json.dumps(entry).encode(), {"Content-Type": "application/json"}
            )
            urllib.request.urlopen(request, timeout=10).close()
        except (OSError, ValueError, http.client.HTTPException) as error:
            # Some errors quote the URL, which is a secret.
            logger.warning("the webhook did not take an alert: %s", error if isinstance(error, OSError) else "bad URL")
