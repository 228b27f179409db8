"""The launcher: run a job on as many ranks and nodes as its settings ask for.

One node runs in this process. Many get one ssh connection each, which carries the node's logs and,
by closing, stops it. Secrets and environment variables go through its stdin, never its arguments.
"""

import logging
import os
import shlex
import subprocess
import sys
import time
from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import wait
from contextlib import suppress
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import IO, Any, NoReturn

from oneflow_face.config.settings import LaunchSettings
from oneflow_face.distributed.token import TOKEN, new_token, shared_token
from oneflow_face.engines.select import BACKENDS
from oneflow_face.errors import UserError
from oneflow_face.launch import rank, torchrun
from oneflow_face.launch.node import (
    LAUNCH_ID,
    RESULT_PREFIX,
    STARTED,
    new_launch_id,
    run_node,
    with_restarts,
)
from oneflow_face.launch.placement import (
    MustAskError,
    Placement,
    outside_launcher,
    outside_placement,
)
from oneflow_face.launch.result import ABANDONED, JobResult
from oneflow_face.launch.signals import POLL_SECONDS, StopRequests, stop_requests
from oneflow_face.launch.spec import JobFunction, JobSpec, has_unknown_nodes, node_name
from oneflow_face.system.background import in_thread
from oneflow_face.system.console import console

log = logging.getLogger(__name__)

Show = Callable[[dict[str, Any]], None]
Review = Callable[[JobResult], JobResult]
"""This lets a command turn a failure into something to show."""

_SHUTDOWN_SECONDS = 10.0
_REDIAL_SECONDS = 1.0
_SSH_FAILED = 255


def run_job(
    function: JobFunction,
    settings: LaunchSettings,
    arguments: dict[str, Any],
    node_rank: int | None = None,
) -> dict[str, Any]:
    """Have every rank call `function(settings, context, arguments)`. Return rank 0's value.

    With `node_rank`, only that node's ranks are started, here.
    """
    return _run(JobSpec(function, settings, arguments), node_rank).unwrap()


def run_command(job: JobSpec, node_rank: int | None, show: Show, review: Review) -> int:
    """Run a command's job, and return its exit status.

    If torchrun or Slurm has started this process, it becomes one rank and never returns.
    """
    if node_rank is None and (place := outside_placement(job.settings)):
        _run_as_rank(job, place, show, review)
    _warn_of_idle_nodes(job.settings)
    result = review(_run(job, node_rank))
    show(result.unwrap())
    return result.status


def _run(job: JobSpec, node_rank: int | None) -> JobResult:
    with stop_requests() as stop:
        if _needs_ssh(job.settings, node_rank):
            attempt = partial(_run_over_ssh, job, _exports(_variables(job)), stop)
            return with_restarts(job.settings, stop, attempt)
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
    job = replace(job, settings=_as_rank(job.settings, place))
    token = shared_token() if place.size > 1 else new_token()
    rank.run_rank(job, place, token=token, deliver=deliver, stop_asked=orphaned)


def _as_rank(settings: LaunchSettings, place: Placement) -> LaunchSettings:
    if settings.max_restarts:
        raise UserError(
            "max_restarts needs oneflow-face's own launcher. Under torchrun or Slurm, use their "
            'restarts with resume="auto".'
        )
    return place.fitted(settings)


def _warn_of_idle_nodes(settings: LaunchSettings) -> None:
    given = os.environ.get("SLURM_JOB_NUM_NODES", "")
    if given.isdecimal() and int(given) > settings.num_nodes:
        log.warning(
            "Slurm has given this job %s nodes, but it uses %d, as srun did not start a task for "
            "each rank. `oneflow-face plan --sbatch` prints a script that does.",
            given,
            settings.num_nodes,
        )


def dry_run(job: JobSpec, node_rank: int | None) -> list[str]:
    """List the commands that would run, as lines of shell. No node is contacted."""
    settings, lines, sent = job.settings, [], ""
    if node_rank is None and (line := _dry_run_as_rank(settings)):
        return [line]
    _warn_of_idle_nodes(settings)
    python = torchrun.worker_python(settings)
    if _needs_ssh(settings, node_rank):
        lines = [shlex.join(_ssh_command(job, node)) for node in range(settings.num_nodes)]
        python = torchrun.worker_python(settings, _remote_python(settings))
        sent = f"ssh's stdin gets a line that exports {', '.join(_variables(job))}. "
    words = ["torchrun", *torchrun.arguments(settings, Path("PRIVATE_FOLDER"), python)]
    return [*lines, f"# {sent}Each node runs, in its own process: {shlex.join(words)}"]


def _dry_run_as_rank(settings: LaunchSettings) -> str | None:
    start = f"# Started by {outside_launcher()}, this process starts no other. It is"
    try:
        place = outside_placement(settings, may_ask=False)
    except MustAskError as error:
        return f"{start} {error}, and asks the others which of them share its node."
    if place is None:
        return None
    settings = _as_rank(settings, place)
    return (
        f"{start} rank {place.rank} of {place.size} and local rank {place.local_rank}, with "
        f"num_nodes={settings.num_nodes} device_num_per_node={place.local_size}, and meets the "
        f"others at {place.address}, port {place.control_port}."
    )


def _needs_ssh(settings: LaunchSettings, node_rank: int | None) -> bool:
    if node_rank is not None and not 0 <= node_rank < settings.num_nodes:
        raise UserError(
            f"--node-rank is {node_rank}, but with num_nodes={settings.num_nodes} it must be "
            f"from 0 to {settings.num_nodes - 1}."
        )
    return node_rank is None and settings.num_nodes > 1


