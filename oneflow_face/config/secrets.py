"""Keeping the trackers' passwords out of addresses, out of stored settings and out of messages."""

import os
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any
from urllib.parse import unquote_plus, urlsplit

from oneflow_face.errors import UserError

MONGO_PASSWORD = "ONEFLOW_FACE_MONGO_PASSWORD"
MONGO_OPTIONS = "ONEFLOW_FACE_MONGO_OPTIONS"
"""The address's secret options, as in `tlsCertificateKeyFilePassword=...`, joined by `&`."""
VARIABLES = (MONGO_PASSWORD, MONGO_OPTIONS)
MLFLOW_VARIABLES = ("MLFLOW_TRACKING_USERNAME", "MLFLOW_TRACKING_PASSWORD", "MLFLOW_TRACKING_TOKEN")
MLFLOW_LOGIN_ADVICE = "MLflow takes its login from {} and {}, or from {}.".format(*MLFLOW_VARIABLES)
WANDB_KEY = "WANDB_API_KEY"
WANDB_VARIABLES = (WANDB_KEY, "WANDB_BASE_URL", "WANDB_ENTITY", "WANDB_MODE")
"""The key travels with the variables that say where it and the figures may be sent."""

_HOST = r"(?:\[[^]@]*\]|[\w.%-]+)(?::\d+)?"
_SERVERS = rf"{_HOST}(?:,{_HOST})*(?:/[^@?]*(?:\?\w+=.*)?|\?[^@]*)?"
# People leave @, / and ? unescaped, so the login ends at the first @ that servers can follow.
_ADDRESS = re.compile(
    rf"(?P<scheme>\s*[\w+]+://|)(?:(?P<login>.*?)@)??(?P<servers>{_SERVERS}|[^@]*)", re.DOTALL
)
_SECRET_OPTION = re.compile(
    r"(?<=[?&;])(\w*password=|authMechanismProperties=(?=[^&]*_TOKEN(?::|%3A)))[^&]+", re.IGNORECASE
)
_EMPTIED_OPTION = re.compile(r"(\w*password|authMechanismProperties)=(?:&|$)", re.IGNORECASE)
_NEEDS_NO_PASSWORD = re.compile(r"authMechanism=(GSSAPI|MONGODB-(X509|OIDC))", re.IGNORECASE)


def from_environment(names: Iterable[str]) -> dict[str, str]:
    return {name: os.environ[name] for name in names if os.getenv(name)}


def mlflow_uri_problem(uri: str) -> str | None:
    """Say what is wrong with an MLflow server's address, and never quote it."""
    if re.search(r"[@?;]", uri):
        return f"mlflow_uri holds a login or a query, which would be saved. {MLFLOW_LOGIN_ADVICE}"
    with suppress(ValueError):  # The port is no number, or a name between dots is empty.
        parts = urlsplit(uri)
        is_server = parts.scheme in ("http", "https") and parts.port != 0
        if is_server and (parts.hostname or "").encode("idna") and not re.search(r"[\s#]", uri):
            return None
    return "mlflow_uri is not a server's address. Write it as http://HOST:PORT or https://HOST."


def split_address(address: str) -> tuple[str, str, str]:
    """Split an address into `scheme://`, the login and the rest. A missing part is empty."""
    found = _ADDRESS.fullmatch(address)
    assert found
    return found["scheme"], found["login"] or "", found["servers"]


def split_secrets(address: str) -> tuple[str, dict[str, str]]:
    """Return the address without its secrets, and the secrets by environment variable.

    The user's name and the options' names stay in the address, so that a missing secret is noticed.
    """
    scheme, login, servers = split_address(address)
    user, _, password = login.partition(":")
    secrets = {
        MONGO_PASSWORD: unquote_plus(password),
        MONGO_OPTIONS: "&".join(found[0] for found in _SECRET_OPTION.finditer(servers)),
    }
    public = scheme + (f"{user}@" if user else "") + _SECRET_OPTION.sub(r"\1", servers)
    return public, {name: value for name, value in secrets.items() if value}


def mongo_login(address: str, secrets: Mapping[str, str]) -> dict[str, Any]:
    """Return MongoClient's `host` and `password`, from the two results of `split_secrets`."""
    scheme, user, servers = split_address(address)
    options = secrets.get(MONGO_OPTIONS, "")
    for name in _EMPTIED_OPTION.findall(servers):
        if name.lower() not in options.lower():
            raise UserError(f"the address's {name} has no value. Set {MONGO_OPTIONS}={name}=VALUE")
    if user and MONGO_PASSWORD not in secrets and not _NEEDS_NO_PASSWORD.search(servers):
        raise UserError(f"the password of {user} is missing. Set {MONGO_PASSWORD}")
    if options and scheme:
        place, _, query = servers.partition("?")
        kept = [each for each in query.split("&") if each and not _EMPTIED_OPTION.match(each)]
        servers = f"{place if '/' in place else place + '/'}?{'&'.join([*kept, options])}"
    if not user:
        return {"host": scheme + servers}
    host = f"{scheme or 'mongodb://'}{user}@{servers}"
    return {"host": host} | (
        {"password": secrets[MONGO_PASSWORD]} if MONGO_PASSWORD in secrets else {}
    )


def without_passwords(values: Mapping[str, Any]) -> dict[str, Any]:
    """Remove passwords from stored settings, as an older manifest may hold one."""
    host = values.get("sacred_mongo_host")
    public = {"sacred_mongo_host": split_secrets(host)[0]} if isinstance(host, str) else {}
    return {**values, **public}


def redacted(value: Any) -> Any:
    """Make a value safe to quote in an error, even if it is an address with a password."""
    if isinstance(value, str):
        return split_secrets(value)[0]
    if isinstance(value, bytes):
        return redacted(value.decode("latin-1")).encode("latin-1")
    if isinstance(value, dict):
        return dict.fromkeys(value, ...)
    return type(value)(map(redacted, value)) if type(value) in (list, tuple, set) else value
