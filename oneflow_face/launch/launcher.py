"""The launcher: run a job on as many ranks and nodes as its settings ask for.

One node runs in this process. Many get one ssh connection each, which carries the node's logs and,
by closing, stops it.
"""

import os
import shlex
import subprocess
import sys
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import wait
from contextlib import suppress
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import IO, Any, NoReturn

from oneflow_face.config.settings import LaunchSettings
from oneflow_face.errors import UserError
from oneflow_face.launch import rank, torchrun
from oneflow_face.launch.node import RESULT_PREFIX, run_node
from oneflow_face.launch.placement import Placement, outside_placement
from oneflow_face.launch.result import ABANDONED, JobResult
from oneflow_face.launch.signals import POLL_SECONDS, StopRequests, stop_requests
from oneflow_face.launch.spec import JobFunction, JobSpec, has_unknown_nodes, node_name
from oneflow_face.system.background import in_thread
from oneflow_face.system.console import console

Show = Callable[[dict[str, Any]], None]
Review = Callable[[JobResult], JobResult]
"""Lets a command turn a failure into something to show."""

_SHUTDOWN_SECONDS = 10.0


def run_job(
    function: JobFunction,
    settings: LaunchSettings,
    arguments: dict[str, Any],
    node_rank: int | None = None,
) -> dict[str, Any]:
    """Have every rank call `function(settings, context, arguments)`. Returns rank 0's value.

    With `node_rank`, only that node's ranks are started, here.
    """
    return _run(JobSpec(function, settings, arguments), node_rank).unwrap()


def run_command(job: JobSpec, node_rank: int | None, show: Show, review: Review) -> int:
    """A command may itself be one rank of torchrun's or Slurm's launch. Returns its exit status."""
    if node_rank is None and (place := outside_placement(job.settings)):
        _run_as_rank(job, place, show, review)
    result = review(_run(job, node_rank))
    show(result.unwrap())
    return result.status


def _run(job: JobSpec, node_rank: int | None) -> JobResult:
    with stop_requests() as stop:
        if _needs_ssh(job.settings, node_rank):
            return _run_over_ssh(job, stop)
        return run_node(job, node_rank or 0, stop)


def _run_as_rank(job: JobSpec, place: Placement, show: Show, review: Review) -> NoReturn:
    def deliver(result: JobResult) -> int:
        reviewed = review(result)
        if reviewed.kind == "done" and place.rank == 0:
            show(reviewed.value)
        # The rank that was lost may be the one that prints for this node.
        elif result.kind != "done" and (place.local_rank == 0 or result.kind == "lost"):
            console.print(f"error: {result.message}", style="red")
        return reviewed.status

    def orphaned() -> bool:
        return "TORCHELASTIC_RUN_ID" in os.environ and os.getppid() != parent

    parent = os.getppid()
    if job.settings.max_restarts:
        raise UserError(
            "max_restarts needs oneflow-face's own launcher. Under torchrun or Slurm, use their "
            'restarts with resume="auto".'
        )
    rank.run_rank(replace(job, settings=place.fitted(job.settings)), place, deliver, orphaned)


def dry_run(job: JobSpec, node_rank: int | None) -> list[str]:
    """The commands that would run, as lines of shell. Nothing is contacted."""
    settings, lines = job.settings, []
    python = torchrun.worker_python(settings)
    if _needs_ssh(settings, node_rank):
        lines = [shlex.join(_ssh_command(job, node)) for node in range(settings.num_nodes)]
        python = torchrun.worker_python(settings, _remote_python(settings))
    words = torchrun.arguments(settings, Path("PRIVATE_FOLDER"), python)
    return [*lines, f"# Each node runs, in its own process: {shlex.join(['torchrun', *words])}"]


def _needs_ssh(settings: LaunchSettings, node_rank: int | None) -> bool:
    if node_rank is not None and not 0 <= node_rank < settings.num_nodes:
        raise UserError(
            f"--node-rank is {node_rank}, but with num_nodes={settings.num_nodes} it must be "
            f"from 0 to {settings.num_nodes - 1}."
        )
    return node_rank is None and settings.num_nodes > 1


def _run_over_ssh(job: JobSpec, stop: StopRequests) -> JobResult:
    """The job's result if any node has it, or else the first failure."""
    connections: list[_SshConnection] = []
    results: dict[int, JobResult] = {}  # As they arrived.
    deadline = float("inf")
    try:
        for node in range(job.settings.num_nodes):
            connections.append(_SshConnection(job, node))
        while len(results) < len(connections) and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS)
            for node, connection in enumerate(connections):
                if node not in results and (result := connection.result()):
                    results[node] = result
                connection.request_stop(bool(results or stop.asked) + stop.insisted)
            if results or stop.insisted:
                deadline = min(deadline, time.monotonic() + _SHUTDOWN_SECONDS)
    finally:
        for connection in connections:
            connection.close()
    # One node's failure makes the others stop. Only after insisting is it the other way round.
    priority = {"done": 3, "stopped": 2 if stop.insisted else 0}
    return max(results.values(), key=lambda each: priority.get(each.kind, 1), default=ABANDONED)


