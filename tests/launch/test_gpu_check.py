"""tools/gpu_check.sh, with a stand-in for the program."""

import json
import subprocess
import sys

import pytest

from tests.conftest import ROOT


@pytest.fixture
def check(stand_in, tmp_path, monkeypatch):
    def run(*options, settings=(), gpus=1, accuracy=0.95, status=0):
        scores = {"baseline": 0.7, "scores": accuracy}
        result = json.dumps({when: {"unseen": {"accuracy": a}} for when, a in scores.items()})
        script = f"""case $1 in
            -c) echo {gpus} ;;
            -m) echo "$*" >>{tmp_path}/calls; echo '{result}' ;;
            *) exec {sys.executable} "$@" ;;
        esac"""
        monkeypatch.setenv("PYTHON", str(stand_in("python", script)))
        command = [ROOT / "tools/gpu_check.sh", *options, tmp_path / "out", *settings]
        done = subprocess.run(command, capture_output=True, text=True)
        assert done.returncode == status, done.stdout + done.stderr
        return done.stderr if status == 2 else (tmp_path / "calls").read_text().splitlines()

    return run


def test_the_most_telling_stages_come_first(check):
    doctor, learn, graphs, plain, *_ = check(gpus=4)
    assert {"doctor", "device=cuda", "device_num_per_node=4"} < set(doctor.split())
    assert {"demo", "device=cuda", "graph=True"} < set(learn.split())
    assert {"cuda_graphs=True", "--baseline"} < set(graphs.split())
    assert {"cuda_graphs=False", "--baseline"} < set(plain.split())


def test_a_run_that_does_not_learn_fails_and_the_next_stage_runs(check, tmp_path):
    assert len(check("--stages", "learn,loader", accuracy=0.71, status=1)) == 2
    assert "did not learn" in (tmp_path / "out/learn.log").read_text()


def test_a_users_setting_replaces_the_stages(check):
    (call,) = check("--stages", "r50", settings=["num_classes=7"])
    assert [word for word in call.split() if "num_classes" in word][-1] == "num_classes=7"


def test_an_unknown_stage_and_a_missing_gpu_are_refused(check):
    assert "r51 is not a stage" in check("--stages", "r51", status=2)
    assert "no GPU" in check(gpus=0, status=2)
