"""The secret that a job's processes share, and how two of them prove it without sending it."""

import hmac
import os
import secrets
import socket

from oneflow_face.ranks.group import receive_message, send_message

TOKEN = "ONEFLOW_FACE_TOKEN"
NO_TOKEN_WARNING = (
    f"{TOKEN} is not set, so anyone who can reach this job's ports can join it and read its "
    "checkpoints. Give every node the same value, such as one from `openssl rand -hex 32`."
)
_BYTES = 32
"""Of a token that we make, a challenge and a proof."""


def new_token() -> str:
    return secrets.token_hex(_BYTES)


def given_token() -> str:
    """Empty if there is none, which is a token that everybody knows."""
    return os.environ.get(TOKEN, "").strip()


def authenticate(link: socket.socket, token: str, *, listening: bool) -> bool:
    """Whether the other end has the same token. Both ends call this, and both find out."""
    own = secrets.token_bytes(_BYTES)
    send_message(link, own)
    theirs = receive_message(link, _BYTES)
    challenges = own + theirs if listening else theirs + own
    # Each role has its own proof, so that neither can be sent back as the other.
    caller, listener = (
        hmac.digest(os.fsencode(token), role + challenges, "sha256") for role in (b"C", b"L")
    )
    if not listening:
        send_message(link, caller)
        return hmac.compare_digest(receive_message(link, _BYTES), listener)
    # The caller goes first, so that a stranger gets nothing to test guesses against.
    known = hmac.compare_digest(receive_message(link, _BYTES), caller)
    send_message(link, listener if known else b"")
    return known
