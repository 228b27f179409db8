import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from importlib.util import find_spec

import numpy as np
import pytest

from oneflow_face.config.settings import Settings
from oneflow_face.errors import UserError
from oneflow_face.training.reporting.redact import bare_host
from oneflow_face.training.reporting.trackers import threads


def until(condition):
    deadline = time.monotonic() + 90
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def read(path):
    return json.loads(path.read_text())


@pytest.fixture(autouse=True)
def patience(monkeypatch):
    monkeypatch.setattr(threads, "CLOSE_SECONDS", 90)


class Mongod:
    def __init__(self, program, folder, port):
        self.command = [program, "--dbpath", str(folder), "--port", str(port)]
        self.command += ["--bind_ip", "127.0.0.1", "--nounixsocket"]
        self.settings = {"sacred_mongo_host": "127.0.0.1", "sacred_mongo_port": port}
        self.client = pytest.importorskip("pymongo").MongoClient("127.0.0.1", port)
        self.process = None

    def start(self):
        self.process = subprocess.Popen(self.command, stdout=subprocess.DEVNULL)
        self.client.admin.command("ping")

    def steps(self, name):
        return (self.client.sacred.metrics.find_one({"name": name}) or {}).get("steps")


@pytest.fixture
def mongod(tmp_path, port):
    pytest.importorskip("sacred")
    program = os.environ.get("ONEFLOW_FACE_TEST_MONGOD") or shutil.which("mongod")
    if not program:
        pytest.skip("no mongod on PATH; set ONEFLOW_FACE_TEST_MONGOD")
    (tmp_path / "db").mkdir()
    server = Mongod(program, tmp_path / "db", port)
    yield server
    server.client.close()
    if server.process:
        server.process.kill()
        server.process.wait()
    shutil.rmtree(tmp_path / "db")


def test_tensorboard_reads_each_step_of_a_resumed_run_once(start, at, score, folder, warned):
    reading = pytest.importorskip("tensorboard.backend.event_processing.plugin_event_accumulator")
    first = start(tensorboard=True)
    for step in (10, 20, 30):
        first.progress(at(step))
    first.validation(20, {"lfw": score})
    first.validation(30, {"lfw": score})
    first.close("failed")
    second = start(start_step=20, tensorboard=True)
    second.validation(20, {"lfw": score})
    second.progress(at(25, grad_norm=3.0, accuracy=0.5))
    second.validation(25, {"lfw": score})
    second.close("finished")

    events = reading.EventAccumulator(str(folder / "tensorboard")).Reload()

    def points(tag):
        return [(each.step, each.tensor_proto.float_val[0]) for each in events.Tensors(tag)]

    assert points("train/loss") == [(10, 10), (20, 5), (25, 4)]
    assert (points("train/grad_norm"), points("train/accuracy")) == ([(25, 3)], [(25, 0.5)])
    assert points("lfw/accuracy") == [(step, np.float32(score.headline)) for step in (20, 25)]
    assert b'"network": "r50"' in events.Tensors("settings")[0].tensor_proto.string_val[0]
    assert not warned()


def test_no_tracker_imports_a_framework():
    if missing := [m for m in ("sacred", "tensorboard", "mlflow", "wandb") if not find_spec(m)]:
        pytest.skip(f"{missing[0]} is not installed")
    package = "oneflow_face.training.reporting"
    code = f"import sys, {package}.fanout, {package}.trackers.event_file"
    code += f", {package}.trackers.sacred_runs, {package}.trackers.mlflow_runs"
    code += f", {package}.trackers.wandb_runs"
    code += "; print({'torch', 'oneflow', 'matplotlib'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


