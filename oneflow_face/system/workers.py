"""Running generators side by side, in processes of their own.

multiprocessing would either fork a process that has threads, or run the user's script again in
each worker. These workers only send, so one that outlives a killed parent can harm no file.
"""

import subprocess
import sys
from collections import deque
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection, Pipe, wait
from typing import Any, TypeVar

from oneflow_face.errors import JobError, UserError

Key = TypeVar("Key")
Item = TypeVar("Item")

# A worker imports from where its parent does, and never from the current folder.
_START = f"import sys; sys.path[:] = sys.argv[2:]; from {__name__} import serve; serve()"


def side_by_side(
    jobs: Mapping[Key, Callable[[], Iterator[Item]]], workers: int
) -> Generator[tuple[Key, Item], None, None]:
    """Yield each job's items with its key, as they come. One worker means this process.

    The jobs and their items must be picklable, and no item may be None.
    """
    if min(workers, len(jobs)) < 2:
        yield from ((key, item) for key, job in jobs.items() for item in job())
        return
    waiting, busy = deque(jobs), dict[Any, Key]()

    def assign(worker: Any) -> None:
        if waiting:
            busy[worker] = waiting.popleft()
            worker.send(jobs[busy[worker]])

    with ExitStack() as stack:
        for _ in range(min(workers, len(jobs))):
            assign(_start_worker(stack))
        while busy:
            for worker in wait(list(busy)):
                item = _receive(worker, busy[worker])
                if item is None:
                    del busy[worker]
                    assign(worker)
                else:
                    yield busy[worker], item


def _start_worker(stack: ExitStack) -> Connection:
    ours, theirs = Pipe()
    stack.callback(ours.close)
    with theirs:
        process = subprocess.Popen(
            [sys.executable, "-c", _START, str(theirs.fileno()), *sys.path],
            stdin=subprocess.DEVNULL,
            pass_fds=[theirs.fileno()],
            start_new_session=True,  # Ctrl-C is for the parent.
        )
    stack.callback(process.wait)
    stack.callback(process.kill)
    return ours


def _receive(worker: Any, key: object) -> Any:
    try:
        item = worker.recv()
    except (EOFError, ConnectionError):
        raise JobError(
            f"The process that was working on {key} died, perhaps for lack of memory. "
            "Run the command again."
        ) from None
    if isinstance(item, Exception):
        raise item
    return item


def serve() -> None:
    """Run the jobs that the parent sends, until it goes away."""
    parent = Connection(int(sys.argv[1]))
    with suppress(EOFError, ConnectionError):
        while job := parent.recv():
            try:
                for item in job():
                    parent.send(item)
            except (UserError, OSError) as error:
                parent.send(error)
            else:
                parent.send(None)
