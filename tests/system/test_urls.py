from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from oneflow_face.errors import UserError
from oneflow_face.system.urls import as_url, is_url, split_url

NAMES = st.lists(st.from_regex(r"[a-z0-9][a-z0-9 ._é#%-]{0,5}[a-z]", fullmatch=True), min_size=1)


@given(st.sampled_from(["s3://", "gs://", "file:///", "hf://", "simplecache::s3://"]), NAMES)
def test_a_url_survives_being_a_path(scheme, names):
    url = scheme + "/".join(names)
    assert is_url(Path(url))
    assert as_url(Path(url)) == as_url(f"{url}/") == url
    assert split_url(url) == (scheme + "/".join(names[:-1]) if names[1:] else "", names[-1])


@pytest.mark.parametrize("path", ["runs/a:best", "run:best", "C:/faces", "./s3:/b", "/s3:/b", ""])
def test_a_path_is_no_url(path):
    assert not is_url(path)


@pytest.mark.parametrize(
    "url",
    ["abfs://box@account/a", "hf://datasets/o/r@main/a", "http://host:80/a@b", "s3://b/run:best"],
)
def test_a_name_before_an_at_sign_is_no_secret(url):
    assert as_url(url) == url


@pytest.mark.parametrize("url", ["s3://", "s3:"])
def test_a_url_needs_a_bucket(url):
    with pytest.raises(UserError, match="names no bucket"):
        as_url(url)