@pytest.mark.parametrize(
    ("outcome", "status"),
    [("finished", "COMPLETED"), ("stopped", "INTERRUPTED"), ("failed", "FAILED")],
)
def test_sacreds_folder_holds_the_run(start, at, score, tmp_path, warned, outcome, status):
    pytest.importorskip("sacred")
    reporter = start(sacred_dir=str(tmp_path / "sacred"), lr=0.25, ssh_options=("hunter2",))
    reporter.progress(at(10, grad_norm=3.0, accuracy=0.5))
    reporter.progress(at(20, loss=None))
    reporter.validation(20, {"lfw": score})
    reporter.close(outcome)
    stored = tmp_path / "sacred" / "1"
    run, metrics = read(stored / "run.json"), read(stored / "metrics.json")
    assert (run["status"], run["result"]) == (status, score.headline)
    assert f"numpy=={np.__version__}" in run["experiment"]["dependencies"]
    assert read(stored / "config.json")["lr"] == 0.25
    assert "hunter2" not in (stored / "config.json").read_text()
    assert (metrics["train/loss"]["steps"], metrics["train/loss"]["values"]) == ([10], [10])
    assert [metrics[f"train/{key}"]["values"] for key in ("grad_norm", "accuracy")] == [[3], [0.5]]
    assert metrics["lfw/accuracy"]["values"] == [score.headline]
    assert not warned()


@contextmanager
def killed_trainer(folder, **settings):
    """A trainer that reports one step, and is killed as the block ends."""
    code = f"""
import pathlib, time
from oneflow_face.config.settings import Settings
from oneflow_face.training.reporting.fanout import open_reporters
from oneflow_face.training.reporting.interface import Progress, Run
reporter = open_reporters(Run(Settings(**{settings}), pathlib.Path(), 0, 9, 9))
reporter.progress(Progress(1, 0.1, 2.0, 0.1, 5.0, 0.0, 0))
time.sleep(90)
"""
    with subprocess.Popen([sys.executable, "-c", code], cwd=folder) as process:
        try:
            yield
        finally:
            process.kill()


def test_a_killed_trainer_is_recorded_as_failed_by_the_next_in_its_folder(start, folder, tmp_path):
    pytest.importorskip("sacred")
    root = tmp_path / "sacred"
    with killed_trainer(folder, sacred_dir=str(root)):
        until((root / "1" / "metrics.json").exists)
        until((root / "1" / "info.json").exists)
    shutil.copytree(root / "1", root / "2")
    (root / "2" / "info.json").write_text('{"run_folder": "/elsewhere"}')
    start(sacred_dir=str(root)).close("finished")
    statuses = [read(root / number / "run.json")["status"] for number in "123"]
    assert statuses == ["FAILED", "RUNNING", "COMPLETED"]
    assert read(root / "1" / "metrics.json")["train/loss"]["values"] == [2]


def test_so_it_is_in_mongodb(start, folder, mongod):
    mongod.start()
    runs = mongod.client.sacred.runs
    with killed_trainer(folder, **mongod.settings):
        until(lambda: runs.find_one({"info.start_step": 0}))
    start(**mongod.settings).close("finished")
    assert [run["status"] for run in runs.find()] == ["FAILED", "COMPLETED"]


@pytest.mark.parametrize(
    ("settings", "module", "extra"),
    [
        ({"tensorboard": True}, "tensorboard", "tensorboard"),
        ({"sacred_dir": "sacred"}, "pkg_resources", "sacred"),
        ({"sacred_mongo_host": "127.0.0.1"}, "pymongo", "sacred"),
        ({"mlflow_uri": "http://127.0.0.1:1"}, "mlflow", "mlflow"),
        ({"wandb_project": "faces"}, "wandb", "wandb"),
    ],
)
def test_a_missing_extra_is_refused_at_the_start(monkeypatch, settings, module, extra):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(UserError, match=rf'pip install "oneflow-face\[{extra}\]"'):
        threads.check_trackers(Settings(**settings))


def test_an_unreachable_server_is_named_without_its_password(start, at, folder, port, warned):
    pytest.importorskip("sacred")
    reporter = start(sacred_mongo_host=f"mongodb://me:hunter2@127.0.0.1:{port}")
    reporter.progress(at(1))
    reporter.close("finished")
    assert f"MongoDB on 127.0.0.1:{port} cannot be written" in warned()[0]
    assert "did not get the end" in warned()[1]
    assert "hunter2" not in str(warned()) + (folder / "report.html").read_text()


@pytest.mark.parametrize("hangs", [True, False])
def test_a_run_outlives_a_hung_or_broken_tracker(start, at, folder, warned, monkeypatch, hangs):
    event_file = pytest.importorskip("oneflow_face.training.reporting.trackers.event_file")
    released = threading.Event()

    def write(self, series):
        if not hangs:
            raise OSError("the disk is full")
        released.wait()

    monkeypatch.setattr(event_file.EventFile, "write", write)
    monkeypatch.setattr(threads, "CLOSE_SECONDS", 0.2)
    reporter = start(tensorboard=True, last_step=2000)
    for step in range(1, 2001):
        reporter.progress(at(step))
    reporter.close("finished")
    released.set()
    assert len((folder / "metrics.jsonl").read_text().splitlines()) == 2000
    assert any("TensorBoard did not get the end" in warning for warning in warned())