def _run_over_ssh(job: JobSpec, exports: bytes, stop: StopRequests, restarts: int) -> JobResult:
    """Run the nodes over ssh. Return the job's result if any has it, or else the first failure."""
    connections: list[_SshConnection] = []
    results: dict[int, JobResult] = {}  # They are in order of arrival.
    deadline = float("inf")
    # A node that has been reached before may be booting.
    redial_until = time.monotonic() + (job.settings.connect_timeout if restarts else 0)
    try:
        for node in range(job.settings.num_nodes):
            connections.append(_SshConnection(job, node, exports))
        while len(results) < len(connections) and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS)
            for node, connection in enumerate(connections):
                if node not in results and (result := connection.result()):
                    patient = not (results or stop.asked) and time.monotonic() < redial_until
                    if connection.started or not (patient and connection.broke):
                        results[node] = result
                    elif time.monotonic() > connection.made_at + _REDIAL_SECONDS:
                        connection.close()
                        connections[node] = _SshConnection(job, node, exports)
                        continue
                connection.request_stop(bool(results or stop.asked) + stop.insisted)
            if results or stop.insisted:
                deadline = min(deadline, time.monotonic() + _SHUTDOWN_SECONDS)
    finally:
        for connection in connections:
            connection.close()
    # A failure makes other nodes stop, so it is the cause. After a second Ctrl-C, the stop is.
    priority = {"done": 3, "stopped": 2 if stop.insisted else 0}
    result = max(results.values(), key=lambda each: priority.get(each.kind, 1), default=ABANDONED)
    broken = [
        results[node]
        for node in results
        if connections[node].broke and (restarts or connections[node].started)
    ]
    finished = result.kind == "done" and result.value.get("outcome") != "stopped"
    if broken and not (finished or stop.asked) and restarts < job.settings.max_restarts:
        return replace(broken[0], kind="lost")
    return result


class _SshConnection:
    def __init__(self, job: JobSpec, node: int, exports: bytes) -> None:
        self._settings, self._node = job.settings, node
        self.made_at, self.started = time.monotonic(), False
        self.broke = False
        """`result` sets this if ssh itself failed or was killed."""
        self._result: JobResult | None = None
        self._last_lines: deque[str] = deque(maxlen=3)
        self._requests = 0
        pipe = subprocess.PIPE
        try:
            # ssh gets a session of its own, so that Ctrl-C reaches the launcher alone.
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
        # This needs a thread, as ssh reads nothing until it has logged in.
        self._sending = in_thread(self._send, exports)

    def _send(self, data: bytes) -> None:
        with suppress(OSError):
            while data and self.process.stdin:
                data = data[os.write(self.process.stdin.fileno(), data) :]

    def _relay(self, stream: IO[bytes]) -> None:
        for raw in stream:
            line = raw.decode(errors="replace").rstrip()
            if RESULT_PREFIX in line:
                self._result = JobResult.from_json(line.partition(RESULT_PREFIX)[2])
            elif line.endswith(STARTED):
                self.started = True
            else:
                self._last_lines.append(line)
                with suppress(OSError, SystemExit):
                    console.print(f"[node {self._node}] {line}")
        stream.close()

    def request_stop(self, times: int) -> None:
        """Send up to `times` requests. The first is to save and stop, the second to stop now."""
        if times > self._requests and self._sending.done():
            self._send(b"\n" * (times - self._requests))
            self._requests = times

    def close(self) -> None:
        """End ssh. A node that is still running takes that as a request to save and stop."""
        self.process.kill()
        self.process.wait()
        if self.process.stdin:
            self.process.stdin.close()

    def result(self) -> JobResult | None:
        if self.process.poll() is None:
            return None
        wait(self._relays[:1], _SHUTDOWN_SECONDS if self.process.returncode >= 0 else 1)
        wait(self._relays[1:], 1)  # What the node left running may hold this one open.
        if self._result:
            return self._result
        name, status = node_name(self._settings, self._node), self.process.returncode
        self.broke = status == _SSH_FAILED or status < 0
        if self.broke:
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

    python = _remote_python(settings)
    home, python = ("~/", python[2:]) if python.startswith("~/") else ("", python)
    arguments = shlex.join(["-m", "oneflow_face.launch.node", str(node), job.to_json()])
    # Relative paths start from the same folder as here or, on a node without it, from home.
    remote = (
        f"cd {shlex.quote(str(Path.cwd()))} 2>/dev/null; "
        f'read -r exports; eval "$exports"; exec {home}{shlex.quote(python)} {arguments}'
    )
    return [*words, settings.node_ips[node], remote]


def _variables(job: JobSpec) -> dict[str, str]:
    """Collect the environment variables that one launch sends to its nodes."""
    interpreters = filter(None, (backend.python_variable for backend in BACKENDS.values()))
    patterns = (*job.settings.forward_env, *interpreters)
    forwarded = {}
    for name, value in sorted(os.environ.items()):
        if any(fnmatchcase(name, pattern) for pattern in patterns):
            if name.isascii() and name.isidentifier():
                forwarded[name] = value
            else:
                log.warning("forward_env leaves out %r, as a shell cannot set that name.", name)
    return forwarded | job.settings.secrets() | {TOKEN: new_token(), LAUNCH_ID: new_launch_id()}


def _exports(variables: Mapping[str, str]) -> bytes:
    """Write one line of shell that exports the variables.

    Python itself may need them to start, and `export` shows them in no process's arguments.
    """
    words = shlex.join(f"{name}={value}" for name, value in variables.items())
    one_line = words.replace("\n", "'\"${newline%.}\"'")
    return os.fsencode(f"newline=$(printf '\\n.'); export {one_line}\n")


def _remote_python(settings: LaunchSettings) -> str:
    return settings.remote_python or sys.executable
