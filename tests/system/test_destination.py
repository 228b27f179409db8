import os
import tempfile
from pathlib import Path

import pytest

from oneflow_face.errors import UserError
from oneflow_face.system.destination import (
    check_destination,
    check_output_folder,
    create_file,
    create_folder,
    local_path,
    restrict,
)


@pytest.mark.parametrize("kind", [str, Path])
@pytest.mark.parametrize(
    "url",
    ["s3://bucket/run", "GS://b", "file:///a", "s3://", "simplecache::s3://b", "ftp://a:secret@b"],
)
def test_a_url_is_refused_without_its_password(url, kind):
    with pytest.raises(UserError, match="is a URL") as error:
        check_output_folder(kind(url))
    assert "secret" not in str(error.value)


@pytest.mark.parametrize("name", ["run:best", "runs/12:30/a", "a:/b", "2024-01-01T10:/a"])
def test_a_colon_alone_makes_no_url(name):
    assert local_path(name) == Path(name)


def test_an_input_is_never_replaced_under_any_name(tmp_path):
    source = tmp_path / "data" / "list.txt"
    source.parent.mkdir()
    source.touch()
    (tmp_path / "soft").symlink_to(source)
    (tmp_path / "hard").hardlink_to(source)
    (tmp_path / "alias").symlink_to(source.parent)
    names = ["data/list.txt", "soft", "hard", "alias/list.txt", "data/../data/list.txt"]
    for out in names:
        for given in names:
            with pytest.raises(UserError, match="would replace the input"):
                check_destination(tmp_path / out, inputs=[None, tmp_path / given], overwrite=True)


def test_a_folder_that_holds_an_input_or_the_link_to_it_is_never_replaced(tmp_path):
    for name in ("out", "data", "other"):
        (tmp_path / name).mkdir()
    (tmp_path / "data/a").touch()
    (tmp_path / "out/link").symlink_to(tmp_path / "data")
    inputs = [tmp_path / "out/link/a", "hf://owner/repo/file"]
    for name in ("out", "data"):
        with pytest.raises(UserError, match="lies in it"):
            check_destination(tmp_path / name, inputs=inputs, overwrite=True, folder=True)
    assert check_destination(tmp_path / "other", inputs=inputs, overwrite=True, folder=True)


def test_what_is_in_the_way_is_named_and_nothing_is_created(tmp_path):
    (tmp_path / "a").touch()
    for out, message in [
        (tmp_path / "a", "add --overwrite"),
        (tmp_path / "a/b/c", "a is a file"),
        (tmp_path, "is a folder"),
        (os.devnull, "device"),
    ]:
        with pytest.raises(UserError, match=message):
            check_destination(out, inputs=[], overwrite=False)
    assert not check_destination(tmp_path / "b/c", inputs=[], overwrite=False).parent.exists()


def test_an_output_folder_stays_outside_a_source(tmp_path):
    with pytest.raises(UserError, match="lies in the input"):
        check_output_folder(tmp_path / "new/out", outside=[tmp_path])
    assert check_output_folder(tmp_path, outside=[tmp_path / "missing"]) == tmp_path


@pytest.fixture
def public():
    """A folder that everyone can reach, which pytest's own are not."""
    before = os.umask(0o022)
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        Path(folder).chmod(0o755)
        yield Path(folder)
    os.umask(before)


@pytest.mark.parametrize(
    ("folder_mode", "file_mode", "expected"),
    [
        (0o755, 0o644, 0o755),
        (0o700, 0o644, 0o700),
        (0o755, 0o600, 0o700),
        (0o750, 0o644, 0o750),
        (0o755, 0o604, 0o700),
    ],
)
def test_a_copy_is_no_more_open_than_its_source(public, folder_mode, file_mode, expected):
    source = public / "faces" / "a.jpg"
    source.parent.mkdir(folder_mode)
    source.touch(file_mode)
    create_folder(public / "copy", like=[source])
    create_file(public / "index", like=[source])
    (public / "old").mkdir()
    (public / "old/part").touch()
    restrict(public / "old", like=[source])
    modes = [
        (public / name).stat().st_mode & 0o777 for name in ("copy", "old", "index", "old/part")
    ]
    assert modes == [expected, expected, expected & 0o666, expected & 0o666]


def test_a_folder_without_a_source_is_private_even_if_it_was_open(public):
    create_folder(public)
    assert public.stat().st_mode & 0o777 == 0o700
