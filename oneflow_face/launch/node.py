"""One node: answer the roll call, have torchrun start the ranks, and restart after a loss.

ssh starts this module on each node, with the node's rank and the order as its arguments.
"""

import logging
import os
import socket
import sys
import tempfile
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import NoReturn

from oneflow_face.config.settings import Settings
from oneflow_face.errors import JobError, UserError
from oneflow_face.launch import torchrun
from oneflow_face.launch.attempt import Attempt
from oneflow_face.launch.mailbox import Mailbox, NodeInfo
from oneflow_face.launch.node_group import join_nodes, tell_nodes
from oneflow_face.launch.spec import CONTROL_OFFSET, DEFAULT_PORT, ENGINE_OFFSET, JobSpec
from oneflow_face.launch.signals import StopRequests, stop_requests
from oneflow_face.launch.result import JobResult
from oneflow_face.system.background import in_thread
from oneflow_face.system.console import show_messages

log = logging.getLogger("oneflow_face.launch.node")

VERDICT_MARK = "oneflow-face verdict: "


def run_node(order: JobSpec, node: int, stop: StopRequests) -> JobResult:
    most, launch_id = order.settings.max_restarts, os.urandom(8).hex()
    for restarts in range(most + 1):
        try:
            verdict = _attempt(order, node, launch_id, stop)
        except (UserError, JobError) as error:
            return JobResult.of(error)
        if verdict.kind != "lost" or stop.asked or restarts == most:
            break
        log.warning("%s Restart %d of %d.", verdict.message, restarts + 1, most)
    return verdict


def _attempt(order: JobSpec, node: int, launch_id: str, stop: StopRequests) -> JobResult:
    settings = order.settings
    torchrun.check_python(settings, node)
    with ExitStack() as stack:
        nodes = stack.enter_context(closing(join_nodes(settings, node, stop)))
        folder = tempfile.TemporaryDirectory(prefix="oneflow-face-", ignore_cleanup_errors=True)
        mailbox = Mailbox(Path(stack.enter_context(folder)))
        mailbox.leave_order(order, NodeInfo(node, os.getpid(), launch_id, *_ports(settings, stack)))
        agent = stack.enter_context(torchrun.agent(settings, mailbox.folder))
        verdict = Attempt(settings, mailbox, nodes, stop).see_through(agent)
        tell_nodes(nodes, verdict)
    return verdict


def _ports(settings: Settings, stack: ExitStack) -> tuple[int, int]:
    """For the ranks' groups and for the framework."""
    if settings.num_nodes > 1 or settings.master_port:
        port = settings.master_port or DEFAULT_PORT
        return port + CONTROL_OFFSET, port + ENGINE_OFFSET
    # Bound but not listening: rank 0 can take the port, and no other job is given it.
    reserved = stack.enter_context(socket.socket())
    reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    reserved.bind(("127.0.0.1", 0))
    return reserved.getsockname()[1], 0


def main(node: int, order_json: str) -> NoReturn:
    """The launcher sends a byte to stop the job, and a second to insist. Its death is the first."""
    show_messages()
    with stop_requests() as stop:

        def follow_launcher() -> None:
            os.read(0, 1)
            stop.asked = True
            stop.insisted = bool(os.read(0, 1))

        in_thread(follow_launcher)
        try:
            verdict = run_node(JobSpec.from_json(order_json, f"node {node}"), node, stop)
        except UserError as error:
            verdict = JobResult.of(error)
    with suppress(OSError):
        print(VERDICT_MARK + verdict.to_json(), flush=True)
    os._exit(verdict.status)


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])
