import json
import os
import shutil
import struct
import time
from pathlib import Path

import pytest

from oneflow_face.config.settings import Settings
from oneflow_face.errors import UserError
from oneflow_face.training.reporting.trackers import threads

wandb = pytest.importorskip("wandb")

KEY = "hunter22" * 5


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path, port):
    """A client with a home of its own, whose server is a closed port on loopback."""
    before = dict(os.environ)
    for name in [name for name in before if name.startswith("WANDB_") or name == "NETRC"]:
        del os.environ[name]
    os.environ.update(
        HOME=str(tmp_path),
        XDG_CACHE_HOME=str(tmp_path / "cache"),
        WANDB_MODE="offline",
        WANDB_ERROR_REPORTING="false",
        WANDB_BASE_URL=f"http://127.0.0.1:{port}",
    )
    monkeypatch.setattr(threads, "CLOSE_SECONDS", 90)
    yield
    wandb.teardown()
    os.environ.clear()
    os.environ.update(before)


def records(folder):
    """Read the folder's one offline run, which is a LevelDB log of W&B's protobuf records."""
    from wandb.proto.wandb_internal_pb2 import Record

    (path,) = folder.glob("wandb/offline-run-*/*.wandb")
    data, position, pending, found = path.read_bytes(), 7, b"", []
    while position + 7 <= len(data):
        if (left := -position % 32768) < 7:
            position += left
        _, size, kind = struct.unpack_from("<IHB", data, position)
        pending += data[position + 7 : position + 7 + size]
        position += 7 + size
        if kind in (1, 4):  # The record is whole, or this is its last piece.
            found.append(Record.FromString(pending))
            pending = b""
    return found


def of_kind(found, kind):
    return [getattr(each, kind) for each in found if each.WhichOneof("record_type") == kind]


def values(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def points(found, name):
    rows = [values(each.item) for each in of_kind(found, "history")]
    return [(row["step"], row[name]) for row in rows if name in row]


def test_the_run_holds_the_settings_and_figures_and_nothing_else(
    start, at, score, folder, tmp_path, warned, capfd
):
    os.environ.update(WANDB_SAVE_CODE="true", WANDB_CONSOLE="wrap")
    settings = {"wandb_project": "faces", "wandb_entity": "team", "wandb_key": KEY}
    threads.check_trackers(Settings(**settings))
    reporter = start(**settings, lr=0.25, ssh_options=("hunter22",))
    reporter.progress(at(10, grad_norm=3.0, accuracy=0.5))
    reporter.validation(10, {"lfw": score})
    reporter.close("finished")
    wandb.teardown()

    found = records(folder)
    run = of_kind(found, "run")[0]
    assert (run.entity, run.project, run.display_name) == ("team", "faces", "run")
    assert values(run.config.update)["lr"] == 0.25
    assert points(found, "train/loss") == [(10, 10)]
    assert points(found, "train/grad_norm") + points(found, "train/accuracy") == [
        (10, 3),
        (10, 0.5),
    ]
    assert points(found, "lfw/accuracy") == [(10, score.headline)]
    assert [each.step_metric for each in of_kind(found, "metric") if each.glob_name] == ["step"]
    assert of_kind(found, "exit")[0].exit_code == 0
    kinds = {each.WhichOneof("record_type") for each in found}
    assert kinds <= {"header", "run", "telemetry", "metric", "history", "summary", "exit"}
    assert (run.host, run.git.commit, run.git.remote_url) == ("", "", "")
    assert not list(folder.glob("wandb/*/files/*"))
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert not [path for path in files if b"hunter22" in path.read_bytes()]
    assert not warned()
    assert capfd.readouterr().out == ""


def test_a_resumed_job_has_the_same_id_and_a_copy_has_another(start, at, folder, tmp_path):
    def job(place, output, start_step, steps):
        reporter = start(start_step, folder=place, wandb_project="faces", output=output)
        for step in steps:
            reporter.progress(at(step))
        reporter.close("stopped")
        wandb.teardown()
        found = records(place)
        return of_kind(found, "run")[0].run_id, [step for step, _ in points(found, "train/loss")]

    def fetched(name):
        return shutil.copytree(folder, tmp_path / name, ignore=shutil.ignore_patterns("wandb"))

    first, _ = job(folder, "s3://bucket/r50", 0, [10, 20, 30])
    assert job(fetched("fresh"), "s3://bucket/r50", 20, [30, 40]) == (first, [30, 40])
    other, steps = job(fetched("copy"), "s3://bucket/copy", 20, [25])
    assert (other != first, steps) == (True, [10, 20, 25])


def test_an_opening_that_failed_is_tried_again(start, at, folder, warned, monkeypatch):
    init = wandb.init

    def fails_once(**arguments):
        monkeypatch.setattr(wandb, "init", init)
        raise wandb.Error(f"{KEY} is not known")

    monkeypatch.setattr(wandb, "init", fails_once)
    reporter = start(wandb_project="faces", wandb_key=KEY)
    reporter.progress(at(10))
    deadline = time.monotonic() + 90
    while not warned() and time.monotonic() < deadline:
        time.sleep(0.05)
    reporter.close("finished")
    wandb.teardown()
    assert points(records(folder), "train/loss") == [(10, 10)]
    assert "cannot be written: (hidden) is not known" in warned()[0]


def test_a_wrong_name_or_address_is_refused():
    with pytest.raises(UserError, match="team/faces"):
        threads.check_trackers(Settings(wandb_project="team/faces"))
    os.environ["WANDB_BASE_URL"] = "127.0.0.1"
    with pytest.raises(UserError, match="cannot start"):
        threads.check_trackers(Settings(wandb_project="faces"))


def test_a_missing_login_is_refused_and_not_prompted_for(port):
    os.environ["WANDB_MODE"] = "online"
    with pytest.raises(UserError, match="Set WANDB_API_KEY"):
        threads.check_trackers(Settings(wandb_project="faces"))
    Path("~/.netrc").expanduser().write_text(f"machine 127.0.0.1:{port} login user password {KEY}")
    threads.check_trackers(Settings(wandb_project="faces"))
