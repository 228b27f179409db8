"""The process that copies new lines of `metrics.jsonl` to one tracker.

Its input is two JSON lines: the orders, and later the ending. Input that closes without an ending
means that the trainer died. Its output is `[level, message]` lines for the trainer's log.
"""

import json
import logging
import os
import re
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol, TextIO

CLOSE_SECONDS = 20.0
"""The longest that a relay lives on after its run."""
POLL_SECONDS = 1.0
BYTES_PER_ROUND = 4 << 20

Series = dict[str, list[tuple[int, float]]]
"""Each figure's (step, value) points, by a name such as `train/loss` or `lfw/accuracy`."""


class Tracker(Protocol):
    def write(self, series: Series) -> None:
        """Store the points, and take from `series` what is stored. It is retried if it raises."""

    def finish(self, outcome: str, result: float | None) -> None: ...


class Follower:
    """Reads the whole lines that a file has gained."""

    def __init__(self, path: Path, offset: int) -> None:
        self._path, self._offset = path, offset

    def read(self) -> Series:
        with self._path.open("rb") as file:
            file.seek(self._offset)
            data = file.read(BYTES_PER_ROUND)
        data = data[: data.rfind(b"\n") + 1]
        self._offset += len(data)
        series: Series = {}
        for line in map(json.loads, data.splitlines()):
            step, group = line.pop("step"), line.pop("set", "train")
            for key, value in line.items():
                if key != "version" and isinstance(value, int | float):
                    series.setdefault(f"{group}/{key}", []).append((step, float(value)))
        return series


class Ending:
    """Waits in the background for the run to end, and then limits this process's life."""

    def __init__(self) -> None:
        self.came = threading.Event()
        self.outcome = "failed"
        self.result: float | None = None
        threading.Thread(target=self._wait, daemon=True).start()

    def _wait(self) -> None:
        with suppress(ValueError):
            ending = json.loads(sys.stdin.readline())
            self.outcome, self.result = ending["outcome"], ending["result"]
        self.came.set()
        time.sleep(CLOSE_SECONDS)
        os._exit(1)


def _open_tracker(orders: dict[str, Any]) -> Tracker:
    if orders["kind"] == "tensorboard":
        from oneflow_face.training.reporting.trackers.events import EventFile

        return EventFile(orders)
    from oneflow_face.training.reporting.trackers.observers import FileRun, MongoRun

    return FileRun(orders) if orders["kind"] == "files" else MongoRun(orders)


def _relay(orders: dict[str, Any], ending: Ending, messages: TextIO) -> bool:
    """Whether the tracker has everything."""
    follower = Follower(Path(orders["metrics"]), orders["offset"])
    tracker: Tracker | None = None
    waiting: Series = {}
    failing = False
    while True:
        last_round, began = ending.came.is_set(), time.process_time()
        try:
            tracker = tracker or _open_tracker(orders)
            waiting = waiting or follower.read()
            tracker.write(waiting)
            if last_round:
                while waiting := follower.read():
                    tracker.write(waiting)
                tracker.finish(ending.outcome, ending.result)
            if failing:
                _say(messages, logging.INFO, "is back, and is given what it missed.")
            failing = False
        except Exception as error:
            if not failing:
                sequel = "" if last_round else " Training goes on, and it is tried again."
                _say(messages, logging.WARNING, f"cannot be written: {_reason(error)}.{sequel}")
            failing = True
        if last_round:
            return not failing
        # Sacred rewrites its whole file each time, so rounds thin out to a tenth of a core.
        ending.came.wait(max(POLL_SECONDS, 10 * (time.process_time() - began)))


def _reason(error: Exception) -> str:
    text = str(error).partition(" (configured timeouts")[0] or type(error).__name__
    return re.sub(r"(?<=://)\S*@", "", text)[:300].rstrip(".")


def _say(messages: TextIO, level: int, message: str) -> None:
    with suppress(OSError):
        print(json.dumps([level, message]), file=messages, flush=True)


def main() -> None:
    # What the libraries print must not mix with the messages.
    messages = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    orders = json.loads(sys.stdin.readline())
    complete = _relay(orders, Ending(), messages)
    # A normal exit would wait for the libraries' threads and connections.
    os._exit(0 if complete else 1)


if __name__ == "__main__":
    main()
