"""The nodes of one attempt: they meet before any rank starts, and tell each other how it ended."""

import select
from contextlib import suppress

from oneflow_face.config.settings import Settings
from oneflow_face.errors import RankLostError, UserError
from oneflow_face.launch.spec import DEFAULT_PORT, master_address, node_name, shared_facts
from oneflow_face.launch.signals import StopRequests, unless_stopped
from oneflow_face.launch.result import JobResult
from oneflow_face.ranks.agreement import require_same
from oneflow_face.ranks.group import Group
from oneflow_face.ranks.rendezvous import Rendezvous


def join_nodes(settings: Settings, node: int, stop: StopRequests) -> Group:
    """Wait for every node, and check that they have the same version and settings."""
    if settings.num_nodes == 1:
        return Group()
    address, port = master_address(settings), settings.master_port or DEFAULT_PORT
    names = [node_name(settings, each) for each in range(settings.num_nodes)]
    rendezvous = Rendezvous("nodes", address, port, names, settings.connect_timeout)
    (nodes,) = unless_stopped(lambda: stop.asked, lambda: rendezvous.join(node))
    for link in nodes.links.values():
        link.settimeout(settings.connect_timeout)
    try:
        require_same(nodes, shared_facts(settings), "Start every node alike.")
    except (UserError, RankLostError):
        nodes.close()
        raise
    return nodes


def tell_nodes(nodes: Group, verdict: JobResult) -> None:
    """Node 0 tells all the others, and any other tells node 0."""
    for other in nodes.links:
        with suppress(RankLostError):
            nodes.send(verdict.to_json().encode(), other)


def hear_nodes(nodes: Group) -> JobResult | None:
    """Another node's verdict, if one has come. It does not wait.

    A node that dies has none to give. Its ranks notice, and stop the job or are missed.
    """
    for other, link in nodes.links.items():
        poll = select.poll()
        poll.register(link, select.POLLIN)
        if poll.poll(0):
            with suppress(RankLostError):
                return JobResult.from_json(nodes.receive(other))
    return None
