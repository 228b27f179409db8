"""A run whose `output` is a URL. Rank 0 works in a local mirror of the run's small files.

The mirror is made afresh from the store for each job, and what changes in it is published as the
run goes. Of a checkpoint it has only the manifest. The ranks write the other files straight to the
store, which has no rename, so the checkpoint counts once its manifest has been published.
"""

import logging
import re
import shutil
import threading
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from oneflow_face.config.settings import Settings
from oneflow_face.data.formats import dataset_folder
from oneflow_face.distributed.context import RankContext
from oneflow_face.errors import JobError, UserError
from oneflow_face.system import atomic
from oneflow_face.system.background import in_thread
from oneflow_face.system.bucket import Bucket, StoreError
from oneflow_face.system.cache import cache_folder
from oneflow_face.system.destination import create_folder
from oneflow_face.system.local_copy import copies_folder, stand_for
from oneflow_face.system.store import Folder, Store
from oneflow_face.system.urls import as_url, is_url
from oneflow_face.training.lease import RENEWALS, Lease, LeaseLostError, check_lease
from oneflow_face.training.run_folder import FILES, FOLDERS, PROBE, RunFolder
from oneflow_face.weights import run_files
from oneflow_face.weights.checkpoint import MANIFEST, is_own_file
from oneflow_face.weights.run_files import BEST, CHECKPOINTS, LOCK, MODEL

log = logging.getLogger(__name__)

PUBLISH_SECONDS = 30
_FETCHED = (*FILES, LOCK, run_files.TRACKERS, dataset_folder.NAME_MAP, dataset_folder.MANIFEST)
_CHECKPOINT_FILE = re.compile(rf"({CHECKPOINTS}/[^/.][^/]*)/([^/]+)")


def open_run(settings: Settings, context: RankContext) -> RunFolder:
    """Take hold of the run's output. Only rank 0 does."""
    if is_url(settings.output or ""):
        return BucketRun(settings, context)
    return RunFolder(settings.run_folder, context.launch_id, lock=settings.lock_output)


def open_output(settings: Settings, context: RankContext, run: RunFolder | None) -> Store:
    """Return the store that this rank writes its own files to. All ranks call this together."""
    is_remote = context.group.broadcast_object(isinstance(run, BucketRun))
    lease = context.group.broadcast_object(run.lease_name if isinstance(run, BucketRun) else None)
    if is_remote and is_url(output := settings.output or ""):
        with suppress(StoreError):  # Rank 0 writes for a rank that lacks the store's package.
            return _leased_bucket(output, lease, context)
    return Folder(settings.run_folder)


def _leased_bucket(url: str, lease: str | None, context: RankContext) -> Bucket:
    def guard() -> None:
        if lease:
            check_lease(bucket, lease)

    bucket = Bucket(url, guard=guard, on_retry=context.beat)
    return bucket


