"""Ranks as threads of the test's process, joined by real sockets."""

import random
import socket
from concurrent.futures import wait
from contextlib import ExitStack, suppress

from oneflow_face.distributed.context import RankContext
from oneflow_face.distributed.group import Group
from oneflow_face.system.background import in_thread

PATIENCE = 300


def free_port():
    """The first of three free ports, below those that the kernel hands out."""
    while True:
        port = random.SystemRandom().randrange(10000, 29000)
        with suppress(OSError), ExitStack() as stack:
            for offset in range(3):
                stack.enter_context(socket.socket()).bind(("127.0.0.1", port + offset))
            return port


def groups(size):
    names = [f"rank {rank}" for rank in range(size)]
    pairs = {rank: socket.socketpair() for rank in range(1, size)}
    first = Group(0, names, {rank: pair[0] for rank, pair in pairs.items()})
    return [first, *(Group(rank, names, {0: pair[1]}) for rank, pair in pairs.items())]


def together(function, *each):
    """What each call returned or raised."""
    futures = [in_thread(function, *arguments) for arguments in zip(*each, strict=True)]
    assert not wait(futures, PATIENCE).not_done
    return [future.exception() or future.result() for future in futures]


def on_ranks(size, function):
    contexts = [RankContext(*pair) for pair in zip(groups(size), groups(size), strict=True)]
    try:
        return together(function, contexts)
    finally:
        for context in contexts:
            context.group.close()
            context.background.close()
