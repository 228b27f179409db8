"""A thread in each rank that ends the whole job, with one named cause, when any rank fails.

Ranks tell rank 0 twice a second that they are alive and how far they are. Rank 0 answers with a
sign of life or with the verdict. The main threads may be stuck in a collective by then, so a
verdict ends the process from here.
"""

import json
import select
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

from oneflow_face.config.settings import Settings
from oneflow_face.errors import RankLostError
from oneflow_face.launch.result import STOPPED_EARLY, JobResult, overdue
from oneflow_face.ranks.context import CONNECTION_ADVICE, RankContext
from oneflow_face.ranks.group import Group

_PERIOD = 0.5
_PACKAGE = Path(__file__).parents[1]


class Watchdog:
    def __init__(
        self,
        group: Group,
        context: RankContext,
        settings: Settings,
        stop_asked: Callable[[], bool],
        end: Callable[[JobResult], NoReturn],
    ) -> None:
        self._group, self._context, self._settings = group, context, settings
        self._stop_asked, self._end = stop_asked, end
        self._main = threading.get_ident()
        self._own: JobResult | None = None
        self._reports: dict[int, dict[str, Any]] = {}
        self._heard = dict.fromkeys(group.links, time.monotonic())
        self._progress: tuple[list[int], float] = ([], time.monotonic())
        self._stopping_since: float | None = None
        for link in group.links.values():
            link.settimeout(settings.rank_timeout)
        self._thread = threading.Thread(target=self._watch, name="watchdog", daemon=True)
        self._thread.start()

    def conclude(self, verdict: JobResult) -> NoReturn:
        """Hand in this rank's own verdict. The process ends with the job's."""
        self._own = verdict
        with self._context.group.waiting("the end of the job"):
            self._thread.join()
        self._end(verdict)

    def _watch(self) -> None:
        verdict, spoken = None, 0.0
        while verdict is None:
            if self._stop_asked():
                self._context.stop.set()
            if time.monotonic() - spoken > (_PERIOD / 10 if self._own else _PERIOD):
                spoken = time.monotonic()
                self._reports[self._group.rank] = self._report()
                self._tell(self._reports[self._group.rank])
            verdict = self._listen() or self._judge()
        if self._group.rank == 0:
            self._tell({"final": verdict.to_json()})
            if verdict.kind == "done":
                self._see_off()
        self._end(verdict)

    def _see_off(self) -> None:
        """Closing a socket with unread reports resets it, which could cut the result short."""
        for link in self._group.links.values():
            with suppress(OSError):
                while link.recv(1 << 16):
                    pass

    def _report(self) -> dict[str, Any]:
        context, verdict = self._context, self._own or self._overdue_trial()
        return {
            "beats": context.beats,
            "patient": context.expects_slow_work,
            "waits_for": context.group.waits_for,
            "stop": context.stop.is_set(),
            "place": _place(self._main),
            "verdict": verdict and verdict.to_json(),
        }

    def _overdue_trial(self) -> JobResult | None:
        trial, limit = self._context.trial, self._settings.connect_timeout
        if trial is None or time.monotonic() - trial[1] < limit:
            return None
        cause = f"{trial[0]} did not finish within {limit:g} s (connect_timeout)"
        return JobResult(
            "lost", f"{self._group.names[self._group.rank]}: {cause}. {CONNECTION_ADVICE}"
        )

    def _tell(self, message: dict[str, Any]) -> None:
        for rank in self._group.links:
            with suppress(RankLostError):  # Listening finds out, and says so.
                self._group.send(json.dumps(message).encode(), rank)

    def _listen(self) -> JobResult | None:
        group, limit = self._group, self._settings.rank_timeout
        ranks = {link.fileno(): rank for rank, link in group.links.items()}
        poll = select.poll()
        for descriptor in ranks:
            poll.register(descriptor, select.POLLIN)
        for descriptor, _ in poll.poll(100):
            rank = ranks[descriptor]
            try:
                self._reports[rank] = json.loads(group.receive(rank))
            except RankLostError:
                return JobResult("lost", f"{group.names[rank]} died.")
            self._heard[rank] = time.monotonic()
            if final := self._reports[rank].get("final"):
                return JobResult.from_json(final)
        silent = [rank for rank, heard in self._heard.items() if time.monotonic() - heard > limit]
        if silent:
            names = ", ".join(group.names[rank] for rank in silent)
            return JobResult("lost", f"nothing heard from {names} for {limit:g} s (rank_timeout).")
        return None

    def _judge(self) -> JobResult | None:
        if self._group.rank != 0:
            return None
        reports = [self._reports.get(rank, {}) for rank in range(self._group.size)]
        verdicts = [JobResult.from_json(r["verdict"]) for r in reports if r.get("verdict")]
        failure = next((verdict for verdict in verdicts if verdict.kind != "done"), None)
        if failure or len(verdicts) == len(reports):
            return failure or verdicts[0]
        return self._stop(reports) or self._hang(reports)

    def _stop(self, reports: list[dict[str, Any]]) -> JobResult | None:
        if not any(report.get("stop") for report in reports):
            return None
        self._stopping_since = self._stopping_since or time.monotonic()
        waited = time.monotonic() - self._stopping_since
        # torchrun also sends SIGTERM when a rank has died, and that news may be on its way.
        if not self._context.has_progress and waited > _PERIOD:
            return STOPPED_EARLY
        grace_period = self._settings.grace_period
        return overdue(grace_period) if waited > grace_period else None

    def _hang(self, reports: list[dict[str, Any]]) -> JobResult | None:
        if not all(reports):
            return None
        everyone = dict(zip(self._group.names, reports, strict=True))
        busy = {name: r for name, r in everyone.items() if not r["waits_for"]}
        beats = [report["beats"] for report in reports]
        if beats != self._progress[0] or any(report["patient"] for report in busy.values()):
            self._progress = (beats, time.monotonic())
        limit = self._settings.hang_timeout
        if time.monotonic() - self._progress[1] < limit:
            return None
        blamed = "; ".join(f"{name} hangs in {report['place']}" for name, report in busy.items())
        cause = blamed or (
            f"all ranks wait for each other, rank 0 for {reports[0]['waits_for']} in "
            f"{reports[0]['place']}. Check that the nodes can reach each other on every port"
        )
        return JobResult("lost", f"no progress for {limit:g} s (hang_timeout): {cause}.")


def _place(thread: int) -> str:
    """The innermost line of this package that a thread is in, for messages."""
    frame = sys._current_frames().get(thread)
    while frame is not None:
        path = Path(frame.f_code.co_filename)
        if path.is_relative_to(_PACKAGE):
            return f"{path.relative_to(_PACKAGE)}:{frame.f_lineno}"
        frame = frame.f_back
    return "an unknown place"