class BucketRun(RunFolder):
    def __init__(self, settings: Settings, context: RankContext) -> None:
        self._context, url = context, as_url(settings.output or "")
        self._lease = None
        if settings.lock_output:
            self._lease = Lease(url, context.launch_id, settings.rank_timeout)
            in_thread(self._keep_renewing, self._lease, settings.rank_timeout / RENEWALS)
        self._bucket = _leased_bucket(url, self.lease_name, context)
        self._publishing = threading.RLock()
        self._published: dict[Path, tuple[int, int]] = {}
        self._scratch = ExitStack()
        try:
            create_folder(copies_folder())
            holder = self._scratch.enter_context(atomic.scratch(copies_folder() / "run"))
            self.path = stand_for(holder, url)
            self._mirror()
            super().__init__(self.path, context.launch_id, lock=False)
        except BaseException:
            self._release()
            raise
        self._published = self._stamps()
        context.last_hooks.append(self._leave)
        in_thread(self._keep_publishing)

    @property
    def lease_name(self) -> str | None:
        return self._lease.name if self._lease else None

    def locate(self, model: str) -> Path:
        inside = self._inside(model)
        return super().locate(model) if inside is None else run_files.expand(inside)

    def would_replace(self, model: str) -> bool:
        return (inside := self._inside(model)) is not None and super().would_replace(inside)

    def begin_checkpoint(self, step: int) -> str:
        super().begin_checkpoint(step)
        return run_files.checkpoint_name(step)

    def remove(self, path: Path) -> None:
        with self._publishing:
            name = self._name(path)
            for each in self._checkpoint_files(name) if name.startswith(CHECKPOINTS) else [name]:
                self._bucket.remove(each)
            super().remove(path)

    def publish(self) -> None:
        """Upload what has changed. Manifests go last, so that a checkpoint has its metrics."""
        with self._publishing:
            changed = [
                each for each in self._stamps().items() if each not in self._published.items()
            ]
            for path, stamp in sorted(changed, key=lambda each: each[0].name == MANIFEST):
                with suppress(FileNotFoundError):
                    self._bucket.write(self._name(path), [path.read_bytes()])
                    self._published[path] = stamp

    def __exit__(self, _kind: Any, error: Any, _trace: Any) -> None:
        if error is None:
            self.close()
            return
        # The mirror stays for the failure's hooks, which write the last lines of the log.
        self._leave()
        if isinstance(error, UserError | JobError):
            message = str(error).replace(str(self.path), self._bucket.url)
            error.args = (message + self._keep_unsent_model(),)

    def close(self) -> None:
        super().close()
        try:
            self.publish()
        except StoreError as error:
            log.warning("%s The end of the log and the report is missing there.", error)
        finally:
            self._release()
            self._scratch.close()

    def _inside(self, model: str) -> str | None:
        """Spell a URL that lies in this run as a path in the mirror."""
        rest = as_url(model).removeprefix(self._bucket.url) if is_url(model) else None
        is_inside = rest is not None and (rest in ("", BEST) or rest.startswith("/"))
        return f"{self.path}{rest}" if is_inside else None

    def _mirror(self) -> None:
        """Fetch the run's small files. Empty files and folders stand for all else that it wrote."""
        names = {*self._bucket.listing(recursive=False)}
        names = names.union(*map(self._bucket.listing, FOLDERS))
        for name in names:
            path = self.path / name
            if found := _CHECKPOINT_FILE.fullmatch(name):
                is_whole = "." in found[1] or f"{found[1]}/{MANIFEST}" in names
                folder = self.path / (found[1] if is_whole else f"{found[1]}.partial")
                folder.mkdir(parents=True, exist_ok=True)
                if found[2] == MANIFEST:
                    self._bucket.download(name, path)
            elif name in _FETCHED:
                self._bucket.download(name, path)
            elif name.startswith(PROBE) or (name.count("/") == 1 and "/." not in name):
                path.parent.mkdir(exist_ok=True)
                path.touch()

    def _stamps(self) -> dict[Path, tuple[int, int]]:
        """Return the size and time of each finished file in the mirror."""
        stamps = {}
        for path in self.path.rglob("*"):
            parts = path.relative_to(self.path).parts
            is_temporary = any(each.startswith(".") or each.endswith(".partial") for each in parts)
            with suppress(FileNotFoundError):
                if (
                    (parts == (LOCK,) or not is_temporary)
                    and path.is_file()
                    and not path.is_symlink()
                ):
                    stamps[path] = (facts := path.stat()).st_size, facts.st_mtime_ns
        return stamps

    def _name(self, path: Path) -> str:
        return path.relative_to(self.path).as_posix().removesuffix(".partial")

    def _checkpoint_files(self, folder: str) -> list[str]:
        """List what a save wrote in the store, starting with the manifest, which makes it count."""
        own = (
            name for name in self._bucket.listing(folder) if is_own_file(name[len(folder) + 1 :])
        )
        return sorted(own, key=lambda name: not name.endswith(MANIFEST))

    def _set_aside(self, checkpoint: Path, aside: Path) -> None:
        with self._publishing:
            names = self._checkpoint_files(self._name(checkpoint))
            for name in names:
                self._bucket.copy(name, f"{self._name(aside)}/{Path(name).name}")
            self.remove(checkpoint)

    def _keep_publishing(self) -> None:
        while self._bucket.patient:
            time.sleep(PUBLISH_SECONDS)
            with suppress(StoreError, LeaseLostError):  # The next save reports either.
                if self._bucket.patient:
                    self.publish()

    def _keep_renewing(self, lease: Lease, seconds: float) -> None:
        time.sleep(seconds)
        while lease.bucket.patient:
            try:
                lease.renew()
            except LeaseLostError:
                self._context.stop.set()
                return
            except StoreError:
                pass
            time.sleep(seconds)

    def _leave(self) -> None:
        """Publish what can be published without waiting, as the job has failed."""
        self._bucket.patient = False
        with suppress(StoreError, LeaseLostError, OSError):
            self.publish()
        self._release()

    def _release(self) -> None:
        self._bucket.patient = False
        if self._lease:
            self._lease.bucket.patient = False
            with suppress(StoreError, LeaseLostError):  # It then runs out by itself.
                self._lease.renew(released=True)

    def _keep_unsent_model(self) -> str:
        """Move a model that the store did not get out of the mirror, and say where it is."""
        model = self.path / MODEL
        if not model.exists() or self._published.get(model) == self._stamps()[model]:
            return ""
        create_folder(folder := cache_folder("unsent"))
        kept = shutil.move(model, folder / f"{self.path.name}-{time.time():.0f}.safetensors")
        return f" The model is on node 0, as {kept}."
