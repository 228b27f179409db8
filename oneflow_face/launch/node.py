"""One node: join the others, have torchrun start the ranks, watch them, and restart after a loss.

ssh starts this module on each node, with the node's rank and the job as its arguments.
The launcher then does the restarting, as only it can make a connection again.
"""

import logging
import math
import os
import signal
import socket
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import NoReturn

import psutil

from oneflow_face.config.settings import LaunchSettings
from oneflow_face.distributed.group import Group
from oneflow_face.distributed.rendezvous import Rendezvous
from oneflow_face.distributed.token import TOKEN, new_token, shared_token
from oneflow_face.errors import JobError, RankLostError, UserError
from oneflow_face.launch import spec, torchrun
from oneflow_face.launch.node_folder import NodeFolder, NodeInfo
from oneflow_face.launch.result import ABANDONED, STOPPED_EARLY, JobResult, grace_period_exceeded
from oneflow_face.launch.signals import POLL_SECONDS, StopRequests, stop_requests, unless_stopped
from oneflow_face.launch.spec import JobSpec, rank_name
from oneflow_face.system.background import in_thread
from oneflow_face.system.console import show_messages

log = logging.getLogger("oneflow_face.launch.node")

RESULT_PREFIX = "oneflow-face result: "
STARTED = "oneflow-face node started"
LAUNCH_ID = "ONEFLOW_FACE_LAUNCH_ID"

_EXIT_SECONDS = 7.0
"""How long ranks get to exit once the job has a result."""
_NO_RESULT = JobResult("failed", "the ranks exited without doing the job. Check worker_python.")


def run_node(job: JobSpec, node: int, stop: StopRequests) -> JobResult:
    """Run the only node, or one of several that are started by hand."""
    token = new_token() if job.settings.num_nodes == 1 else shared_token()
    launch_id = new_launch_id()
    return with_restarts(job.settings, stop, lambda _: _attempt(job, node, launch_id, token, stop))


def new_launch_id() -> str:
    return os.urandom(8).hex()


def with_restarts(
    settings: LaunchSettings, stop: StopRequests, attempt: Callable[[int], JobResult]
) -> JobResult:
    """Call `attempt` with the number of restarts so far, and again whenever it loses a rank."""
    most = settings.max_restarts
    for restarts in range(most + 1):
        try:
            result = attempt(restarts)
        except (UserError, JobError) as error:
            return JobResult.from_error(error)
        if result.kind != "lost" or stop.asked or restarts == most:
            break
        log.warning("%s Restart %d of %d.", result.message, restarts + 1, most)
    return result


def _attempt(job: JobSpec, node: int, launch_id: str, token: str, stop: StopRequests) -> JobResult:
    settings = job.settings
    torchrun.check_python(settings, node)
    with closing(_join_nodes(settings, node, token, stop)) as nodes, ExitStack() as stack:
        private = tempfile.TemporaryDirectory(prefix="oneflow-face-", ignore_cleanup_errors=True)
        folder = NodeFolder(Path(stack.enter_context(private)))
        control_port, engine_port = _ports(settings, stack)
        folder.write_job(
            job,
            NodeInfo(
                node=node,
                node_pid=os.getpid(),
                launch_id=launch_id,
                control_port=control_port,
                engine_port=engine_port,
            ),
        )
        secrets = settings.secrets() | {TOKEN: token}
        for local_rank in range(settings.device_num_per_node):
            stack.enter_context(folder.offering_secrets(local_rank, secrets))
        agent = stack.enter_context(torchrun.agent(settings, folder.path))
        result = _Supervisor(settings, folder, nodes, stop, agent).run()
        nodes.notify(result.to_json().encode())
    return result


def _join_nodes(settings: LaunchSettings, node: int, token: str, stop: StopRequests) -> Group:
    address, port = spec.master_address(settings), settings.master_port or spec.DEFAULT_PORT
    names = [spec.node_name(settings, each) for each in range(settings.num_nodes)]
    timeout, facts = settings.connect_timeout, spec.shared_settings(settings)
    rendezvous = Rendezvous("nodes", address, port, names, timeout, token=token, facts=facts)
    (nodes,) = unless_stopped(lambda: stop.asked, lambda: rendezvous.join(node))
    for link in nodes.links.values():
        link.settimeout(settings.connect_timeout)
    return nodes


def _ports(settings: LaunchSettings, stack: ExitStack) -> tuple[int, int]:
    """Choose the control plane's port and the framework's port."""
    if settings.num_nodes > 1 or settings.master_port:
        port = settings.master_port or spec.DEFAULT_PORT
        return port + spec.CONTROL_OFFSET, port + spec.ENGINE_OFFSET
    # The socket never listens, so rank 0 can take its port, while no other job is given it.
    reserved = stack.enter_context(socket.socket())
    reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    reserved.bind(("127.0.0.1", 0))
    return reserved.getsockname()[1], 0


