"""Recording a run with Sacred's file and MongoDB observers, as a Sacred experiment would.

A trainer that is killed cannot update its record, so the next run in its folder marks that record
as failed.
"""

import json
from contextlib import suppress
from datetime import datetime, timezone
from importlib import metadata
from pathlib import Path
from typing import Any

from sacred.host_info import get_host_info
from sacred.observers import FileStorageObserver, MongoObserver

import oneflow_face
from oneflow_face.system import atomic
from oneflow_face.training.reporting.interface import Outcome, Run
from oneflow_face.training.reporting.metrics import Series
from oneflow_face.training.reporting.redact import public_settings
from oneflow_face.weights.run_files import LOG

CONNECT_SECONDS = 3
_PACKAGES = (
    "numpy oneflow pillow protobuf pydantic sacred safetensors scikit-learn simplejpeg torch"
)


class _SacredRun:
    def __init__(self, observer: Any, run: Run) -> None:
        self._observer = observer
        folder, self._host = run.folder.resolve(), get_host_info()
        output = run.settings.output_url or str(folder)
        self._info = {"run_folder": output, "start_step": run.start_step}
        self._failure = {"status": "FAILED", "fail_trace": [f"See {LOG} in {output}"]}
        self._mark_killed_runs()
        experiment = {
            "name": folder.name,
            "base_dir": str(Path.cwd()),
            "dependencies": _versions(),
            "sources": [],
            "repositories": [],
            "mainfile": None,
        }
        meta, config = {"command": "train", "options": {}}, public_settings(run.settings)
        observer.started_event(experiment, "train", self._host, _now(), config, meta, None)

    def finish(self, outcome: Outcome, result: float | None) -> None:
        self._beat(result)
        if outcome == "finished":
            self._observer.completed_event(_now(), result)
        elif outcome == "stopped":
            self._observer.interrupted_event(_now(), "INTERRUPTED")
        else:
            self._observer.failed_event(_now(), self._failure["fail_trace"])

    def _mark_killed_runs(self) -> None:
        """Mark this folder's running records as failed. This job holds the lock, so none runs."""
        raise NotImplementedError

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


class _AtomicFileObserver(FileStorageObserver):
    def save_json(self, obj: Any, filename: str) -> None:
        with atomic.replacing(Path(str(self.dir), filename).absolute(), durable=False) as temporary:
            super().save_json(obj, temporary)


class FileRun(_SacredRun):
    def __init__(self, run: Run) -> None:
        self._root = Path(run.settings.sacred_dir or "").expanduser()
        super().__init__(_AtomicFileObserver(self._root), run)

    def write(self, series: Series) -> None:
        if series:
            self._store(series, list(series))
        self._beat()

    def _mark_killed_runs(self) -> None:
        for path in self._root.glob("*/run.json"):
            with suppress(OSError, ValueError, KeyError):  # Other programs' runs may be here too.
                info = json.loads(path.with_name("info.json").read_bytes())
                record = json.loads(path.read_bytes())
                found = record["status"], record["host"]["hostname"], info["run_folder"]
                if found == ("RUNNING", self._host["hostname"], self._info["run_folder"]):
                    atomic.write_text(path, json.dumps(record | self._failure, indent=2))


class MongoRun(_SacredRun):
    def __init__(self, run: Run, login: dict[str, Any]) -> None:
        import pymongo

        port = run.settings.sacred_mongo_port
        # Replies have no timeout, as a write that timed out and was repeated could be stored twice.
        self._client: Any = pymongo.MongoClient(
            port=port, serverSelectionTimeoutMS=1000 * CONNECT_SECONDS, **login
        )
        try:
            self._ping()
            observer = MongoObserver(client=self._client, db_name=run.settings.sacred_mongo_db)
            super().__init__(observer, run)
        except Exception:
            self._client.close()
            raise

    def write(self, series: Series) -> None:
        self._ping()
        # Each name is one write, so after a failure only the rest are sent again.
        for name in list(series):
            self._store(series, [name])
        self._beat()

    def _mark_killed_runs(self) -> None:
        here = {
            "host.hostname": self._host["hostname"],
            "info.run_folder": self._info["run_folder"],
        }
        self._observer.runs.update_many({"status": "RUNNING", **here}, {"$set": self._failure})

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
