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
        self._workdir, self._webhook, self._host = workdir, webhook, jax.process_index()

    def send(self, event: str, text: str, **details: object) -> None:
        """Never raises: a fault in reporting must not hide the one reported."""
        # The first host speaks for all. The second joins in where the first may be the one that failed.
        if self._host > (1 if event in ("hang", "crash") else 0):
            return
        if event != "crash":  # Its error is shown anyway.
            logger.warning("%s", text)
        now = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
        entry = {"time": now, "event": event, "host": self._host, "text": text} | details
        try:
            with self._workdir.events.open("a") as events:
                events.write(json.dumps(entry) + "\n")
        except OSError as error:
            logger.warning("cannot write %s: %s", self._workdir.events, error.strerror)
        if self._webhook:
            self._post(entry | {"text": f"intern_jax, {self._workdir.path}: {text}"})

    def _post(self, entry: dict[str, object]) -> None:
        try:
            request = urllib.request.Request(
                self._webhook, json.dumps(entry).encode(), {"Content-Type": "application/json"}
            )
            urllib.request.urlopen(request, timeout=10).close()
        except (OSError, ValueError, http.client.HTTPException) as error:
            # Errors' messages can quote the URL, which is a secret.
            cause = getattr(error, "code", None) or type(getattr(error, "reason", error)).__name__
            logger.warning("recovery.webhook did not take an alert (%s)", cause)
