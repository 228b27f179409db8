"""Progress through long work on data: a bar on a terminal, a line now and then when piped."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from oneflow_face.system.console import console

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_LINES = 10

Advance = Callable[[int], object]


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
