"""The secret that a job's processes share, and how two of them prove it without sending it."""

import hmac
import os
import secrets
import socket
import tempfile
from contextlib import suppress
from pathlib import Path

from oneflow_face.distributed.group import receive_message, send_message
from oneflow_face.errors import UserError

TOKEN = "ONEFLOW_FACE_TOKEN"
TOKEN_ADVICE = f"Set {TOKEN} to one value on every node, such as one from `openssl rand -hex 32`."
_FILE = Path(".oneflow-face", "token")
"""The token file's path below the user's home folder."""
_BYTES = 32
"""The length of a token that we make, of a challenge and of a proof."""


def new_token() -> str:
    return secrets.token_hex(_BYTES)


def shared_token() -> str:
    """Return the token for processes that are started one by one: the variable, or the file's.

    Nodes that share a home folder therefore need no set-up.
    """
    if token := os.environ.get(TOKEN, "").strip():
        return token
    try:
        home = Path.home()
        if not (home / _FILE).exists():
            _create_token_file(home / _FILE)
        return _read_token_file(home)
    except (OSError, RuntimeError) as error:
        raise UserError(
            f"the job needs a token, and ~/{_FILE} cannot hold one ({error}). {TOKEN_ADVICE}"
        ) from error


def _create_token_file(path: Path) -> None:
    """Make the token file. If many ranks try at once, the first hard link wins, even on NFS."""
    path.parent.mkdir(mode=0o700, exist_ok=True)
    with tempfile.NamedTemporaryFile("w", dir=path.parent) as file:  # Its mode is 0600.
        print(new_token(), file=file, flush=True)
        os.fsync(file.fileno())
        with suppress(FileExistsError):
            os.link(file.name, path)


def _read_token_file(home: Path) -> str:
    path = home / _FILE
    with path.open("rb") as file:
        status, token = os.fstat(file.fileno()), os.fsdecode(file.read()).strip()
    # The home folder's owner is the user too, where sudo or NFS changes user ids.
    if status.st_mode & 0o077 or status.st_uid not in (os.geteuid(), home.stat().st_uid):
        problem = "is open to other users, who could join the job"
    elif not token:
        problem = "is empty"
    else:
        return token
    raise UserError(f"the token file {path} {problem}. Remove it to get a new one, or set {TOKEN}.")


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
