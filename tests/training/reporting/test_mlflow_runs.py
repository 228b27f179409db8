import json
import os
import shutil
import signal
import socket
import subprocess
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from oneflow_face.config.settings import Settings
from oneflow_face.errors import UserError
from oneflow_face.training.reporting.trackers import threads

mlflow_runs = pytest.importorskip("oneflow_face.training.reporting.trackers.mlflow_runs")


def real_server(test):
    return pytest.mark.slow(pytest.mark.xdist_group("mlflow")(test))


def until(condition):
    deadline = time.monotonic() + 180
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


@pytest.fixture(autouse=True)
def patience(monkeypatch):
    monkeypatch.setattr(threads, "CLOSE_SECONDS", 90)
    monkeypatch.setattr(threads, "LEAST_SECONDS_BETWEEN", 0.1)


class Server:
    def __init__(self, process, folder, uri):
        self.process, self.folder, self.uri = process, folder, uri
        self.client = mlflow_runs.MlflowClient(uri)

    def runs(self, experiment):
        found = self.client.get_experiment_by_name(experiment)
        order = ["attributes.start_time"]
        return self.client.search_runs([found.experiment_id], order_by=order) if found else []

    def points(self, run, key):
        history = self.client.get_metric_history(run.info.run_id, key)
        history = sorted(history, key=lambda each: (each.step, each.timestamp))
        return [(each.step, each.value) for each in history]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    program = os.environ.get("ONEFLOW_FACE_TEST_MLFLOW")
    if not program:  # The light client has a command of this name too, but no server.
        pytest.skip("no MLflow server; set ONEFLOW_FACE_TEST_MLFLOW to a full install's command")
    folder = tmp_path_factory.mktemp("mlflow")
    with socket.create_server(("127.0.0.1", 0)) as holder:
        port = holder.getsockname()[1]
    command = [program, "server", "--host", "127.0.0.1", "--port", str(port), "--workers", "1"]
    command += ["--backend-store-uri", f"sqlite:///{folder}/runs.db"]
    quiet = {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false", "MLFLOW_MODEL_CATALOG_URI": ""}
    environment = os.environ | quiet | {"PYTHONPATH": ""}

    def listens():
        assert process.poll() is None
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with subprocess.Popen(command, cwd=folder, env=environment, start_new_session=True) as process:
        try:
            until(listens)
            yield Server(process, folder, f"http://127.0.0.1:{port}")
        finally:
            os.killpg(process.pid, signal.SIGKILL)


@real_server
def test_a_run_goes_on_from_an_earlier_checkpoint_on_a_fresh_machine(
    server, start, at, score, folder, tmp_path, warned
):
    settings = {"mlflow_uri": server.uri, "output": "s3://bucket/r50", "ssh_options": ("hunter2",)}
    threads.check_trackers(Settings(**settings))
    first = start(**settings, lr=0.25)
    for step in (10, 20, 30, 40):
        first.progress(at(step))
    first.validation(20, {"lfw (v2)": score})
    first.close("stopped")
    assert server.runs("oneflow-face")[0].info.status == "KILLED"

    fresh = shutil.copytree(folder, tmp_path / "fresh")
    second = start(20, folder=fresh, **settings, lr=0.5, resume=True)
    second.validation(20, {"lfw (v2)": score})
    for progress in (at(30), at(40, loss=7.0), at(50, grad_norm=3.0, accuracy=0.5)):
        second.progress(progress)
    second.close("finished")

    (run,) = server.runs("oneflow-face")
    assert (run.info.run_name, run.info.status) == ("r50", "FINISHED")
    losses = [(10, 10), (20, 5), (30, 100 / 30), (40, 2.5), (40, 7), (50, 2)]
    assert server.points(run, "train/loss") == losses
    assert [run.data.metrics[f"train/{key}"] for key in ("grad_norm", "accuracy")] == [3, 0.5]
    assert server.points(run, "lfw _v2_/accuracy") == [(20, score.headline)]
    assert (run.data.params["lr"], run.data.params["network"]) == ("0.25", "r50")
    assert json.loads(run.data.tags[mlflow_runs.CHANGED_TAG]) == {"lr": "0.5"}
    own_tags = {tag for tag in run.data.tags if not tag.startswith("oneflow_face.")}
    assert own_tags == {"mlflow.runName"}
    assert not list(server.folder.glob("mlartifacts/*"))
    assert b"hunter2" not in (server.folder / "runs.db").read_bytes()
    assert not warned()


@real_server
def test_overwriting_begins_another_run_and_fails_a_killed_one(server, start, at):
    settings = {"mlflow_uri": server.uri, "mlflow_experiment": "overwritten"}
    start(**settings).close("stopped")
    server.client.update_run(server.runs("overwritten")[0].info.run_id, status="RUNNING")
    start(**settings, overwrite=True).close("finished")
    assert [run.info.status for run in server.runs("overwritten")] == ["FAILED", "FINISHED"]


@real_server
def test_a_server_that_was_down_or_hangs_misses_nothing(server, start, at, port):
    away = start(mlflow_uri=f"http://127.0.0.1:{port}")
    for step in range(1, 201):
        away.progress(at(step))
    away.close("stopped")

    back = start(200, mlflow_uri=server.uri, mlflow_experiment="outage")
    until(lambda: any("train/loss" in run.data.metrics for run in server.runs("outage")))
    os.killpg(server.process.pid, signal.SIGSTOP)
    try:
        for step in (201, 202):
            back.progress(at(step))
            time.sleep(0.3)
    finally:
        os.killpg(server.process.pid, signal.SIGCONT)
    back.close("finished")
    (run,) = server.runs("outage")
    assert server.points(run, "train/loss") == [(step, 100 / step) for step in range(1, 203)]


@real_server
def test_a_call_whose_reply_was_lost_is_stored_once(server, start, at, monkeypatch, warned):
    log_batch = mlflow_runs.MlflowClient.log_batch

    def lossy(self, run_id, metrics=(), **rest):
        log_batch(self, run_id, metrics, **rest)
        if metrics and not warned():
            raise ConnectionError("the reply was lost")

    monkeypatch.setattr(mlflow_runs.MlflowClient, "log_batch", lossy)
    reporter = start(mlflow_uri=server.uri, mlflow_experiment="lossy")
    reporter.progress(at(10))
    until(warned)
    reporter.close("finished")
    assert server.points(*server.runs("lossy"), "train/loss") == [(10, 10)]


@real_server
def test_a_wrong_path_a_wrong_scheme_and_a_deleted_experiment_are_refused(server):
    server.client.delete_experiment(server.client.create_experiment("gone"))
    for uri, cause in [
        (server.uri, "is deleted"),
        (server.uri + "/experiments", "not as MLflow does"),
        (server.uri.replace("http", "https"), "no TLS"),
    ]:
        with pytest.raises(UserError, match=cause):
            threads.check_trackers(Settings(mlflow_uri=uri, mlflow_experiment="gone"))


@pytest.fixture
def other_server():
    """A web server that answers every request with its `status`, and notes the `logins`."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.server.logins.append(self.headers["Authorization"])
            self.send_response(self.server.status)
            self.end_headers()
            self.wfile.write(f"<html>{self.headers['Authorization']}</html>".encode())

    with HTTPServer(("127.0.0.1", 0), Handler) as web:
        web.logins, web.uri = [], f"http://127.0.0.1:{web.server_port}"
        threading.Thread(target=web.serve_forever, args=[0.01]).start()
        yield web
        web.shutdown()


@pytest.mark.parametrize(
    ("status", "cause"), [(200, "not as MLflow"), (404, "not as MLflow"), (401, "TRACKING_TOKEN")]
)
def test_another_kind_of_server_or_a_wrong_login_is_refused(other_server, status, cause):
    other_server.status = status
    with pytest.raises(UserError, match=cause):
        threads.check_trackers(Settings(mlflow_uri=other_server.uri))


def test_an_unknown_host_is_refused(monkeypatch):
    def unknown(*_):
        raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")

    monkeypatch.setattr(socket, "getaddrinfo", unknown)
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    with pytest.raises(UserError, match="no known host"):
        threads.check_trackers(Settings(mlflow_uri="http://localhost"))


def test_a_server_that_is_down_only_gets_a_warning(other_server, port, start, at, folder, warned):
    other_server.status = 503
    for uri in (other_server.uri, f"http://127.0.0.1:{port}"):
        threads.check_trackers(Settings(mlflow_uri=uri))
    reporter = start(mlflow_uri=uri)
    reporter.progress(at(1))
    reporter.close("finished")
    assert f"MLflow on 127.0.0.1:{port} cannot be written" in warned()[0]
    assert (folder / "metrics.jsonl").read_text()


def test_a_token_that_expires_is_not_quoted_and_stops_no_restart(
    other_server, start, folder, warned, monkeypatch
):
    monkeypatch.setenv("MLFLOW_TRACKING_TOKEN", "hunter22")
    other_server.status = 401
    settings = {"mlflow_uri": other_server.uri, "output": str(folder)}
    start(**settings).close("stopped")
    threads.check_trackers(Settings(**settings))
    assert set(other_server.logins) == {"Bearer hunter22"}
    assert "Bearer (hidden)" in warned()[0]
    assert not [path for path in folder.iterdir() if b"hunter22" in path.read_bytes()]


@pytest.mark.parametrize("name", ["a/tar@1e-3", "../a//b", "/a/./b", "é+\n/x", "a" * 300 + "/x"])
def test_mlflow_takes_any_figures_name(name):
    from mlflow.utils.validation import _validate_metric

    _validate_metric(mlflow_runs.metric_key(name), 1.0, 0, 0)
