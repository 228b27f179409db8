"""Forming groups: every rank connects to rank 0, which waits a bounded time for them."""

import json
import socket
import time
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import dataclass

from oneflow_face.errors import RankLostError, UserError
from oneflow_face.ranks.group import Group, receive_message, send_message

_HANDSHAKE_SECONDS = 5.0
_HANDSHAKE_BYTES = 1 << 16
_RETRY_SECONDS = 0.1


@dataclass(frozen=True)
class Rendezvous:
    purpose: str
    """Who is joining, in the plural. It keeps apart rendezvous that use one port in turn."""
    address: str
    port: int
    names: Sequence[str]
    """What to call each rank in messages."""
    timeout: float
    channels: int = 1
    """Groups to form, each with its own sockets."""

    def join(self, rank: int) -> list[Group]:
        if len(self.names) == 1:
            return [Group(0, self.names) for _ in range(self.channels)]
        deadline = time.monotonic() + self.timeout
        if rank == 0:
            return [Group(0, self.names, links) for links in self._accept_all(deadline)]
        links = [self._connect(rank, channel, deadline) for channel in range(self.channels)]
        self._await_start(links[0])
        return [Group(rank, self.names, {0: link}) for link in links]

    def _accept_all(self, deadline: float) -> list[dict[int, socket.socket]]:
        channels: list[dict[int, socket.socket]] = [{} for _ in range(self.channels)]
        failure: Exception | None = None
        try:
            with closing(listen(self.address, self.port)) as listener:
                while missing := self._missing(channels):
                    if time.monotonic() > deadline:
                        raise RankLostError(self._timeout_message(missing))
                    listener.settimeout(_RETRY_SECONDS)
                    with suppress(OSError, ValueError, LookupError, TypeError):  # Strangers.
                        self._admit(listener.accept()[0], channels)
        except (RankLostError, UserError) as error:
            failure = error
        for link in channels[0].values():
            with suppress(OSError):
                send_message(link, str(failure or "").encode())
        if failure:
            for link in (link for links in channels for link in links.values()):
                link.close()
            raise failure
        return channels

    def _missing(self, channels: list[dict[int, socket.socket]]) -> list[int]:
        everyone = range(1, len(self.names))
        return [rank for rank in everyone if not all(rank in links for links in channels)]

    def _admit(self, link: socket.socket, channels: list[dict[int, socket.socket]]) -> None:
        link.settimeout(_HANDSHAKE_SECONDS)
        handshake = json.loads(receive_message(link, _HANDSHAKE_BYTES))
        if handshake["purpose"] != self.purpose:
            return link.close()
        rank, size, links = handshake["rank"], handshake["size"], channels[handshake["channel"]]
        refusal = ""
        if size != len(self.names):
            refusal = (
                f"{link.getpeername()[0]} expects {size} {self.purpose}, and {self.names[0]} "
                f"expects {len(self.names)}. Give all nodes the same num_nodes and "
                "device_num_per_node."
            )
        elif rank not in range(1, size):
            return link.close()
        elif rank in links:
            refusal = f"{self.names[rank]} was started twice. Give each node its own --node-rank."
        send_message(link, refusal.encode())
        if refusal:
            raise UserError(refusal)
        links[rank] = _established(link)
        return None

    def _connect(self, rank: int, channel: int, deadline: float) -> socket.socket:
        handshake = {"purpose": self.purpose, "rank": rank, "size": len(self.names)}
        while True:
            try:
                link = socket.create_connection((self.address, self.port), _HANDSHAKE_SECONDS)
                if link.getsockname() == link.getpeername():  # TCP allows that, on one host.
                    link.close()
                link.settimeout(max(deadline - time.monotonic(), _HANDSHAKE_SECONDS))
                send_message(link, json.dumps(handshake | {"channel": channel}).encode())
                if refusal := receive_message(link, _HANDSHAKE_BYTES):
                    raise UserError(refusal.decode(errors="replace"))
                return _established(link)
            except OSError as error:
                if time.monotonic() > deadline:
                    raise RankLostError(f"{self._timeout_message([0])} ({error})") from error
                time.sleep(_RETRY_SECONDS)

    def _await_start(self, link: socket.socket) -> None:
        link.settimeout(self.timeout + _HANDSHAKE_SECONDS)
        try:
            failure = receive_message(link).decode(errors="replace")
        except OSError as error:
            failure = f"lost {self.names[0]} while waiting for the others: {error}"
        if failure:
            raise RankLostError(failure)
        link.settimeout(None)

    def _timeout_message(self, ranks: list[int]) -> str:
        return (
            f"{', '.join(self.names[rank] for rank in ranks)} did not answer at "
            f"{self.address}:{self.port} within {self.timeout:g} s. Check that it was started and "
            "that this port is open to it, or raise connect_timeout."
        )


def listen(address: str, port: int) -> socket.socket:
    """Listen on one address only. Port 0 is any free port."""
    try:
        family, *_, (host, *_) = socket.getaddrinfo(address, port, type=socket.SOCK_STREAM)[0]
        # Debian gives a host's own name this address, which other nodes cannot reach.
        host = "" if host == "127.0.1.1" != address else host
        return socket.create_server((host, port), family=family, backlog=4096)
    except OSError as error:
        raise UserError(
            f"cannot listen on {address}:{port} ({error.strerror}). If the port is taken, choose "
            "another master_port. The first of node_ips must be an address of node 0's own."
        ) from error


def _established(link: socket.socket) -> socket.socket:
    link.settimeout(None)
    link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return link
