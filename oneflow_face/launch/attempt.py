"""One attempt at a job on one node: see its ranks through to a verdict, and leave none behind."""

import logging
import math
import signal
import time
from concurrent.futures import Future, wait
from contextlib import suppress

import psutil

from oneflow_face.config.settings import Settings
from oneflow_face.launch.mailbox import Mailbox
from oneflow_face.launch.node_group import hear_nodes
from oneflow_face.launch.spec import rank_name
from oneflow_face.launch.signals import POLL_SECONDS, StopRequests
from oneflow_face.launch.result import ABANDONED, STOPPED_EARLY, JobResult, overdue
from oneflow_face.ranks.group import Group

log = logging.getLogger(__name__)

_EXIT_SECONDS = 7.0
"""How long ranks get to exit once the job has a verdict."""
_NO_WORD = JobResult("failed", "the ranks exited without doing the job. Check worker_python.")


class Attempt:
    def __init__(
        self, settings: Settings, mailbox: Mailbox, nodes: Group, stop: StopRequests
    ) -> None:
        self._settings, self._mailbox, self._nodes, self._stop = settings, mailbox, nodes, stop
        self._heard: JobResult | None = None
        self._stopping_since = self._ending_since = math.inf
        self._pulse: tuple[int | None, float] = None, math.inf

    def see_through(self, agent: "Future[dict[int, int]]") -> JobResult:
        """`agent` comes to hold the exit codes of the ranks that failed, by local rank."""
        imposed = None
        while not imposed and time.monotonic() < self._ending_since + _EXIT_SECONDS:
            if wait([agent], POLL_SECONDS).done:
                break
            self._pass_on_news()
            if self._ending_since == math.inf:
                imposed = self._out_of_patience()
        killed = self._kill_ranks(agent)
        if agent.done() and agent.exception():
            return JobResult("failed", f"torchrun could not start the ranks: {agent.exception()}")
        first = self._nodes.rank * self._settings.device_num_per_node
        failed = agent.result() if agent.done() else {}
        codes = {first + rank: code for rank, code in failed.items() if first + rank not in killed}
        return imposed or self._verdict(codes) or (STOPPED_EARLY if failed else _NO_WORD)

    def _pass_on_news(self) -> None:
        now = time.monotonic()
        self._heard = self._heard or hear_nodes(self._nodes)
        if self._stop.asked and self._stopping_since == math.inf:
            self._stopping_since = now
            if self._nodes.rank == 0:
                log.info("Stopping. Any progress is saved first; Ctrl-C again gives that up.")
        if self._stop.asked or self._heard:
            self._mailbox.ask_to_stop()
        if self._heard or self._mailbox.verdicts():
            self._ending_since = min(self._ending_since, now)
        if (pulse := self._mailbox.last_pulse()) != self._pulse[0]:
            self._pulse = pulse, now

    def _out_of_patience(self) -> JobResult | None:
        """The ranks watch each other. This is for when none of them can."""
        settings, now = self._settings, time.monotonic()
        if self._stop.insisted:
            return ABANDONED
        if now > self._stopping_since + settings.grace_period + _EXIT_SECONDS:
            return overdue(settings.grace_period)
        if now > self._pulse[1] + settings.hang_timeout + _EXIT_SECONDS:
            names = ", ".join(rank_name(settings, rank) for rank in sorted(self._mailbox.pids()))
            silence = f"{settings.hang_timeout:g} s (hang_timeout)"
            return JobResult("lost", f"nothing heard from {names} for {silence}.")
        return None

    def _kill_ranks(self, agent: "Future[dict[int, int]]") -> set[int]:
        """Kill until the agent has seen them all go, as it may still be starting some."""
        killed, deadline = set(), time.monotonic() + _EXIT_SECONDS
        while not agent.done() and time.monotonic() < deadline:
            for rank, pid in self._mailbox.pids().items():
                with suppress(psutil.Error):
                    process = psutil.Process(pid)
                    if psutil.Process() in process.parents():
                        process.kill()
                        killed.add(rank)
            wait([agent], POLL_SECONDS)
        return killed

    def _verdict(self, codes: dict[int, int]) -> JobResult | None:
        """When one rank dies, torchrun sends the others SIGTERM. So a stop is the weakest cause."""
        said = self._mailbox.verdicts()
        told = [verdict for verdict in (*said.values(), self._heard) if verdict]
        verdict = min(told, key=lambda each: each.kind == "stopped", default=None)
        if verdict is None or verdict.kind in ("lost", "stopped"):
            for rank, code in codes.items():
                if rank not in said and code != -signal.SIGTERM:
                    cause = f"{rank_name(self._settings, rank)} {_fate(code)}"
                    return JobResult("lost", cause, verdict.result if verdict else {})
        return verdict


def _fate(code: int) -> str:
    if code > 0:
        return f"exited with status {code}."
    if code == -signal.SIGKILL:
        return "was killed by SIGKILL. If nobody sent that, the node ran out of memory."
    return f"was killed by signal {-code} ({signal.strsignal(-code)})."
