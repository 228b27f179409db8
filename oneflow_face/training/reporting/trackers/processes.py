"""Starts a relay process for each tracker, and tells it how the run ended.

The relays read `metrics.jsonl` themselves, so a step never waits for a tracker.
"""

import json
import logging
import os
import subprocess
import sys
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from oneflow_face.config.settings import Settings
from oneflow_face.errors import UserError
from oneflow_face.evaluation.interface import Score
from oneflow_face.training.reporting import metrics
from oneflow_face.training.reporting.interface import Outcome, Progress, Run
from oneflow_face.training.reporting.redact import bare_host, public_settings
from oneflow_face.training.reporting.trackers import relay

log = logging.getLogger(__name__)

# Setting: the extra that it needs, and that extra's modules.
_NEEDS = {
    "tensorboard": ("tensorboard", ["tensorboard"]),
    "sacred_dir": ("sacred", ["sacred", "pkg_resources"]),
    "sacred_mongo_host": ("sacred", ["sacred", "pkg_resources", "pymongo"]),
}


def check_trackers(settings: Settings) -> None:
    """Refuse a tracker whose packages are not installed, without importing them."""
    for key, (extra, modules) in _NEEDS.items():
        for module in modules if getattr(settings, key) else ():
            spec = find_spec(module)
            # A plain folder of that name, such as a tracker's own output, has no origin.
            if spec is None or spec.origin is None:
                raise UserError(
                    f"{key} is set, but {sys.executable} has no module {module}. "
                    f'Install it with: pip install "oneflow-face[{extra}]"'
                )


class Trackers:
    def __init__(self, run: Run) -> None:
        self._relays: list[_Relay] = []
        for name, target in _targets(run).items():
            try:
                self._relays.append(_Relay(name, _orders(run) | target))
            except OSError as error:
                log.warning("%s cannot be started: %s. Training goes on.", name, error)
        self._result: float | None = None

    def progress(self, progress: Progress) -> None:
        """The relays find it in the file."""

    def validation(self, step: int, scores: Mapping[str, Score]) -> None:
        if scores:
            self._result = float(next(iter(scores.values())).headline)

    def close(self, outcome: Outcome) -> None:
        relays, self._relays = self._relays, []
        for each in relays:
            each.tell_end({"outcome": outcome, "result": self._result})
        deadline = time.monotonic() + relay.CLOSE_SECONDS
        for each in relays:
            each.wait(deadline)


def _targets(run: Run) -> dict[str, dict[str, Any]]:
    """What messages call each tracker, and where it writes."""
    settings = run.settings
    targets: dict[str, dict[str, Any]] = {}
    if settings.tensorboard:
        targets["TensorBoard"] = {"kind": "tensorboard", "path": str(run.folder / "tensorboard")}
    if settings.sacred_dir:
        path = str(Path(settings.sacred_dir).expanduser())
        targets[f"Sacred's folder {path}"] = {"kind": "files", "path": path}
    if settings.sacred_mongo_host:
        targets[f"Sacred's MongoDB on {bare_host(settings.sacred_mongo_host)}"] = {
            "kind": "mongo",
            "host": settings.sacred_mongo_host,
            "port": settings.sacred_mongo_port,
            "database": settings.sacred_mongo_db,
        }
    return targets


def _orders(run: Run) -> dict[str, Any]:
    path = run.folder / metrics.FILE_NAME
    return {
        "metrics": str(path),
        "offset": path.stat().st_size,
        "folder": str(run.folder.resolve()),
        "start_step": run.start_step,
        "settings": public_settings(run.settings),
    }


class _Relay:
    def __init__(self, name: str, orders: dict[str, Any]) -> None:
        self._name = name
        self._process = subprocess.Popen(
            [sys.executable, "-m", relay.__name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OMP_NUM_THREADS": "1"},
            # Ctrl-C must not reach it before it has recorded the outcome.
            start_new_session=True,
        )
        # Sent from the thread: a relay that is slow to start may leave the pipe full.
        self._sent = threading.Event()
        self._listener = threading.Thread(target=self._listen, args=(orders,), daemon=True)
        self._listener.start()

    def tell_end(self, ending: dict[str, Any]) -> None:
        if self._sent.wait(1):
            self._send(ending)

    def wait(self, deadline: float) -> None:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(max(0, deadline - time.monotonic()))
        status = self._process.poll()
        self._process.kill()
        self._listener.join(1)
        if status != 0:
            log.warning(
                "%s did not get the end of this run. All its figures are in %s.",
                self._name,
                metrics.FILE_NAME,
            )
        if self._process.stdin and self._sent.is_set():
            with suppress(OSError):
                self._process.stdin.close()

    def _send(self, message: dict[str, Any]) -> None:
        assert self._process.stdin
        with suppress(OSError):
            self._process.stdin.write(json.dumps(message).encode() + b"\n")
            self._process.stdin.flush()

    def _listen(self, orders: dict[str, Any]) -> None:
        self._send(orders)
        self._sent.set()
        assert self._process.stdout
        with self._process.stdout as lines:
            for line in lines:
                level, message = json.loads(line)
                log.log(level, "%s %s", self._name, message)
