"""The one terminal that messages and progress bars share. It is stderr; stdout is for results."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from logging.handlers import BufferingHandler

from rich.console import Console

# Users' text stays text: no markup, emoji codes or highlighting.
console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_LINES = 10

Advance = Callable[[int], object]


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
    """Yield a list that holds the block's log messages once it ends. They are still logged."""
    logger, kept = logging.getLogger("oneflow_face"), BufferingHandler(capacity=10_000)
    # Python prints warnings by itself only while a logger has no handler at all.
    handlers = [kept] if logger.hasHandlers() else [kept, logging.lastResort or kept]
    messages: list[str] = []
    for handler in handlers:
        logger.addHandler(handler)
    try:
        yield messages
    finally:
        for handler in handlers:
            logger.removeHandler(handler)
    messages += [record.getMessage() for record in kept.buffer]


@contextmanager
def progress(title: str, total: int) -> Iterator[Advance]:
    """Yield a function to call with each amount of `total` that is done."""
    if not (console.is_terminal and log.isEnabledFor(logging.INFO)):
        yield _lines(title, total)
        return
    from rich import progress as bars

    with bars.Progress(
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(),
        bars.TaskProgressColumn(),
        bars.TimeRemainingColumn(),
        console=console,
        transient=True,
        refresh_per_second=4,
    ) as bar:
        task = bar.add_task(title, total=total)
        yield lambda amount: bar.advance(task, amount)


def _lines(title: str, total: int) -> Advance:
    done, shown = 0, time.monotonic()

    def advance(amount: int) -> None:
        nonlocal done, shown
        done += amount
        if time.monotonic() - shown >= _SECONDS_BETWEEN_LINES:
            shown = time.monotonic()
            log.info("%s: %d%%", title, 100 * done // max(total, 1))

    return advance
