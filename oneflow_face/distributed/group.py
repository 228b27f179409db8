"""The control plane: bytes between ranks, for checks, votes, verification and checkpoints.

Every exchange in this project starts or ends at rank 0, so a group is a star of sockets. It works
before a framework is loaded, is the same for every engine, and knows which rank went missing.
"""

import json
import select
import socket
import struct
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from oneflow_face.errors import RankLostError, UserError

_LENGTH = struct.Struct("<Q")
MAX_MESSAGE_BYTES = 16 << 30
_MOST_NAMED = 8


def send_message(link: socket.socket, data: bytes) -> None:
    link.sendall(_LENGTH.pack(len(data)))
    link.sendall(data)


def receive_message(link: socket.socket, limit: int = MAX_MESSAGE_BYTES) -> bytes:
    (length,) = _LENGTH.unpack(_receive_exactly(link, _LENGTH.size))
    if length > limit:
        raise ConnectionError(f"a message claims {length} bytes")
    return _receive_exactly(link, length)


def _receive_exactly(link: socket.socket, length: int) -> bytes:
    pieces = []
    while length:
        piece = link.recv(min(length, 1 << 30), socket.MSG_WAITALL)
        if not piece:
            raise ConnectionError("the connection closed")
        pieces.append(piece)
        length -= len(piece)
    return b"".join(pieces)


class Group:
    """All ranks of a job. `Group()` is a job of one rank. One thread uses a group at a time."""

    def __init__(
        self,
        rank: int = 0,
        names: Sequence[str] = ("rank 0",),
        links: Mapping[int, socket.socket] | None = None,
    ) -> None:
        self.rank = rank
        self.size = len(names)
        self.names = tuple(names)
        self.links = dict(links or {})
        self.waits_for: str | None = None
        """Set while this rank can do nothing until others act. The watchdog reads it."""

    @contextmanager
    def waiting(self, what: str) -> Iterator[None]:
        outer, self.waits_for = self.waits_for, self.waits_for or what
        try:
            yield
        finally:
            self.waits_for = outer

    def send(self, data: bytes, to: int) -> None:
        """Send to rank 0, or from rank 0 to any other."""
        try:
            with self.waiting(self.names[to]):
                send_message(self.links[to], data)
        except OSError as error:
            raise RankLostError(f"lost {self.names[to]}: {error}") from error

    def receive(self, source: int) -> bytes:
        try:
            with self.waiting(self.names[source]):
                return receive_message(self.links[source])
        except OSError as error:
            raise RankLostError(f"lost {self.names[source]}: {error}") from error

    def notify(self, data: bytes) -> None:
        """Rank 0 sends to all the others, and any other to rank 0. Receiving reports a loss."""
        for rank in self.links:
            with suppress(RankLostError):
                self.send(data, rank)

    def readable(self, seconds: float = 0) -> list[int]:
        """List the ranks that have sent something, or have gone."""
        ranks, poll = {link.fileno(): rank for rank, link in self.links.items()}, select.poll()
        for descriptor in ranks:
            poll.register(descriptor, select.POLLIN)
        return [ranks[descriptor] for descriptor, _ in poll.poll(1000 * seconds)]

    def gather(self, data: bytes) -> list[bytes]:
        """Rank 0 gets every rank's bytes in rank order; the others get an empty list."""
        if self.rank == 0:
            return [data, *(self.receive(rank) for rank in range(1, self.size))]
        self.send(data, 0)
        return []

    def broadcast(self, data: bytes) -> bytes:
        """Every rank gets rank 0's bytes."""
        if self.rank != 0:
            return self.receive(0)
        for rank in range(1, self.size):
            self.send(data, rank)
        return data

    def broadcast_object(self, value: Any) -> Any:
        """Every rank gets rank 0's JSON value."""
        return json.loads(self.broadcast(json.dumps(value).encode()))

    def gather_object(self, value: Any) -> list[Any]:
        """Rank 0 gets every rank's JSON value in rank order; the others get an empty list."""
        return list(map(json.loads, self.gather(json.dumps(value).encode())))

    def scatter_object(self, values: Sequence[Any]) -> Any:
        """Each rank gets its own entry of rank 0's JSON values."""
        if self.rank != 0:
            return json.loads(self.receive(0))
        for rank in range(1, self.size):
            self.send(json.dumps(values[rank]).encode(), rank)
        return values[0]

    def all_reduce_object(self, value: Any, combine: Callable[[list[Any]], Any]) -> Any:
        """Rank 0 combines every rank's JSON value, and every rank gets the result."""
        values = self.gather_object(value)
        return self.broadcast_object(combine(values) if values else None)

    def all_gather_object(self, value: Any) -> list[Any]:
        """Every rank gets every rank's JSON value. The bytes grow with the square of the ranks."""
        return self.all_reduce_object(value, list)

    def first_found(self, value: Any) -> tuple[str, Any] | None:
        """Every rank gets the first JSON value that is not empty, with the name of its rank."""
        found = self.all_reduce_object(
            value, lambda values: next((each for each in enumerate(values) if each[1]), None)
        )
        return found and (self.names[found[0]], found[1])

    def barrier(self) -> None:
        self.gather(b"")
        self.broadcast(b"")

    def close(self) -> None:
        for link in self.links.values():
            link.close()


def listed(names: Iterable[str]) -> str:
    """Join the names of ranks for a message, which must stay short if there are a thousand."""
    every = list(names)
    more = len(every) - _MOST_NAMED
    return ", ".join(every[:_MOST_NAMED]) + (f" and {more:,} more" if more > 0 else "")


def require_same(group: Group, facts: Mapping[str, Any], advice: str) -> None:
    """Raise on every rank if any rank's JSON values differ from rank 0's."""
    own = json.loads(json.dumps(dict(facts)))  # Rank 0's tuples arrive as lists.
    if found := group.first_found(differences(own, group.broadcast_object(own), group.names[0])):
        name, difference = found
        raise UserError(f"{name} differs: {difference}. {advice}")


def differences(theirs: Mapping[str, Any], first: Mapping[str, Any], first_name: str) -> str:
    return "; ".join(
        f"{name} is {theirs.get(name)!r} there and {first.get(name)!r} on {first_name}"
        for name in {**first, **theirs}
        if theirs.get(name) != first.get(name)
    )
