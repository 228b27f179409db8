"""A run whose `output` is a URL. Rank 0 holds its lease, and works in a local mirror of it.

The ranks write a checkpoint's large files straight to the store. A store has no rename, so the
checkpoint counts once its manifest has been published.
"""

import logging
import shutil
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from oneflow_face.config.settings import Settings
from oneflow_face.distributed.context import RankContext
from oneflow_face.errors import JobError, UserError
from oneflow_face.system.background import in_thread
from oneflow_face.system.bucket import Bucket, StoreError
from oneflow_face.system.cache import cache_folder
from oneflow_face.system.destination import create_folder
from oneflow_face.system.store import Folder, Store
from oneflow_face.system.urls import as_url, is_url
from oneflow_face.training.lease import Lease, LeaseLostError, check_lease
from oneflow_face.training.mirror import Mirror
from oneflow_face.training.run_folder import RunFolder
from oneflow_face.weights import run_files
from oneflow_face.weights.run_files import BEST, MODEL

log = logging.getLogger(__name__)

PUBLISH_SECONDS = 30
WRITE_ERRORS = (OSError, StoreError, LeaseLostError)


def open_run(settings: Settings, context: RankContext) -> RunFolder:
    """Take hold of the run's output. Only rank 0 does."""
    if not (url := settings.output_url):
        return RunFolder(settings.run_folder, context.launch_id, lock=settings.lock_output)
    if not settings.lock_output:
        return BucketRun(url, None, context)
    lease = Lease(url, context.launch_id, settings.rank_timeout)
    in_thread(lease.keep_renewing, context.stop.set)
    try:
        return BucketRun(url, lease, context)
    except BaseException:
        lease.release()
        raise


def open_output(settings: Settings, context: RankContext, run: RunFolder | None) -> Store:
    """Return the store that this rank writes its own files to. All ranks call this together."""
    url, lease = context.group.broadcast_object(
        [run.url, run.lease and run.lease.name] if isinstance(run, BucketRun) else [None, None]
    )
    if url:
        with suppress(StoreError):  # Rank 0 writes for a rank that lacks the store's package.
            return _leased_bucket(url, lease, context)
    return Folder(Path() if settings.output_url else settings.run_folder)


def _leased_bucket(url: str, lease: str | None, context: RankContext) -> Bucket:
    def guard() -> None:
        if lease:
            check_lease(bucket, lease)

    bucket = Bucket(url, guard=guard, on_retry=context.beat)
    return bucket


class BucketRun(RunFolder):
    """A `RunFolder` on the mirror, which repeats each of its changes in the store."""

    def __init__(self, url: str, lease: Lease | None, context: RankContext) -> None:
        self.url, self.lease = url, lease
        self._bucket = _leased_bucket(url, lease.name if lease else None, context)
        self._mirror, self._ended = Mirror(self._bucket), threading.Event()
        super().__init__(self._mirror.path, context.launch_id, lock=False)
        context.last_hooks.append(self._end_after_failure)
        in_thread(self._keep_publishing)

    def locate(self, model: str) -> Path:
        inside = self._in_mirror(model)
        return super().locate(model) if inside is None else run_files.expand(inside)

    def would_replace(self, model: str) -> bool:
        return (inside := self._in_mirror(model)) is not None and super().would_replace(inside)

    def begin_checkpoint(self, step: int) -> str:
        super().begin_checkpoint(step)
        return run_files.checkpoint_name(step)

    def remove(self, path: Path) -> None:
        with self._mirror.lock:
            self._mirror.remove(path)
            super().remove(path)

    def publish(self) -> None:
        self._mirror.publish()

    def __exit__(self, _kind: Any, error: Any, _trace: Any) -> None:
        if error is None:
            self.close()
            return
        # The mirror stays, as the failure's hooks still write to the log and the report.
        self._end_after_failure()
        if isinstance(error, UserError | JobError):
            error.args = (str(error).replace(str(self.path), self.url),)

    def close(self) -> None:
        super().close()
        try:
            self.publish()
        except StoreError as error:
            log.warning("%s The end of the log and the report is missing there.", error)
        finally:
            self._end()
            self._mirror.discard()

    def _in_mirror(self, model: str) -> str | None:
        """Spell a URL that lies in this run as a path in the mirror."""
        rest = as_url(model).removeprefix(self.url) if is_url(model) else None
        is_inside = rest is not None and (rest in ("", BEST) or rest.startswith("/"))
        return f"{self.path}{rest}" if is_inside else None

    def _set_aside(self, checkpoint: Path, aside: Path) -> None:
        self._mirror.copy_checkpoint(checkpoint, to=aside)
        self.remove(checkpoint)

    def _keep_publishing(self) -> None:
        while not self._ended.wait(PUBLISH_SECONDS):
            with suppress(*WRITE_ERRORS):  # The next save reports it.
                self.publish()

    def _end(self) -> None:
        self._ended.set()
        if self.lease:
            self.lease.release()

    def _end_after_failure(self) -> None:
        """Publish what can be without waiting. The process may end before this does."""
        self._bucket.stop_waiting()
        if (model := self.path / MODEL).exists() and not self._mirror.is_published(model):
            create_folder(folder := cache_folder("unsent"))
            kept = shutil.move(model, folder / f"{self.path.name}-{time.time():.0f}.safetensors")
            log.error("The model did not reach %s. It is on node 0, as %s.", self.url, kept)
        with suppress(*WRITE_ERRORS):
            self.publish()
        self._end()
