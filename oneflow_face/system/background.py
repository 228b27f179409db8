"""Work beside the main thread that must never hold up the program's exit."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

Result = TypeVar("Result")


def in_thread(function: Callable[..., Result], *arguments: Any) -> "Future[Result]":
    """Call `function` in a daemon thread, and return its future."""
    future: Future[Result] = Future()

    def work() -> None:
        try:
            future.set_result(function(*arguments))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    return future
