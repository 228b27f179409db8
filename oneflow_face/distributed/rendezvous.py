"""Forming groups: every rank connects to rank 0, which waits a bounded time for them.

Whoever else connects is turned away, and cannot end the wait or hold it up.
"""

import json
import logging
import socket
import time
from collections.abc import Generator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field
from typing import Any

from oneflow_face.distributed.group import Group, differences, listed, receive_message, send_message
from oneflow_face.distributed.token import TOKEN_ADVICE, authenticate
from oneflow_face.errors import RankLostError, UserError
from oneflow_face.system.background import in_thread
from oneflow_face.system.resources import raise_file_limit

log = logging.getLogger(__name__)

_HANDSHAKE_SECONDS = 5.0
_HANDSHAKE_BYTES = 1 << 20
_ACCEPT_SECONDS = 0.01
_RETRY_SECONDS = 0.1
_SPARE_FILES = 128


@dataclass(frozen=True)
class _Caller:
    """A connection that has proved the token, and what it says of itself."""

    link: socket.socket
    host: str
    rank: int
    size: int
    channel: int
    facts: dict[str, Any]


@dataclass(frozen=True)
class Rendezvous:
    purpose: str
    """Who is joining, in the plural. It keeps apart rendezvous that use one port in turn."""
    address: str
    port: int
    names: Sequence[str]
    """What to call each rank in messages."""
    timeout: float
    token: str = field(repr=False)
    channels: int = 1
    """The number of groups to form, each with its own sockets."""
    facts: Mapping[str, Any] = field(default_factory=dict)
    """JSON values that tell this job from another with the same token."""

    def __post_init__(self) -> None:
        if not self.token:
            raise ValueError("a rendezvous needs a token, as anyone can prove an empty one")

    def join(self, rank: int) -> list[Group]:
        if len(self.names) == 1:
            return [Group(0, self.names) for _ in range(self.channels)]
        deadline, most_files = time.monotonic() + self.timeout, raise_file_limit()
        if rank == 0:
            self._check_file_limit(most_files, deadline)
            return [Group(0, self.names, links) for links in self._accept_all(deadline)]
        links = [self._connect(rank, channel, deadline) for channel in range(self.channels)]
        self._await_start(links[0])
        return [Group(rank, self.names, {0: link}) for link in links]

    def _check_file_limit(self, most_files: int, deadline: float) -> None:
        """Refuse more ranks than rank 0 has sockets for, and tell each of them why."""
        size = len(self.names)
        # The framework connects every rank to rank 0 once more.
        if most_files >= (needed := (self.channels + 1) * size + _SPARE_FILES):
            return
        refusal = (
            f"{self.names[0]} needs {needed:,} open files for {size:,} {self.purpose}, and may "
            f"have {most_files:,}. Raise the hard limit of `ulimit -n` there, as with Docker's "
            f"--ulimit nofile={2 * needed} or systemd's LimitNOFILE."
        )
        log.error("%s", refusal)
        told: set[int] = set()
        with closing(self._callers(set())) as callers:
            while len(told) < size - 1 and time.monotonic() < deadline:
                if caller := next(callers):
                    told.add(caller.rank)
                    with caller.link, suppress(OSError):
                        send_message(caller.link, refusal.encode())
        raise UserError(refusal)

    def _accept_all(self, deadline: float) -> list[dict[int, socket.socket]]:
        channels: list[dict[int, socket.socket]] = [{} for _ in range(self.channels)]
        failure: Exception | None = None
        refusal = ""
        strangers: set[str] = set()
        try:
            with closing(self._callers(strangers)) as callers:
                while min(map(len, channels)) < len(self.names) - 1:
                    if time.monotonic() > deadline:
                        message = self._timeout_message(self._missing(channels))
                        if refusal:
                            raise UserError(f"{message} One was turned away: {refusal}")
                        if strangers:
                            message += f" A caller had another token. {TOKEN_ADVICE}"
                        raise RankLostError(message)
                    if caller := next(callers):
                        refusal = self._admit(caller, channels[caller.channel]) or refusal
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

    def _callers(self, strangers: set[str]) -> Generator[_Caller | None, None, None]:
        """Yield each caller once it is ready, and None meanwhile. Each gets its own thread."""
        pending: list[Future[_Caller | None]] = []
        with closing(listen(self.address, self.port)) as listener:
            listener.settimeout(_ACCEPT_SECONDS)
            while True:
                with suppress(OSError):
                    link, (host, *_) = listener.accept()
                    pending.append(in_thread(self._greet, link, host, strangers))
                for greeting in [each for each in pending if each.done()]:
                    pending.remove(greeting)
                    yield greeting.result()
                yield None

    def _greet(self, link: socket.socket, host: str, strangers: set[str]) -> _Caller | None:
        link.settimeout(_HANDSHAKE_SECONDS)
        with suppress(OSError, ValueError, LookupError, TypeError, RecursionError):
            if authenticate(link, self.token, listening=True):
                said = json.loads(receive_message(link, _HANDSHAKE_BYTES))
                rank, size, channel = numbers = [said[key] for key in ("rank", "size", "channel")]
                whole = all(isinstance(number, int) for number in numbers)
                fits = whole and 0 < rank < size and 0 <= channel < self.channels
                if fits and said["purpose"] == self.purpose:
                    return _Caller(link, host, rank, size, channel, dict(said["facts"]))
            elif host not in strangers:
                strangers.add(host)
                log.warning("Turned away %s, which has another token. %s", host, TOKEN_ADVICE)
        link.close()
        return None

    def _admit(self, caller: _Caller, links: dict[int, socket.socket]) -> str:
        """Why the caller was turned away, if it was."""
        if caller.rank in links and _has_gone(links[caller.rank]):
            links.pop(caller.rank).close()
        refusal = self._refusal(caller, links)
        with suppress(OSError):
            send_message(caller.link, refusal.encode())
        if refusal:
            caller.link.close()
            log.warning("Turned away %s, and still waiting: %s", caller.host, refusal)
        else:
            links[caller.rank] = _established(caller.link)
        return refusal

    def _refusal(self, caller: _Caller, links: dict[int, socket.socket]) -> str:
        if caller.size != len(self.names):
            return (
                f"{caller.host} expects {caller.size} {self.purpose}, and {self.names[0]} "
                f"expects {len(self.names)}. Give all nodes the same num_nodes and "
                "device_num_per_node."
            )
        name = self.names[caller.rank]
        if found := differences(caller.facts, self.facts, self.names[0]):
            return f"{name} differs: {found}. Start every node alike."
        if caller.rank in links:
            return f"{name} was started twice. Give each node its own --node-rank."
        return ""

    def _connect(self, rank: int, channel: int, deadline: float) -> socket.socket:
        place = {"rank": rank, "size": len(self.names), "channel": channel}
        hello = json.dumps({"purpose": self.purpose, "facts": dict(self.facts), **place}).encode()
        while True:
            try:
                return self._call(hello, deadline)
            except OSError as error:
                if time.monotonic() > deadline:
                    raise RankLostError(f"{self._timeout_message([0])} ({error})") from error
                time.sleep(_RETRY_SECONDS)

    def _call(self, hello: bytes, deadline: float) -> socket.socket:
        with ExitStack() as on_failure:
            link = socket.create_connection((self.address, self.port), _HANDSHAKE_SECONDS)
            on_failure.enter_context(link)
            if link.getsockname() == link.getpeername():  # TCP allows that, on one host.
                raise ConnectionRefusedError("nothing listens there")
            link.settimeout(max(deadline - time.monotonic(), _HANDSHAKE_SECONDS))
            if not authenticate(link, self.token, listening=False):
                raise UserError(
                    f"the job at {self.address}:{self.port} does not have the same token. "
                    f"{TOKEN_ADVICE} If that job is another, choose another master_port."
                )
            send_message(link, hello)
            if refusal := receive_message(link, _HANDSHAKE_BYTES):
                raise UserError(refusal.decode(errors="replace"))
            on_failure.pop_all()
        return _established(link)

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
            f"{listed(self.names[rank] for rank in ranks)} did not answer at "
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


def _has_gone(link: socket.socket) -> bool:
    """A waiting rank sends nothing, so a readable socket means that it has gone."""
    return bool(Group(links={0: link}).readable())


def _established(link: socket.socket) -> socket.socket:
    link.settimeout(None)
    link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return link
