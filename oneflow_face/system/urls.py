"""Telling a URL from a path, and keeping secrets out of it."""

import re
from pathlib import Path

from oneflow_face.errors import UserError

# pathlib turns s3://bucket into s3:/bucket. fsspec chains schemes, as in simplecache::s3://bucket.
_START = re.compile(r"\s*(\w+::)*[A-Za-z][\w+.-]+:(/|$)")
_SCHEME = re.compile(r"(?:^|(?<=::))([A-Za-z][\w+.-]+):(?!:)/*")
_SECRET = re.compile(r"://[^/@]*:(?!\d+/)[^@]*@|https?://[^/]*@|\?")


def is_url(name: str | Path) -> bool:
    return bool(_START.match(str(name)))


def scheme_of(url: str | Path) -> str:
    """Return the start of a URL, such as `s3://`, which is safe to show."""
    found = _START.match(str(url))
    assert found
    return f"{found[0].strip().rstrip('/')}//"


def as_url(name: str | Path) -> str:
    """Return a URL in its one spelling, even if it has been a `Path`. Refuse one with a secret."""

    def spelt(scheme: re.Match[str]) -> str:
        return "file:///" if scheme[1].lower() == "file" else f"{scheme[1].lower()}://"

    url = _SCHEME.sub(spelt, str(name).strip())
    if _SECRET.search(url):
        raise UserError(
            f"the URL {scheme_of(name)}... holds a password or a query, which logs and saved "
            "settings would show. Leave that out, and put any credentials where the store's own "
            "tools look for them, such as AWS_ACCESS_KEY_ID or ~/.aws/credentials."
        )
    if url.rstrip("/").endswith(":"):
        raise UserError(f"the URL {url} names no bucket. Write it like s3://BUCKET/FOLDER.")
    return url.rstrip("/")


def split_url(url: str) -> tuple[str, str]:
    """Return the URL's parent and its last name. A bucket's parent is empty."""
    parent, _, name = url.rpartition("/")
    return "" if parent.rstrip("/").endswith(":") else parent, name