class _SshConnection:
    def __init__(self, job: JobSpec, node: int) -> None:
        self._settings, self._node = job.settings, node
        self._result: JobResult | None = None
        self._last_lines: deque[str] = deque(maxlen=3)
        self._requests = 0
        pipe = subprocess.PIPE
        try:
            # In a session of its own, so that Ctrl-C reaches the launcher alone.
            self.process = subprocess.Popen(
                _ssh_command(job, node),
                stdin=pipe,
                stdout=pipe,
                stderr=pipe,
                start_new_session=True,
            )
        except FileNotFoundError:
            raise UserError("there is no `ssh` on the PATH. Install OpenSSH's client.") from None
        streams = self.process.stdout, self.process.stderr
        self._relays = [in_thread(self._relay, stream) for stream in streams]

    def _relay(self, stream: IO[bytes]) -> None:
        for raw in stream:
            line = raw.decode(errors="replace").rstrip()
            if RESULT_PREFIX in line:
                self._result = JobResult.from_json(line.partition(RESULT_PREFIX)[2])
            else:
                self._last_lines.append(line)
                with suppress(OSError, SystemExit):
                    console.print(f"[node {self._node}] {line}")
        stream.close()

    def request_stop(self, times: int) -> None:
        """Once asks the node to save and stop; twice, to stop at once."""
        if times > self._requests and self.process.stdin:
            with suppress(OSError):
                os.write(self.process.stdin.fileno(), b"\n" * (times - self._requests))
            self._requests = times

    def close(self) -> None:
        """A node that is still running takes this as a request to save and stop."""
        self.process.kill()
        self.process.wait()
        if self.process.stdin:
            self.process.stdin.close()

    def result(self) -> JobResult | None:
        if self.process.poll() is None:
            return None
        wait(self._relays[:1], _SHUTDOWN_SECONDS)
        wait(self._relays[1:], 1)  # What the node left running may hold this one open.
        if self._result:
            return self._result
        name, status = node_name(self._settings, self._node), self.process.returncode
        if status == 255:
            cause = f"ssh to {name}, port {self._settings.ssh_port or 22}, failed"
            advice = "Check that it is up, and that `ssh` logs in with a key and a known host key."
        else:
            cause = f"{name} ended with status {status}"
            advice = "Check that remote_python exists there, and has oneflow-face installed."
        return JobResult("failed", f"{cause}: {' '.join(self._last_lines)} {advice}")


def _ssh_command(job: JobSpec, node: int) -> list[str]:
    settings = job.settings
    if has_unknown_nodes(settings):
        raise UserError(
            "node_ips lacks the addresses of nodes that torchrun or Slurm started. Start the job "
            "that way again, or give node_ips."
        )
    # ssh keeps the first value it is given for an option, so the user's come first.
    words = ["ssh"]
    for option in settings.ssh_options:
        short = "=" in option and not option.startswith("-") and words[-1] != "-o"
        words += ["-o", option] if short else [option]
    words += ["-T", "-o", "BatchMode=yes"]
    words += ["-o", f"ConnectTimeout={max(round(settings.connect_timeout), 1)}"]
    words += ["-o", f"ServerAliveInterval={max(round(settings.rank_timeout / 2), 1)}"]
    words += ["-p", str(settings.ssh_port)] if settings.ssh_port else []
    words += ["-l", settings.ssh_user] if settings.ssh_user else []

    patterns = (*settings.forward_env, "ONEFLOW_FACE_ONEFLOW_PYTHON")
    variables = [
        f"{name}={value}"
        for name, value in sorted(os.environ.items())
        if any(fnmatchcase(name, pattern) for pattern in patterns)
    ]
    python = _remote_python(settings)
    home, python = ("~/", python[2:]) if python.startswith("~/") else ("", python)
    arguments = shlex.join(["-m", "oneflow_face.launch.node", str(node), job.to_json()])
    # Relative paths start from the same folder as here or, on a node without it, from home.
    remote = (
        f"cd {shlex.quote(str(Path.cwd()))} 2>/dev/null; "
        f"exec {shlex.join(['env', *variables])} {home}{shlex.quote(python)} {arguments}"
    )
    return [*words, settings.node_ips[node], remote]


def _remote_python(settings: LaunchSettings) -> str:
    return settings.remote_python or sys.executable
