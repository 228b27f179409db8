"""Running a function over a source's images on several threads, in order."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from oneflow_face.data.datasets.source import Source
from oneflow_face.data.formats.image_file import ImageError
from oneflow_face.data.formats.image_folder import Skipped
from oneflow_face.system.cpus import rank_cpus
from oneflow_face.system.progress import progress

_ROWS_PER_TASK = 32

Result = TypeVar("Result")


def examine(
    source: Source, rows: Sequence[int], work: Callable[[int, bytes], Result], title: str
) -> Iterator[Result | Skipped]:
    """Yield `work(row, image)` for each row, or why that image could not be read."""

    def attempt(row: int) -> Result | Skipped:
        try:
            return work(row, source.image(row))
        except ImageError as error:
            return Skipped(source.locate(row), str(error))

    def task(start: int) -> list[Result | Skipped]:
        return [attempt(row) for row in rows[start : start + _ROWS_PER_TASK]]

    # More threads than cores, since each also waits for the disk.
    threads = min(16, 2 * rank_cpus())
    waiting: deque[Future[list[Result | Skipped]]] = deque()
    starts = deque(range(0, len(rows), _ROWS_PER_TASK))
    with ThreadPoolExecutor(threads) as pool, progress(title, len(rows)) as advance:
        while starts or waiting:
            while starts and len(waiting) < 2 * threads:
                waiting.append(pool.submit(task, starts.popleft()))
            results = waiting.popleft().result()
            advance(len(results))
            yield from results
