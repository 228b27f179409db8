"""The run folder: one job at a time, and no earlier run overwritten unasked."""

import fcntl
import filecmp
import logging
import os
import shutil
from pathlib import Path

from oneflow_face.config.json_file import saved_text
from oneflow_face.config.settings import Settings
from oneflow_face.data.formats.dataset_folder import MANIFEST, NAME_MAP
from oneflow_face.errors import UserError
from oneflow_face.ranks.context import RankContext
from oneflow_face.system import atomic
from oneflow_face.weights import run_files

log = logging.getLogger(__name__)

PROBE = ".probe-"
_RESULTS = (run_files.METRICS, run_files.MODEL, run_files.CHECKPOINTS)
_CONTENTS = (run_files.CONFIG, run_files.LOG, run_files.REPORT, *_RESULTS)
_EXTRAS = (run_files.TENSORBOARD, run_files.PROFILE)


class RunFolder:
    """Only rank 0 makes one. It holds the folder's lock until `close`."""

    def __init__(self, path: Path, launch_id: str) -> None:
        self.path, self._launch_id = path, launch_id
        path.mkdir(parents=True, exist_ok=True)
        self._lock = (path / run_files.LOCK).open("a+")
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._lock.close()
            raise UserError(
                f"another job is using {path}. Stop it, or choose another output."
            ) from None
        except OSError as error:
            log.warning("%s cannot be locked (%s). Keep other jobs out of it.", path, error)
        self._lock.seek(0)
        mark = self._lock.read()
        self.was_begun = bool(mark)
        """Whether any job has begun a run here, so that the files are not the user's own."""
        self.restarted = bool(launch_id) and mark == launch_id
        """Whether an earlier attempt of this very launch has begun the run here."""

    def holds_run(self) -> bool:
        """A run that failed before it had anything to show is not in the way of the next."""
        found = [path for name in _CONTENTS if (path := self.path / name).exists()]
        if self.was_begun:
            found = [path for path in found if path.name in _RESULTS and path.stat().st_size]
        return bool(found)

    def begin(self, settings: Settings, names_file: Path | None, resumed_from: Path | None) -> None:
        """Make the folder this job's. Until now nothing in it has changed."""
        names = self.path / NAME_MAP
        theirs = names.exists() and not (self.was_begun or settings.overwrite)
        if names_file and theirs and not filecmp.cmp(names_file, names, shallow=False):
            raise UserError(f"{names} is in the way. Move it, or choose another output.")
        goes_on = resumed_from and resumed_from.resolve().is_relative_to(self.path.resolve())
        if settings.overwrite and not (self.restarted or goes_on):
            for name in (*_CONTENTS, *_EXTRAS):
                atomic.remove(self.path / name)
            # In a dataset's folder, or where no run was begun, the names are not a run's copy.
            if self.was_begun and names_file is None and not (self.path / MANIFEST).exists():
                atomic.remove(names)
        self._lock.truncate(0)
        self._lock.write(self._launch_id or "begun")
        self._lock.flush()
        atomic.write_text(self.path / run_files.CONFIG, saved_text(settings))
        if names_file is not None:
            with atomic.replacing(names) as temporary:
                shutil.copyfile(names_file, temporary)

    def close(self) -> None:
        self._lock.close()


def ranks_that_see(folder: Path, context: RankContext) -> list[bool]:
    """Which ranks find rank 0's run folder at their own `folder`, as on a shared disk."""
    probe = folder / context.group.announce(PROBE + os.urandom(8).hex())
    try:
        if context.rank == 0:
            probe.touch()
        context.group.barrier()
        return context.group.share(os.access(probe, os.F_OK) and os.access(folder, os.W_OK))
    finally:
        if context.rank == 0:
            probe.unlink(missing_ok=True)
