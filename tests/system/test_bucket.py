from itertools import repeat

import pytest

from oneflow_face.errors import UserError
from oneflow_face.system import bucket
from oneflow_face.system.bucket import Bucket, StoreError
from oneflow_face.system.local_copy import LocalCopy, local_file, origin_of
from tests.system.flaky import failing, url_of

DOWN = ConnectionError("no route to https://me:hunter2@host/key?signature=hunter2")


def test_a_first_failure_is_final_and_shows_no_secret(flaky, tmp_path):
    flaky(failing([DOWN]))
    with pytest.raises(StoreError, match=r"/a cannot be written: .* https://host/key\.$"):
        Bucket(url_of(tmp_path)).write("a", [b"1"])


def test_an_outage_is_waited_out_with_one_warning(flaky, tmp_path, messages):
    store = Bucket(url_of(tmp_path))
    store.write("deep/a", [b"1"])
    flaky(failing([DOWN, PermissionError("starting"), FileNotFoundError("starting")] * 3))
    store.write("deep/a", [b"2", memoryview(b"3")])
    assert (tmp_path / "deep" / "a").read_bytes() == b"23"
    assert messages.text.count("Trying for 15 minutes") == 1
    assert "hunter2" not in messages.text


def test_patience_ends(flaky, tmp_path, monkeypatch):
    monkeypatch.setattr(bucket, "PATIENCE_SECONDS", 0.01)
    store = Bucket(url_of(tmp_path))
    store.listing()
    flaky(failing(repeat(DOWN)))
    with pytest.raises(StoreError, match="cannot be read: ConnectionError"):
        store.listing()


@pytest.mark.parametrize("failing_folder", ["top", "top/inner"])
def test_a_listing_that_fails_is_never_taken_for_an_empty_one(flaky, tmp_path, failing_folder):
    (tmp_path / "top" / "inner").mkdir(parents=True)
    (tmp_path / "top" / "inner" / "a").touch()
    flaky(failing([OSError("slow down")], only=failing_folder))
    with pytest.raises(StoreError, match="slow down"):
        Bucket(url_of(tmp_path)).listing("top")
    assert list(Bucket(url_of(tmp_path)).listing("top")) == ["top/inner/a"]


def test_a_missing_package_or_scheme_is_named(monkeypatch):
    with pytest.raises(UserError, match="Protocol not known: s4"):
        Bucket("s4://bucket")
    monkeypatch.setattr("fsspec.core.url_to_fs", lambda _: __import__("no_such_package"))
    with pytest.raises(UserError, match=r"oneflow-face\[gcs\]"):
        Bucket("gs://bucket")


def fetch_all(folder):
    store = Bucket(url_of(folder))
    copy = LocalCopy(store, store.listing, name=store.url)
    local = copy.fetch(copy.files)
    return local, {p.relative_to(local).as_posix(): p.read_text() for p in local.rglob("*.*")}


def test_a_copy_follows_the_store_and_fetches_only_what_changed(flaky, tmp_path):
    (tmp_path / "old").mkdir()
    for name in ("same.txt", "changed.txt", "spoilt.txt", "old/gone.txt", ".hidden.txt"):
        (tmp_path / name).write_text("one")
    local, _ = fetch_all(tmp_path)
    assert origin_of(local / "same.txt") == url_of(tmp_path / "same.txt")
    assert local.parent.stat().st_mode & 0o077 == 0

    (tmp_path / "changed.txt").write_text("two")
    (tmp_path / "old" / "gone.txt").unlink()
    (local / "spoilt.txt").write_text("bad")
    (local / "derived.txt").write_text("ours")
    fetched = []
    flaky(lambda action, path: action == "download" and fetched.append(path.rpartition("/")[2]))
    _, files = fetch_all(tmp_path)
    assert sorted(fetched) == ["changed.txt", "spoilt.txt"]
    assert files == {
        "same.txt": "one",
        "changed.txt": "two",
        "spoilt.txt": "one",
        "derived.txt": "ours",
    }
    assert not (local / "old").exists()


@pytest.mark.parametrize("new", ["longer", "two"])
def test_a_file_that_changes_while_it_is_fetched_is_refused_and_then_fetched_again(
    flaky, tmp_path, new
):
    (file := tmp_path / "a.txt").write_text("one")
    flaky(lambda action, _: action == "download" and file.write_text(new))
    with pytest.raises(UserError, match=r"a\.txt changed while it was fetched"):
        fetch_all(tmp_path)
    flaky(failing([]))
    assert fetch_all(tmp_path)[1] == {"a.txt": new}


def test_what_does_not_fit_is_refused_before_it_is_fetched(flaky, tmp_path, monkeypatch):
    (tmp_path / "a.txt").write_text("one")
    monkeypatch.setattr("oneflow_face.system.local_copy.room_in", lambda _: 2)
    flaky(failing([AssertionError()], only="download"))
    with pytest.raises(UserError, match="has room for"):
        local_file(url_of(tmp_path / "a.txt"))
