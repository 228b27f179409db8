"""Sacred's file and MongoDB observers, told of a run as a Sacred experiment would tell them."""

from contextlib import suppress
from datetime import datetime, timezone
from importlib import metadata
from pathlib import Path
from typing import Any

from sacred.host_info import get_host_info
from sacred.observers import FileStorageObserver, MongoObserver

import oneflow_face
from oneflow_face.training.reporting.trackers.relay import Series

CONNECT_SECONDS = 3
_PACKAGES = (
    "numpy oneflow pillow protobuf pydantic sacred safetensors scikit-learn simplejpeg torch"
)


class _SacredRun:
    def __init__(self, observer: Any, orders: dict[str, Any]) -> None:
        self._observer = observer
        self._info = {"run_folder": orders["folder"], "start_step": orders["start_step"]}
        experiment = {
            "name": Path(orders["folder"]).name,
            "base_dir": str(Path.cwd()),
            "dependencies": _versions(),
            "sources": [],
            "repositories": [],
            "mainfile": None,
        }
        meta = {"command": "train", "options": {}}
        observer.started_event(
            experiment, "train", get_host_info(), _now(), orders["settings"], meta, None
        )

    def finish(self, outcome: str, result: float | None) -> None:
        self._beat(result)
        if outcome == "finished":
            self._observer.completed_event(_now(), result)
        elif outcome == "stopped":
            self._observer.interrupted_event(_now(), "INTERRUPTED")
        else:
            self._observer.failed_event(_now(), [f"See train.log in {self._info['run_folder']}"])

    def _store(self, series: Series, names: list[str]) -> None:
        columns = {
            name: {
                "steps": [step for step, _ in series[name]],
                "values": [value for _, value in series[name]],
                "timestamps": [_now()] * len(series[name]),
            }
            for name in names
        }
        self._observer.log_metrics(columns, self._info)
        for name in names:
            del series[name]

    def _beat(self, result: float | None = None) -> None:
        self._observer.heartbeat_event(self._info, "", _now(), result)


class FileRun(_SacredRun):
    def __init__(self, orders: dict[str, Any]) -> None:
        Path(orders["path"]).mkdir(parents=True, exist_ok=True)
        super().__init__(FileStorageObserver(orders["path"]), orders)

    def write(self, series: Series) -> None:
        if series:
            self._store(series, list(series))
        self._beat()


class MongoRun(_SacredRun):
    def __init__(self, orders: dict[str, Any]) -> None:
        import pymongo

        # No limit on a reply: a write that timed out and was sent again could be stored twice.
        self._client: Any = pymongo.MongoClient(
            orders["host"], orders["port"], serverSelectionTimeoutMS=1000 * CONNECT_SECONDS
        )
        try:
            self._ping()
            observer = MongoObserver(client=self._client, db_name=orders["database"])
            super().__init__(observer, orders)
        except Exception:
            self._client.close()
            raise

    def write(self, series: Series) -> None:
        self._ping()
        # Each name is one write, so after a failure only the rest are sent again.
        for name in list(series):
            self._store(series, [name])
        self._beat()

    def _ping(self) -> None:
        # The observer passes over a lost server in silence.
        self._client.admin.command("ping")


def _now() -> datetime:
    """Sacred keeps times in UTC, with no zone."""
    return datetime.now(timezone.utc).replace(tzinfo=None)


def _versions() -> list[str]:
    versions = [f"oneflow-face=={oneflow_face.__version__}"]
    for package in _PACKAGES.split():
        with suppress(metadata.PackageNotFoundError):
            versions.append(f"{package}=={metadata.version(package)}")
    return versions
