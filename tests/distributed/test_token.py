import os
import socket
import stat
import threading

import pytest

from oneflow_face.distributed.group import receive_message, send_message
from oneflow_face.distributed.token import authenticate, new_token, shared_token
from oneflow_face.errors import UserError
from oneflow_face.system.background import in_thread
from tests.distributed.threads import PATIENCE, together

TOKEN = new_token()


def start(listening):
    """The far end of a link on which an honest process is authenticating, and its verdict."""
    near, far = socket.socketpair()
    return far, in_thread(lambda: authenticate(near, TOKEN, listening=listening))


def overhear():
    """The caller's and the listener's messages in one successful handshake."""
    (caller, called), (listener, listened), heard = start(False), start(True), []
    for source, target in [(caller, listener), (listener, caller)] * 2:
        heard.append(receive_message(source))
        send_message(target, heard[-1])
    assert called.result(PATIENCE)
    assert listened.result(PATIENCE)
    return heard[::2], heard[1::2]


def test_the_token_is_not_sent_and_what_is_sent_works_only_once():
    for listening, messages in zip([True, False], overhear(), strict=True):
        assert not {TOKEN.encode(), bytes.fromhex(TOKEN)} & set(messages)
        link, verdict = start(listening)
        for message in messages:
            send_message(link, message)
        assert not verdict.result(PATIENCE)


def test_a_listener_that_only_echoes_is_not_believed():
    link, verdict = start(listening=False)
    for _ in range(2):
        send_message(link, receive_message(link))
    assert not verdict.result(PATIENCE)


@pytest.fixture
def token_file(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    return tmp_path / ".oneflow-face" / "token"


def test_ranks_that_start_at_once_agree_on_one_private_file(token_file):
    barrier = threading.Barrier(16, timeout=PATIENCE)

    def rank(_number):
        barrier.wait()
        return shared_token()

    umask = os.umask(0)
    try:
        (token,) = set(together(rank, range(16)))
    finally:
        os.umask(umask)
    assert len(token) == 64
    assert shared_token() == token == token_file.read_text().strip()
    assert list(token_file.parent.iterdir()) == [token_file]
    modes = [stat.S_IMODE(path.stat().st_mode) for path in (token_file, token_file.parent)]
    assert modes == [0o600, 0o700]


def test_the_variable_beats_the_file_unless_it_is_blank(token_file, monkeypatch):
    monkeypatch.setenv("ONEFLOW_FACE_TOKEN", "ours\n")
    assert shared_token() == "ours"
    assert not token_file.parent.exists()
    monkeypatch.setenv("ONEFLOW_FACE_TOKEN", " ")
    assert shared_token() == token_file.read_text().strip()


@pytest.mark.parametrize(
    ("text", "mode", "cause"),
    [("hunter2", 0o644, "other users"), ("hunter2", 0o620, "other users"), ("\n", 0o600, "empty")],
)
def test_a_file_that_keeps_nobody_out_is_refused_and_kept(token_file, text, mode, cause):
    token_file.parent.mkdir()
    token_file.write_text(text)
    token_file.chmod(mode)
    with pytest.raises(UserError, match=f"{cause}.*ONEFLOW_FACE_TOKEN") as refusal:
        shared_token()
    assert "hunter2" not in str(refusal.value)
    assert token_file.read_text() == text


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
def test_another_users_file_in_a_common_home_is_refused(token_file):
    shared_token()
    os.chown(token_file, 12345, -1)
    with pytest.raises(UserError, match="other users"):
        shared_token()
