"""Settings as they may be shown to other people."""

import re
from typing import Any

from oneflow_face.config.secrets import split_address
from oneflow_face.config.section import Mark
from oneflow_face.config.settings import Settings

HIDDEN = "(hidden)"


def public_settings(settings: Settings) -> dict[str, Any]:
    """The settings as JSON values, without those that can hold a password."""
    values = settings.model_dump(mode="json")
    values |= {key: HIDDEN for key in settings.marked(Mark.SECRET) if values[key]}
    if settings.sacred_mongo_host:
        values["sacred_mongo_host"] = bare_host(settings.sacred_mongo_host)
    return values


def bare_host(address: str) -> str:
    """`host:port` from `mongodb://user:password@host:port/database?options`, or from less."""
    return re.split(r"[/?]", split_address(address)[2])[0]
