"""Settings and errors as they may be shown to other people."""

import re
from collections.abc import Mapping
from typing import Any

from oneflow_face.config.secrets import split_address
from oneflow_face.config.section import Mark
from oneflow_face.config.settings import Settings

HIDDEN = "(hidden)"
_SECRET_NAME = re.compile(r"_(KEY|OPTIONS|PASSWORD|TOKEN)$")


def public_settings(settings: Settings) -> dict[str, Any]:
    """Return the settings as JSON values, hiding those that can hold a password."""
    values = settings.model_dump(mode="json")
    values |= {key: HIDDEN for key in settings.marked(Mark.SECRET) if values[key]}
    if settings.sacred_mongo_host:
        values["sacred_mongo_host"] = bare_host(settings.sacred_mongo_host)
    return values


def without_secrets(text: str, variables: Mapping[str, str]) -> str:
    """Hide the logins and the secret variables that a client's error may quote."""
    for name, value in variables.items():
        for word in value.split() if _SECRET_NAME.search(name) else ():
            text = text.replace(word, HIDDEN)
    return re.sub(r"(?<=://)\S*@", "", text)


def bare_host(address: str) -> str:
    """Return the `host:port` of an address such as `mongodb://user:password@host:port/db`."""
    return re.split(r"[/?]", split_address(address)[2])[0]
