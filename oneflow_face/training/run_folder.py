"""The run folder. One job uses it at a time, and a job removes only what a run wrote."""

import fcntl
import filecmp
import logging
import os
import re
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from oneflow_face.config.json_file import read_saved, saved_text
from oneflow_face.config.settings import Settings
from oneflow_face.data.datasets.ofrecord import parts_folder
from oneflow_face.data.formats.dataset_folder import MANIFEST, NAME_MAP, read_name_map
from oneflow_face.errors import UserError
from oneflow_face.system import atomic
from oneflow_face.system.destination import check_output_folder, create_file
from oneflow_face.system.urls import is_url
from oneflow_face.weights import run_files
from oneflow_face.weights.checkpoint import Manifest, write_manifest
from oneflow_face.weights.open import resolve_path

log = logging.getLogger(__name__)

PROBE = ".probe-"
FILES = (run_files.CONFIG, run_files.LOG, run_files.REPORT, run_files.METRICS, run_files.MODEL)
FOLDERS = (run_files.CHECKPOINTS, run_files.TENSORBOARD, run_files.PROFILE)
_MARK = re.compile(r"begun|[0-9a-f]{16}")


class RunFolder:
    """Rank 0's hold on the run folder, which stays locked until `close`.

    Every removal goes through `remove`, so that `BucketRun` can repeat it in its store.
    """

    def __init__(self, path: Path, launch_id: str, *, lock: bool = True) -> None:
        self.path, self._launch_id = path, launch_id
        check_output_folder(path).mkdir(parents=True, exist_ok=True)
        self._lock = (path / run_files.LOCK).open("a+", errors="replace")
        try:
            if lock:
                fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._lock.close()
            raise UserError(
                f"another job is using {path}. Stop it, or choose another output."
            ) from None
        except OSError as error:
            self._lock.close()
            raise UserError(
                f"{path} cannot be locked ({error.strerror}), so a second job could write over "
                "this one's checkpoints. Choose an output on another file system, or set "
                "lock_output=False and keep other jobs out yourself."
            ) from None
        self._lock.seek(0)
        self._mark = self._lock.read(100)
        self.restarted = bool(launch_id) and self._mark == launch_id
        """True if an earlier attempt of the same launch began the run here."""
        self.was_begun = self.restarted or bool(_MARK.fullmatch(self._mark)) or _a_job_wrote(path)
        """True if any job has begun a run here, so that the files are not the user's own."""

    def __enter__(self) -> "RunFolder":
        return self

    def __exit__(self, *_failure: Any) -> None:
        self.close()

    def locate(self, model: str) -> Path:
        """Return the local path of a model or a checkpoint, which may lie in this run."""
        return resolve_path(model)

    def holds_run(self) -> bool:
        """Return whether a run has left results here. One that failed before that leaves none."""
        files = (self.path / name for name in (run_files.METRICS, run_files.MODEL))
        has_results = any(path.exists() and path.stat().st_size for path in files)
        return self.was_begun and (has_results or bool(run_files.list_checkpoints(self.path)))

    def would_replace(self, model: str) -> bool:
        if is_url(model):
            return False
        given = run_files.expand(model).resolve()
        inside = any(given.is_relative_to(path.resolve()) for path in self._written())
        return inside or given == self.path.resolve()

    def check_source(self, source: str) -> None:
        """Refuse to start from weights that this job would remove or replace."""
        if self.would_replace(source):
            raise UserError(
                f"model_load_dir={source} lies in output={self.path}, where the new run would "
                "replace it. Choose another output, or add resume=True to go on with that run."
            )

    def check_free(self) -> None:
        """Refuse a folder in which someone else's files have the names of a run's."""
        if not self.was_begun:
            shared = (self.path / run_files.TENSORBOARD, self.path / run_files.PROFILE)
            needed = (path for path in self._written() if path.parent not in shared)
            if found := [self.path / run_files.LOCK] if self._mark else list(needed):
                raise _in_the_way(found[0])

    def begin(
        self,
        settings: Settings,
        names_file: Path | None,
        resumed_from: Path | None,
        write_names: Callable[[Path], None] | None = None,
    ) -> None:
        """Mark the folder as this job's, and write its config and class names.

        This is the first method that changes a run's files. A grown head's names lie in no file
        yet, so `write_names` then writes them to a path.
        """
        if write_names:
            with atomic.scratch(self.path / NAME_MAP) as grown:
                write_names(grown)
                self.begin(settings, grown, resumed_from)
            return
        names = self.path / NAME_MAP
        owns_names = self._owns_names(names_file)
        goes_on = resumed_from and resumed_from.resolve().is_relative_to(self.path.resolve())
        if self.was_begun and not (self.restarted or goes_on):
            if settings.overwrite:
                self._clear()
            if owns_names and names_file is None:
                self.remove(names)
        with atomic.writing_to(self.path / run_files.LOCK):
            self._lock.truncate(0)
            self._lock.write(self._launch_id or "begun")
            self._lock.flush()
        atomic.write_text(self.path / run_files.CONFIG, saved_text(settings))
        if owns_names and names_file is not None:
            with atomic.replacing(names) as temporary:
                create_file(temporary, like=[names_file])
                shutil.copyfile(names_file, temporary)

    def tidy(self, step: int) -> None:
        """Remove half-written checkpoints, and set aside the damaged ones past `step`."""
        for path in run_files.written_inside(self.path, run_files.CHECKPOINTS):
            if path.suffix == ".partial":
                log.warning("Passing over %s, which is half-written, and removing it.", path.name)
            if path.suffix in (".partial", ".pruned"):
                self.remove(path)
        for path in self.path.glob(PROBE + "[0-9a-f]" * 16 + "*"):
            self.remove(path)
        for path in run_files.list_checkpoints(self.path):
            if run_files.step_of(path) > step:
                aside = path.with_name(f"{path.name}.damaged-{os.urandom(2).hex()}")
                self._set_aside(path, aside)
                log.info("%s is kept as %s.", path.name, aside.name)

    def begin_checkpoint(self, step: int) -> str:
        """Make the folder that the ranks write a checkpoint's files to, and return its name."""
        atomic.remove(partial := self._partial(step))
        partial.mkdir(parents=True)
        return partial.relative_to(self.path).as_posix()

    def finish_checkpoint(self, manifest: Manifest) -> None:
        """Make the checkpoint count. All its other files have been written."""
        write_manifest(self._partial(manifest.step), manifest)
        final = self._partial(manifest.step).rename(self.checkpoint(manifest.step))
        atomic.sync(final.parent)
        self.publish()

    def abandon_checkpoint(self, step: int) -> None:
        if self._partial(step).exists():
            self.remove(self._partial(step))

    def checkpoint(self, step: int) -> Path:
        return run_files.checkpoint_folder(self.path, step)

    def prune(self, keep: int) -> None:
        """Keep the latest few checkpoints, and the best."""
        best = {path for path, _ in run_files.best_checkpoints(self.path).values()}
        for path in list(run_files.readable_manifests(self.path))[keep:]:
            if path not in best:
                self.remove(path)

    def remove(self, path: Path) -> None:
        """Remove one of the run's files or checkpoints."""
        if path.parent != self.path / run_files.CHECKPOINTS:
            path.unlink(missing_ok=True)
            return
        if not path.suffix:  # An interrupted removal must leave nothing that looks whole.
            path = path.rename(path.with_suffix(".pruned"))
        run_files.remove_checkpoint(path)

    def publish(self) -> None:
        """Send what was written in `path` to the run's output. A local folder is the output."""

    def _partial(self, step: int) -> Path:
        return self.checkpoint(step).with_suffix(".partial")

    def _set_aside(self, checkpoint: Path, aside: Path) -> None:
        checkpoint.rename(aside)

    def _owns_names(self, names_file: Path | None) -> bool:
        """Return whether the run may write `classes.csv`. Refuse a foreign one that misleads."""
        names = self.path / NAME_MAP
        if not names.exists():
            return True
        if names_file and filecmp.cmp(names_file, names, shallow=False):
            return False
        is_map = read_name_map(names) is not None
        in_dataset = (self.path / MANIFEST).exists() or parts_folder(self.path, "part-")
        if is_map and self.was_begun and not in_dataset:
            return True
        if names_file or (is_map and not in_dataset):
            raise _in_the_way(names)
        return False

    def _written(self) -> list[Path]:
        """List the files and checkpoints here that have a name which a job writes."""
        found = [path for name in FILES if os.path.lexists(path := self.path / name)]
        for name in FOLDERS:
            found += run_files.written_inside(self.path, name)
        return found

    def _clear(self) -> None:
        # What an interrupted removal left goes first, as its name may be needed.
        for path in sorted(self._written(), key=lambda path: path.suffix != ".pruned"):
            self.remove(path)
        for name in FOLDERS:
            with suppress(OSError):  # It holds the user's files too, or is not there.
                (self.path / name).rmdir()

    def close(self) -> None:
        with atomic.writing_to(self.path / run_files.LOCK):  # A failed write is tried again here.
            self._lock.close()


def _a_job_wrote(folder: Path) -> bool:
    """Return whether the files prove that a job wrote them, so that another may replace them.

    This matters where the hidden lock file is missing, as after `cp -r a/* b`.
    """
    config = folder / run_files.CONFIG
    if config.exists():
        try:
            if not {"format_version", "val_targets"} <= read_saved(config).keys():
                return False
        except (UserError, OSError):
            return False
        if (folder / run_files.METRICS).exists() and (folder / run_files.LOG).exists():
            return True
    return bool(run_files.readable_manifests(folder))


def _in_the_way(path: Path) -> UserError:
    return UserError(
        f"{path} is in the way: no run wrote it, so even overwrite=True leaves it. Move it, or "
        "choose another output."
    )
