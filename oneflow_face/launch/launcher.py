"""The launcher: run a job on as many ranks and nodes as its settings ask for."""

import os
import shlex
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

from oneflow_face.config.settings import LaunchSettings
from oneflow_face.errors import UserError
from oneflow_face.launch import rank, ssh, torchrun
from oneflow_face.launch.node import run_node
from oneflow_face.launch.placement import Placement, outside_placement
from oneflow_face.launch.result import JobResult
from oneflow_face.launch.signals import stop_requests
from oneflow_face.launch.spec import JobFunction, JobSpec
from oneflow_face.system.console import console

Show = Callable[[dict[str, Any]], None]
Review = Callable[[JobResult], JobResult]
"""Lets a command turn a failure into something to show."""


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
            return ssh.run_nodes(job, stop)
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
        lines = [shlex.join(ssh.ssh_command(job, node)) for node in range(settings.num_nodes)]
        python = torchrun.worker_python(settings, ssh.remote_python(settings))
    words = torchrun.arguments(settings, Path("PRIVATE_FOLDER"), python)
    return [*lines, f"# Each node runs, in its own process: {shlex.join(['torchrun', *words])}"]


def _needs_ssh(settings: LaunchSettings, node_rank: int | None) -> bool:
    if node_rank is not None and not 0 <= node_rank < settings.num_nodes:
        raise UserError(
            f"--node-rank is {node_rank}, but with num_nodes={settings.num_nodes} it must be "
            f"from 0 to {settings.num_nodes - 1}."
        )
    return node_rank is None and settings.num_nodes > 1
