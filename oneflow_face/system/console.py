"""The one terminal that messages and progress bars share. It is stderr; stdout is for results."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console

# Users' text stays text: no markup, emoji codes or highlighting.
console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)


class _ConsoleHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
        try:
            console.print(prefix + self.format(record), style="yellow" if prefix else None)
        except (OSError, SystemExit):
            # A closed terminal must not stop a job from saving.
            console.quiet = True


_HANDLER = _ConsoleHandler()


def show_messages(level: int = logging.INFO) -> None:
    """Print the package's log messages of `level` and above, above any progress bar."""
    logger = logging.getLogger("oneflow_face")
    logger.setLevel(level)
    logger.propagate = False
    _HANDLER.setLevel(level)
    logger.addHandler(_HANDLER)


@contextmanager
def recorded_messages() -> Iterator[list[str]]:
    """A list that gains each message that is printed inside the block."""
    messages: list[str] = []

    def record(entry: logging.LogRecord) -> bool:
        messages.append(entry.getMessage())
        return True

    _HANDLER.addFilter(record)
    try:
        yield messages
    finally:
        _HANDLER.removeFilter(record)
