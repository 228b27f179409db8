"""MongoDB's passwords: parted from its address, carried in the environment, hidden in messages."""

import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote_plus

from oneflow_face.errors import UserError

MONGO_PASSWORD = "ONEFLOW_FACE_MONGO_PASSWORD"
MONGO_OPTIONS = "ONEFLOW_FACE_MONGO_OPTIONS"
"""The address's secret options, as in `tlsCertificateKeyFilePassword=...`, joined by `&`."""
VARIABLES = (MONGO_PASSWORD, MONGO_OPTIONS)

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


def split_address(address: str) -> tuple[str, str, str]:
    """The scheme with its `://`, the login without its `@`, and the rest. Each may be empty."""
    found = _ADDRESS.fullmatch(address)
    assert found
    return found["scheme"], found["login"] or "", found["servers"]


def part_secrets(address: str) -> tuple[str, dict[str, str]]:
    """The address without its secrets, and those by the variable that carries each.

    The user's name and the options' names stay, and show later that something is missing.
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
    """MongoClient's `host` and `password`, from what `part_secrets` parted."""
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
    """Stored settings, such as an older manifest's, as they may be shown or stored again."""
    host = values.get("sacred_mongo_host")
    public = {"sacred_mongo_host": part_secrets(host)[0]} if isinstance(host, str) else {}
    return {**values, **public}


def quotable(value: Any) -> Any:
    """A value that an error may quote, even if it is an address in the wrong place."""
    if isinstance(value, str):
        return part_secrets(value)[0]
    if isinstance(value, bytes):
        return quotable(value.decode("latin-1")).encode("latin-1")
    if isinstance(value, dict):
        return dict.fromkeys(value, ...)
    return type(value)(map(quotable, value)) if type(value) in (list, tuple, set) else value