class _Supervisor:
    """Watch this node's ranks until the attempt has a result, and leave none behind."""

    def __init__(
        self,
        settings: LaunchSettings,
        folder: NodeFolder,
        nodes: Group,
        stop: StopRequests,
        agent: "Future[dict[int, int]]",
    ) -> None:
        self._settings, self._folder, self._nodes = settings, folder, nodes
        self._stop, self._agent = stop, agent
        self._remote_result: JobResult | None = None
        self._stopping_since = self._ending_since = self._silent_since = math.inf
        self._last_heartbeat = 0

    def run(self) -> JobResult:
        agent, forced = self._agent, None
        while not forced and time.monotonic() < self._ending_since + _EXIT_SECONDS:
            if wait([agent], POLL_SECONDS).done:
                break
            self._poll()
            if self._ending_since == math.inf:
                forced = self._forced_end()
        killed = self._kill_ranks()
        if agent.done() and agent.exception():
            return JobResult("failed", f"torchrun could not start the ranks: {agent.exception()}")
        first = self._nodes.rank * self._settings.device_num_per_node
        failed = agent.result() if agent.done() else {}
        codes = {first + rank: code for rank, code in failed.items() if first + rank not in killed}
        return forced or self._root_cause(codes) or (STOPPED_EARLY if failed else _NO_RESULT)

    def _poll(self) -> None:
        now = time.monotonic()
        for node in self._nodes.readable():
            # A node that dies sends no result. Its ranks notice, and stop the job or are missed.
            with suppress(RankLostError):
                result = JobResult.from_json(self._nodes.receive(node))
                self._remote_result = self._remote_result or result
        if self._stop.asked and self._stopping_since == math.inf:
            self._stopping_since = now
            if self._nodes.rank == 0:
                log.info("Stopping. Any progress is saved first; Ctrl-C again gives that up.")
        if self._stop.asked or self._remote_result:
            self._folder.ask_to_stop()
        if self._remote_result or self._folder.results():
            self._ending_since = min(self._ending_since, now)
        if (heartbeat := self._folder.last_heartbeat()) != self._last_heartbeat:
            self._last_heartbeat, self._silent_since = heartbeat, now

    def _forced_end(self) -> JobResult | None:
        """Return a result if the node must end the job, as its ranks' watchdogs have not."""
        settings, now = self._settings, time.monotonic()
        if self._stop.insisted:
            return ABANDONED
        if now > self._stopping_since + settings.grace_period + _EXIT_SECONDS:
            return grace_period_exceeded(settings.grace_period)
        if now > self._silent_since + settings.hang_timeout + _EXIT_SECONDS:
            names = ", ".join(rank_name(settings, rank) for rank in sorted(self._folder.pids()))
            silence = f"{settings.hang_timeout:g} s (hang_timeout)"
            return JobResult("lost", f"nothing heard from {names} for {silence}.")
        return None

    def _kill_ranks(self) -> set[int]:
        """Kill ranks until torchrun's agent has ended, as it may still be starting some."""
        killed, deadline = set(), time.monotonic() + _EXIT_SECONDS
        while not self._agent.done() and time.monotonic() < deadline:
            for rank, pid in self._folder.pids().items():
                with suppress(psutil.Error):
                    process = psutil.Process(pid)
                    if psutil.Process() in process.parents():
                        process.kill()
                        killed.add(rank)
            wait([self._agent], POLL_SECONDS)
        return killed

    def _root_cause(self, exit_codes: dict[int, int]) -> JobResult | None:
        """Pick the result that explains the others.

        When one rank dies, torchrun sends the rest SIGTERM, so a stop is the weakest cause.
        """
        reported = self._folder.results()
        results = [result for result in (*reported.values(), self._remote_result) if result]
        result = min(results, key=lambda each: each.kind == "stopped", default=None)
        if result is None or result.kind in ("lost", "stopped"):
            for rank, code in exit_codes.items():
                if rank not in reported and code != -signal.SIGTERM:
                    cause = f"{rank_name(self._settings, rank)} {_describe_exit(code)}"
                    return JobResult("lost", cause, result.value if result else {})
        return result


def _describe_exit(code: int) -> str:
    if code > 0:
        return f"exited with status {code}."
    if code == -signal.SIGKILL:
        return "was killed by SIGKILL. If nobody sent that, the node ran out of memory."
    return f"was killed by signal {-code} ({signal.strsignal(-code)})."


def _stop_predecessor(launch_id: str) -> None:
    """Stop the process that a broken connection left here, as it may hold the run folder."""
    own = psutil.Process()
    ours, arguments = [own, *own.parents()], own.cmdline()[-3:]
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            alike = process not in ours and process.cmdline()[-3:] == arguments
            if alike and process.environ().get(LAUNCH_ID) == launch_id:
                process.terminate()
                while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                    time.sleep(POLL_SECONDS)


def main(node: int, job_json: str) -> NoReturn:
    """Run a node that ssh has started.

    A byte or the end of stdin asks the job to save and stop. A second byte stops it at once.
    """
    show_messages()
    with stop_requests() as stop:

        def follow_launcher() -> None:
            os.read(0, 1)
            stop.asked = True
            stop.insisted = bool(os.read(0, 1))

        in_thread(follow_launcher)
        launch_id = os.environ.get(LAUNCH_ID) or new_launch_id()
        with suppress(OSError):
            print(STARTED, flush=True)
        try:
            job = JobSpec.from_json(job_json, f"node {node}")
            unless_stopped(lambda: stop.asked, lambda: _stop_predecessor(launch_id))
            result = _attempt(job, node, launch_id, shared_token(), stop)
        except (UserError, JobError) as error:
            result = JobResult.from_error(error)
    with suppress(OSError):
        print(RESULT_PREFIX + result.to_json(), flush=True)
    os._exit(result.status)


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])
