import errno
import fcntl
import subprocess
import sys
from pathlib import Path

import pytest

from oneflow_face.system import atomic

WRITER = """
import pathlib, sys
from oneflow_face.system import atomic
with atomic.replacing(pathlib.Path(sys.argv[1])) as temporary:
    if sys.argv[2] == "folder":
        temporary.mkdir()
        temporary /= "inside"
    temporary.write_text("theirs")
    print(flush=True)
    input()
"""


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def start_writer(path, kind):
    command = [sys.executable, "-c", WRITER, path, kind]
    writer = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    writer.stdout.readline()
    return writer


@pytest.mark.parametrize("kind", ["file", "folder"])
def test_the_next_write_removes_what_a_killed_writer_left_but_not_a_live_ones(tmp_path, kind):
    with start_writer(tmp_path / "live", "file") as live:
        held = names(tmp_path)
        with start_writer(tmp_path / "killed [1]", kind) as killed:
            killed.kill()
        assert len(list(tmp_path.glob(".*.partial"))) == 2
        atomic.write_text(tmp_path / "live", "ours")
        assert names(tmp_path) == [*held, "live"]
        live.communicate(b"\n")
    assert names(tmp_path) == ["live"]
    assert (tmp_path / "live").read_text() == "theirs"


def test_without_a_lock_only_leftovers_of_the_same_name_are_removed(tmp_path):
    others = [".a1.0123abcd.partial", ".a[1].notes.partial", "a[1].0123abcd.partial"]
    for name in [*others, ".a[1].0123abcd.partial"]:
        (tmp_path / name).touch()
    atomic.write_text(tmp_path / "a[1]", "")
    assert names(tmp_path) == sorted([*others, "a[1]"])


def test_where_there_are_no_locks_every_writer_counts_as_live(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", refuse)
    with atomic.replacing(tmp_path / "out") as temporary:
        temporary.write_text("first")
        atomic.write_text(tmp_path / "out", "second")
    assert (tmp_path / "out").read_text() == "first"


def test_a_lock_that_is_cleared_away_before_it_is_held_is_made_again(tmp_path, monkeypatch):
    def after_another_write(*arguments):
        monkeypatch.undo()
        atomic.write_text(tmp_path / "other", "")
        fcntl.flock(*arguments)

    monkeypatch.setattr(fcntl, "flock", after_another_write)
    with atomic.replacing(tmp_path / "out") as temporary:
        temporary.write_text("first")
        atomic.write_text(tmp_path / "out", "second")
    assert names(tmp_path) == ["other", "out"]


def test_a_full_disk_names_the_innermost_result_and_other_errors_stay(tmp_path):
    outer = atomic.writing_to(tmp_path)
    with pytest.raises(OSError, match="No space") as full, outer, atomic.scratch(tmp_path / "out"):
        Path("/dev/full").write_text("more")
    assert full.value.filename == str(tmp_path / "out")
    with pytest.raises(FileNotFoundError, match="absent"), atomic.scratch(tmp_path / "out"):
        (tmp_path / "absent").read_text()
    assert names(tmp_path) == []


def test_an_error_names_the_users_file_and_not_our_temporary_one(tmp_path):
    (tmp_path / "folder" / "inside").mkdir(parents=True)
    for path in (tmp_path / "absent" / "out", tmp_path / "folder", tmp_path / ("x" * 250)):
        with pytest.raises(OSError, match=path.name) as error:
            atomic.write_text(path, "")
        assert (error.value.filename, error.value.filename2) == (str(path), None)


def test_a_private_file_stays_private_when_it_is_replaced(tmp_path):
    (tmp_path / "out").touch(0o600)
    atomic.write_text(tmp_path / "out", "new")
    assert (tmp_path / "out").stat().st_mode & 0o777 == 0o600
