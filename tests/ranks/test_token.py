import socket

from oneflow_face.ranks.group import receive_message, send_message
from oneflow_face.ranks.token import authenticate, new_token
from oneflow_face.system.background import in_thread
from tests.ranks.threads import PATIENCE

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
