import json
import socket
from dataclasses import replace

import pytest

from oneflow_face.errors import RankLostError, UserError
from oneflow_face.ranks.group import send_message
from oneflow_face.ranks.rendezvous import Rendezvous, listen
from oneflow_face.system.background import in_thread
from tests.launch.running import until
from tests.ranks.threads import PATIENCE, free_port, together


@pytest.fixture
def rendezvous():
    return Rendezvous("nodes", "127.0.0.1", free_port(), ["first", "second", "third"], PATIENCE)


def test_channels_are_separate_groups(rendezvous):
    def join(rank):
        one, other = replace(rendezvous, channels=2).join(rank)
        waiting = in_thread(one.share, rank)
        return other.share(-rank), waiting.result()

    assert together(join, [2, 1, 0]) == [([0, -1, -2], [0, 1, 2])] * 3


def test_those_present_learn_who_is_missing_and_where(rendezvous):
    timeouts = [replace(rendezvous, timeout=3), rendezvous]
    for error in together(Rendezvous.join, timeouts, [0, 1]):
        assert isinstance(error, RankLostError)
        assert str(error).startswith(
            f"third did not answer at 127.0.0.1:{rendezvous.port} within 3 s"
        )


def test_a_missing_host_is_named(rendezvous):
    with pytest.raises(RankLostError, match=f"first did not answer at 127.0.0.1:{rendezvous.port}"):
        replace(rendezvous, timeout=0.2).join(1)


def test_one_rank_started_twice_is_refused(rendezvous):
    assert all("second was started twice" in str(e) for e in together(rendezvous.join, [0, 1, 1]))


def test_another_count_is_refused(rendezvous):
    smaller = replace(rendezvous, names=["first", "second"])
    for error in together(Rendezvous.join, [rendezvous, smaller], [0, 1]):
        assert "expects 2 nodes, and first expects 3" in str(error)


def test_strangers_do_not_spoil_a_rendezvous(rendezvous):
    def connect():
        link = socket.socket()
        return link if link.connect_ex(("127.0.0.1", rendezvous.port)) == 0 else link.close()

    host = in_thread(rendezvous.join, 0)
    with until(connect) as link:
        link.sendall(b"GET / HTTP/1.1\r\n\r\n")
    handshake = {"purpose": "nodes", "rank": 1, "size": 3, "channel": 0}
    for wrong in ([], handshake | {"rank": 9}, handshake | {"channel": 5}):
        with until(connect) as link:
            send_message(link, json.dumps(wrong).encode())
    together(rendezvous.join, [1, 2])
    assert sorted(host.result(PATIENCE)[0].links) == [1, 2]


def test_a_port_that_is_taken_is_named(rendezvous):
    with (
        listen("127.0.0.1", rendezvous.port),
        pytest.raises(UserError, match="another master_port"),
    ):
        rendezvous.join(0)