def test_a_tracker_that_cannot_be_imported_is_named(start, at, folder, warned, monkeypatch):
    monkeypatch.setitem(sys.modules, "oneflow_face.training.reporting.trackers.event_file", None)
    start(tensorboard=True).progress(at(1))
    assert "TensorBoard cannot be started" in warned()[0]
    assert (folder / "metrics.jsonl").read_text()


def test_mongodb_holds_the_run(start, at, score, mongod, warned):
    mongod.start()
    reporter = start(**mongod.settings, sacred_mongo_db="faces", lr=0.25)
    reporter.progress(at(10))
    reporter.validation(10, {"lfw.v2": score})
    reporter.close("finished")
    (run,) = mongod.client.faces.runs.find()
    assert (run["status"], run["result"]) == ("COMPLETED", score.headline)
    assert run["config"]["lr"] == 0.25
    assert f"numpy=={np.__version__}" in run["experiment"]["dependencies"]
    metrics = {each["name"]: each["values"] for each in mongod.client.faces.metrics.find()}
    assert (metrics["train/loss"], metrics["lfw.v2/accuracy"]) == ([10], [score.headline])
    assert {each["name"] for each in run["info"]["metrics"]} == set(metrics)
    assert not warned()


@pytest.mark.slow
def test_a_server_that_is_late_restarts_and_hangs_misses_nothing(start, at, mongod, warned):
    reporter = start(**mongod.settings)
    reporter.progress(at(1))
    until(warned)
    mongod.start()
    until(lambda: mongod.steps("train/skipped") == [1])

    mongod.process.terminate()
    mongod.process.wait()
    reporter.progress(at(2))
    until(lambda: len(warned()) == 2)
    mongod.start()
    until(lambda: mongod.steps("train/skipped") == [1, 2])

    mongod.process.send_signal(signal.SIGSTOP)
    reporter.progress(at(3))
    time.sleep(3 * threads.LEAST_SECONDS_BETWEEN)
    reporter.progress(at(4))
    mongod.process.send_signal(signal.SIGCONT)
    reporter.close("finished")
    assert mongod.steps("train/loss") == [1, 2, 3, 4]
    assert [run["status"] for run in mongod.client.sacred.runs.find()] == ["COMPLETED"]


@pytest.mark.parametrize(
    "address",
    ["db:1", "me:p@db:1", "mongodb://me:p@ss/w?rd@db:1/x", "mongodb+srv://db:1/?keyPassword=a@b"],
)
def test_only_the_host_of_an_address_is_shown(address):
    assert bare_host(address) == "db:1"


def test_a_missing_password_is_asked_for(start, port, warned, monkeypatch):
    pytest.importorskip("sacred")
    monkeypatch.delenv("ONEFLOW_FACE_MONGO_PASSWORD", raising=False)
    start(sacred_mongo_host=f"mongodb://me@127.0.0.1:{port}").close("finished")
    (warning,) = warned()
    assert "Set ONEFLOW_FACE_MONGO_PASSWORD" in warning


@pytest.mark.slow
def test_mongodb_takes_the_password_from_either_place(start, mongod, warned, monkeypatch):
    mongod.command.append("--auth")
    mongod.start()
    mongod.client.admin.command("createUser", "me", pwd="p@ss/+", roles=["root"])
    server = f"127.0.0.1:{mongod.settings['sacred_mongo_port']}"
    start(sacred_mongo_host=f"mongodb://me:p%40ss%2F%2B@{server}").close("finished")
    monkeypatch.setenv("ONEFLOW_FACE_MONGO_PASSWORD", "p@ss/+")
    start(sacred_mongo_host=f"mongodb://me@{server}").close("finished")
    assert not warned()
    with type(mongod.client)(server, username="me", password="p@ss/+") as client:
        assert [run["status"] for run in client.sacred.runs.find()] == ["COMPLETED"] * 2
