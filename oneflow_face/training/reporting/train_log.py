"""`train.log`: the package's messages, held back until the run folder may be written."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from oneflow_face.weights.run_files import LOG


class TrainLog(logging.Handler):
    def __init__(self, notes: Iterable[str] = ()) -> None:
        """Start the log with `notes`, the messages that the launcher logged before this rank."""
        super().__init__()
        self.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
        self._path: Path | None = None
        self._waiting: list[str] = []
        for note in notes:
            self._add("WARNING", note)

    @contextmanager
    def attached(self) -> Iterator[None]:
        logger = logging.getLogger("oneflow_face")
        level = logger.level
        logger.setLevel(logging.DEBUG)
        logger.addHandler(self)
        try:
            yield
        finally:
            logger.removeHandler(self)
            logger.setLevel(level)

    def open(self, folder: Path) -> None:
        self._path = folder / LOG

    def failure(self, cause: str) -> None:
        self._add("ERROR", cause)

    def emit(self, record: logging.LogRecord) -> None:
        self._waiting.append(self.format(record) + "\n")
        if self._path is None:
            return
        # On a full disk the lines are kept for later. The next save reports the full disk.
        with suppress(OSError):
            with self._path.open("a", encoding="utf-8", errors="backslashreplace") as file:
                file.writelines(self._waiting)
            self._waiting.clear()

    def _add(self, level: str, message: str) -> None:
        self.handle(logging.makeLogRecord({"levelname": level, "msg": message}))
