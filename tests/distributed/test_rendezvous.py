import json
import random
import resource
import socket
from contextlib import ExitStack, suppress
from dataclasses import replace

import pytest

from oneflow_face.distributed.group import receive_message, send_message
from oneflow_face.distributed.rendezvous import Rendezvous, listen
from oneflow_face.distributed.token import authenticate
from oneflow_face.errors import RankLostError, UserError
from oneflow_face.system.background import in_thread
from tests.distributed.threads import PATIENCE, free_port, together
from tests.launch.running import until


@pytest.fixture
def rendezvous():
    names = ["first", "second", "third"]
    return Rendezvous("nodes", "127.0.0.1", free_port(), names, PATIENCE, token="ours")


def connect(rendezvous):
    def attempt():
        link = socket.socket()
        return link if link.connect_ex(("127.0.0.1", rendezvous.port)) == 0 else link.close()

    return until(attempt)


def introduce(rendezvous, **changes):
    link = connect(rendezvous)
    assert authenticate(link, rendezvous.token, listening=False)
    hello = {"purpose": "nodes", "rank": 1, "size": 3, "channel": 0, "facts": {}}
    send_message(link, json.dumps(hello | changes).encode())
    return link


def assert_goes_on(rendezvous, host):
    groups = [group for (group,) in together(rendezvous.join, [1, 2])]
    groups += host.result(PATIENCE)
    assert together(lambda group: group.all_gather_object(group.rank), groups) == [[0, 1, 2]] * 3


def test_every_rank_is_told_if_rank_0_may_not_open_enough_files(rendezvous, monkeypatch):
    monkeypatch.setattr("oneflow_face.distributed.rendezvous.raise_file_limit", lambda: 130)
    for error in together(rendezvous.join, range(3)):
        assert isinstance(error, UserError)
        assert "first needs 134 open files for 3 nodes, and may have 130" in str(error)
        assert "ulimit -n" in str(error)


def test_joining_lifts_a_low_soft_limit_on_open_files(rendezvous):
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard - 1, hard))
    together(rendezvous.join, range(3))
    assert resource.getrlimit(resource.RLIMIT_NOFILE) == (hard, hard)


def test_channels_are_separate_groups(rendezvous):
    def join(rank):
        one, other = replace(rendezvous, channels=2).join(rank)
        waiting = in_thread(one.all_gather_object, rank)
        return other.all_gather_object(-rank), waiting.result()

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


def test_a_rank_started_twice_is_refused_unless_the_first_has_gone(rendezvous):
    host = in_thread(rendezvous.join, 0)
    with introduce(rendezvous) as first:
        assert receive_message(first) == b""
        with pytest.raises(UserError, match="second was started twice"):
            rendezvous.join(1)
    with introduce(rendezvous) as again:
        assert receive_message(again) == b""
        rendezvous.join(2)
    assert sorted(host.result(PATIENCE)[0].links) == [1, 2]


@pytest.mark.parametrize(
    ("theirs", "told"),
    [
        ({"token": "theirs"}, "same token.*ONEFLOW_FACE_TOKEN"),
        ({"token": "théirs\udcff"}, "same token"),
        ({"names": ["first", "second"]}, "expects 2 nodes, and first expects 3"),
        ({"facts": {"lr": 1}}, "second differs: lr is 1 there and None on first"),
    ],
)
def test_a_second_job_is_told_why_and_the_first_goes_on(rendezvous, theirs, told):
    host = in_thread(rendezvous.join, 0)
    with pytest.raises(UserError, match=told):
        replace(rendezvous, **theirs).join(1)
    assert_goes_on(rendezvous, host)


def test_nobody_meets_without_a_token(rendezvous):
    with pytest.raises(ValueError, match="needs a token"):
        replace(rendezvous, token="")


def test_a_host_that_waited_in_vain_says_that_the_tokens_differed(rendezvous):
    host = in_thread(replace(rendezvous, timeout=1).join, 0)
    with pytest.raises(UserError, match="same token"):
        replace(rendezvous, token="theirs").join(1)
    assert "another token. Set ONEFLOW_FACE_TOKEN" in str(host.exception(PATIENCE))


def test_silence_and_garbage_hold_nobody_up(rendezvous, monkeypatch):
    monkeypatch.setattr("oneflow_face.distributed.rendezvous._HANDSHAKE_SECONDS", 10 * PATIENCE)
    host, chance = in_thread(rendezvous.join, 0), random.Random(0)
    with ExitStack() as stack:
        for data in (b"", b"\x20", b"GET / HTTP/1.1\r\n\r\n", b"\xff" * 99):
            stack.enter_context(connect(rendezvous)).sendall(data)
        for _ in range(30):
            with connect(rendezvous) as link, suppress(OSError):
                for _ in range(chance.randrange(4)):
                    send_message(link, chance.randbytes(chance.choice([0, 5, 32, 33])))
        for wrong in ({"rank": 9}, {"rank": 1.5}, {"channel": -1}, {"size": "3"}, {"facts": 1}):
            with introduce(rendezvous, **wrong) as link:
                assert link.recv(1) == b""
        assert_goes_on(rendezvous, host)


def test_a_port_that_is_taken_is_named(rendezvous):
    with (
        listen("127.0.0.1", rendezvous.port),
        pytest.raises(UserError, match="another master_port"),
    ):
        rendezvous.join(0)
