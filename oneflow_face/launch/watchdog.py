"""A thread in each rank that ends the whole job, with one named cause, when any rank fails.

Ranks tell rank 0 that they are alive and how far they are: twice a second, or less often if there
are hundreds. Rank 0 answers with a heartbeat or with the result. The main threads may be stuck in a
collective by then, so a result ends the process from here.
"""

import json
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

from oneflow_face.config.settings import LaunchSettings
from oneflow_face.distributed.context import CONNECTION_ADVICE, RankContext
from oneflow_face.distributed.group import Group, listed
from oneflow_face.errors import RankLostError
from oneflow_face.launch.result import STOPPED_EARLY, JobResult, grace_period_exceeded

_PERIOD = 0.5
_LOOK_SECONDS = 0.1, 0.4
_REPORTS_PER_SECOND = 128
"""This thread shares rank 0's GIL with its steps, so with more ranks it does less each second."""
_PACKAGE = Path(__file__).parents[1]


class Watchdog:
    def __init__(
        self,
        group: Group,
        context: RankContext,
        settings: LaunchSettings,
        stop_asked: Callable[[], bool],
        end: Callable[[JobResult], NoReturn],
    ) -> None:
        self._group, self._context, self._settings = group, context, settings
        self._stop_asked, self._end = stop_asked, end
        self._main = threading.get_ident()
        self._own_result: JobResult | None = None
        self._reports: dict[int, dict[str, Any]] = {}
        self._last_heard = dict.fromkeys(group.links, time.monotonic())
        self._progress: tuple[list[int], float] = ([], time.monotonic())
        self._stopping_since: float | None = None
        patience = min(settings.rank_timeout, settings.hang_timeout) / 4
        self._period = max(min(group.size / _REPORTS_PER_SECOND, patience), _PERIOD)
        shortest, longest = _LOOK_SECONDS
        self._look_seconds = min(max(self._period / 10, shortest), longest)
        for link in group.links.values():
            link.settimeout(settings.rank_timeout)
        # The node watches a rank from its first look, so that must come before any of the job.
        self._look_for_stop()
        self._thread = threading.Thread(target=self._watch, name="watchdog", daemon=True)
        self._thread.start()

    def finish(self, result: JobResult) -> NoReturn:
        """Report this rank's own result. The process ends with the job's."""
        self._own_result = result
        with self._context.group.waiting("the end of the job"):
            self._thread.join()
        self._end(result)

    def _watch(self) -> None:
        result, sent_at, sent_news = None, 0.0, None
        while result is None:
            time.sleep(self._look_seconds)
            self._look_for_stop()
            news = self._own_result, self._context.stop.is_set()
            if news != sent_news or time.monotonic() - sent_at > self._period:
                sent_at, sent_news = time.monotonic(), news
                report = self._reports[self._group.rank] = self._report()
                self._group.notify(json.dumps(report if self._group.rank else {}).encode())
            result = self._receive() or self._decide()
        if self._group.rank == 0:
            self._group.notify(json.dumps({"final": result.to_json()}).encode())
            if result.kind == "done":
                self._drain()
        self._end(result)

    def _look_for_stop(self) -> None:
        if self._stop_asked():
            self._context.stop.set()

    def _drain(self) -> None:
        """Read all pending reports, or closing would reset the socket and cut the result off."""
        for link in self._group.links.values():
            with suppress(OSError):
                while link.recv(1 << 16):
                    pass

    def _report(self) -> dict[str, Any]:
        context, result = self._context, self._own_result or self._trial_timeout()
        return {
            "beats": context.beats,
            "expects_slow_work": context.expects_slow_work,
            "waits_for": context.group.waits_for,
            "stop": context.stop.is_set(),
            "location": _location(self._main),
            "result": result and result.to_json(),
        }

    def _trial_timeout(self) -> JobResult | None:
        trial, limit = self._context.trial, self._settings.connect_timeout
        if trial is None or time.monotonic() - trial[1] < limit:
            return None
        cause = f"{trial[0]} did not finish within {limit:g} s (connect_timeout)"
        return JobResult(
            "lost", f"{self._group.names[self._group.rank]}: {cause}. {CONNECTION_ADVICE}"
        )

    def _receive(self) -> JobResult | None:
        group, limit = self._group, self._settings.rank_timeout
        while ranks := group.readable():
            for rank in ranks:
                try:
                    self._reports[rank] = json.loads(group.receive(rank))
                except RankLostError:
                    return JobResult("lost", f"{group.names[rank]} died.")
                self._last_heard[rank] = time.monotonic()
                if final := self._reports[rank].get("final"):
                    return JobResult.from_json(final)
        long_ago = time.monotonic() - limit
        if silent := [rank for rank, heard in self._last_heard.items() if heard < long_ago]:
            names = listed(group.names[rank] for rank in silent)
            return JobResult("lost", f"nothing heard from {names} for {limit:g} s (rank_timeout).")
        return None

    def _decide(self) -> JobResult | None:
        if self._group.rank != 0:
            return None
        reports = [self._reports.get(rank, {}) for rank in range(self._group.size)]
        results = [
            JobResult.from_json(report["result"]) for report in reports if report.get("result")
        ]
        failure = next((result for result in results if result.kind != "done"), None)
        if failure or len(results) == len(reports):
            return failure or results[0]
        return self._check_stop(reports) or self._check_hang(reports)

    def _check_stop(self, reports: list[dict[str, Any]]) -> JobResult | None:
        if not any(report.get("stop") for report in reports):
            return None
        self._stopping_since = self._stopping_since or time.monotonic()
        waited = time.monotonic() - self._stopping_since
        # torchrun also sends SIGTERM when a rank has died, and that news may be on its way.
        if not self._context.has_progress and waited > _PERIOD:
            return STOPPED_EARLY
        grace_period = self._settings.grace_period
        return grace_period_exceeded(grace_period) if waited > grace_period else None

    def _check_hang(self, reports: list[dict[str, Any]]) -> JobResult | None:
        if not all(reports):
            return None
        everyone = dict(zip(self._group.names, reports, strict=True))
        busy = {name: r for name, r in everyone.items() if not r["waits_for"]}
        beats = [report["beats"] for report in reports]
        if beats != self._progress[0] or any(r["expects_slow_work"] for r in busy.values()):
            self._progress = (beats, time.monotonic())
        limit = self._settings.hang_timeout
        if time.monotonic() - self._progress[1] < limit:
            return None
        stuck = listed(f"{name} hangs in {report['location']}" for name, report in busy.items())
        cause = stuck or (
            f"all ranks wait for each other, rank 0 for {reports[0]['waits_for']} in "
            f"{reports[0]['location']}. Check that the nodes can reach each other on every port"
        )
        return JobResult("lost", f"no progress for {limit:g} s (hang_timeout): {cause}.")


def _location(thread: int) -> str:
    """Name the innermost line of this package that a thread is running."""
    frame = sys._current_frames().get(thread)
    while frame is not None:
        path = Path(frame.f_code.co_filename)
        if path.is_relative_to(_PACKAGE):
            return f"{path.relative_to(_PACKAGE)}:{frame.f_lineno}"
        frame = frame.f_back
    return "an unknown place"
