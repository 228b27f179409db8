"""SIGTERM, SIGHUP and Ctrl-C as a request to save and exit."""

import signal
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import wait
from contextlib import contextmanager

from oneflow_face.launch.result import STOPPED_EARLY, StoppedError
from oneflow_face.system.background import Result, in_thread

POLL_SECONDS = 0.1


class StopRequests:
    """The first request asks for a clean stop. A further Ctrl-C gives up on it."""

    def __init__(self) -> None:
        self.asked = False
        self.insisted = False

    def _handle(self, number: int, _frame: object) -> None:
        self.insisted |= self.asked and number == signal.SIGINT
        self.asked = True


@contextmanager
def stop_requests() -> Iterator[StopRequests]:
    requests = StopRequests()
    numbers = [signal.SIGTERM, signal.SIGINT]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup
        numbers.append(signal.SIGHUP)
    if threading.current_thread() is not threading.main_thread():
        numbers = []
    earlier = {number: signal.signal(number, requests._handle) for number in numbers}
    try:
        yield requests
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)


def unless_stopped(stop_asked: Callable[[], bool], work: Callable[[], Result]) -> Result:
    """Wait for work that cannot be interrupted, and leave it behind if asked to stop."""
    future = in_thread(work)
    while not wait([future], POLL_SECONDS).done:
        if stop_asked():
            raise StoppedError(STOPPED_EARLY.message)
    return future.result()
