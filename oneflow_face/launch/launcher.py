"""Run a job on as many ranks and nodes as its settings ask for."""

import os
import shlex
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

from oneflow_face.config.settings import Settings
from oneflow_face.errors import UserError
from oneflow_face.launch import rank, ssh, torchrun
from oneflow_face.launch.node import run_node
from oneflow_face.launch.spec import JobSpec
from oneflow_face.launch.placement import Placement, outside_placement
from oneflow_face.launch.signals import stop_requests
from oneflow_face.launch.result import JobResult
from oneflow_face.system.console import console

Result = dict[str, Any]
Review = Callable[[JobResult], JobResult]
"""Lets a command make a result of a failure."""


def run_job(
    function: str, settings: Settings, arguments: Result, node_rank: int | None = None
) -> Result:
    """Have every rank call `function(settings, context, arguments)`. Returns rank 0's result.

    With `node_rank`, only that node's ranks are started, here.
    """
    return _run(JobSpec(function, settings, arguments), node_rank).unwrap()


def run_command(
    order: JobSpec,
    node_rank: int | None,
    show: Callable[[Result], None],
    review: Review | None = None,
) -> Result:
    """`run_job` for a command, which may itself be one rank of torchrun's or Slurm's launch."""
    review = review or (lambda verdict: verdict)
    if node_rank is None and (place := outside_placement(order.settings)):
        _be_rank(order, place, show, review)
    result = review(_run(order, node_rank)).unwrap()
    show(result)
    return result


def _run(order: JobSpec, node_rank: int | None) -> JobResult:
    _check_node_rank(order.settings, node_rank)
    with stop_requests() as stop:
        if order.settings.num_nodes > 1 and node_rank is None:
            return ssh.run_nodes(order, stop)
        return run_node(order, node_rank or 0, stop)


def _be_rank(
    order: JobSpec, place: Placement, show: Callable[[Result], None], review: Review
) -> NoReturn:
    def deliver(verdict: JobResult) -> int:
        reviewed = review(verdict)
        if reviewed.kind == "done" and place.rank == 0:
            show(reviewed.result)
        # The rank that was lost may be the one that speaks for this node.
        elif verdict.kind != "done" and (place.local_rank == 0 or verdict.kind == "lost"):
            console.print(f"error: {verdict.message}", style="red")
        return reviewed.status

    def orphaned() -> bool:
        return "TORCHELASTIC_RUN_ID" in os.environ and os.getppid() != parent

    parent = os.getppid()
    if order.settings.max_restarts:
        raise UserError(
            "max_restarts needs oneflow-face's own launcher. Under torchrun or Slurm, use their "
            'restarts with resume="auto".'
        )
    rank.serve(replace(order, settings=place.fitted(order.settings)), place, deliver, orphaned)


def dry_run(order: JobSpec, node_rank: int | None) -> list[str]:
    """The commands that would run, as lines of shell. Nothing is contacted."""
    settings, lines = order.settings, []
    _check_node_rank(settings, node_rank)
    python = torchrun.worker_python(settings)
    if settings.num_nodes > 1 and node_rank is None:
        lines = [shlex.join(ssh.ssh_command(order, node)) for node in range(settings.num_nodes)]
        python = torchrun.worker_python(settings, ssh.remote_python(settings))
    words = torchrun.arguments(settings, Path("PRIVATE_FOLDER"), python)
    return [*lines, f"# Each node runs, in its own process: {shlex.join(['torchrun', *words])}"]


def _check_node_rank(settings: Settings, node_rank: int | None) -> None:
    if node_rank is not None and not 0 <= node_rank < settings.num_nodes:
        raise UserError(
            f"--node-rank is {node_rank}, but with num_nodes={settings.num_nodes} it must be "
            f"from 0 to {settings.num_nodes - 1}."
        )
