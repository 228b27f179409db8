"""tools/gpu_check.sh, mostly with a stand-in for the program."""

import json
import subprocess
import sys
import tarfile

import pytest

from tests.bench.test_bench import TINY
from tests.conftest import ROOT

SCRIPT = ROOT / "tools/gpu_check.sh"
TUNED = "torch 2.11.0, NVIDIA H100, bf16, graph mode, CUDA graphs"


@pytest.fixture
def check(stand_in, tmp_path, monkeypatch):
    """Returns the program's calls, or the refusal."""

    def run(*options, settings=(), gpus=1, lacks="", accuracy=0.95, log=TUNED, status=0):
        scores = {"baseline": 0.7, "scores": accuracy}
        demo = json.dumps({when: {"unseen": {"accuracy": a}} for when, a in scores.items()})
        bench = json.dumps({"part": "step", "images_per_s": 4000, "speedup": 1.9})
        script = f"""case $* in
            -c*visible_gpus*) echo {gpus} ;;
            -c*) echo {lacks} ;;
            "-m pip"*) ;;
            -m*) echo "$*" >>{tmp_path}/calls; echo 'Engine: {log}' >&2
                [ "$3" = demo ] && echo '{demo}' || echo '{bench}' ;;
            *) exec {sys.executable} -S "$@" ;;
        esac"""
        stand_in("python3", script)
        monkeypatch.setenv("PYTHON", "python3")
        command = [SCRIPT, *options, tmp_path / "out", *settings]
        done = subprocess.run(command, capture_output=True, text=True)
        assert done.returncode == status, done.stdout + done.stderr
        if status == 2:
            return done.stderr
        return [set(call.split()) for call in (tmp_path / "calls").read_text().splitlines()]

    return run


def summary(folder):
    with tarfile.open(folder / "out/gpu-check.tar.gz") as archive:
        return archive.extractfile("summary.txt").read().decode()


def test_a_run_that_learns_and_the_r50_ratio_come_first_and_all_is_packed(check, tmp_path):
    learn, r50, doctor, *rest = check(gpus=4)
    assert {"demo", "device=cuda", "graph=True"} < learn
    assert {"bench", "cuda_graphs=True", "--baseline"} < r50
    assert {"doctor", "device=cuda", "device_num_per_node=4"} < doctor
    for precision in ("fp32", "bf16"):
        assert any({f"allreduce_precision={precision}", "device_num_per_node=4"} < c for c in rest)
    (largest,) = (call for call in rest if "num_classes=8000000" in call)
    assert "--only" not in largest  # The head alone does not check itself.

    first, second, *_ = summary(tmp_path).splitlines()
    assert first.endswith("ok: the accuracy went from 0.700 to 0.950")
    assert second.endswith("ok: 4,000 img/s, 1.90 times the baseline")
    with tarfile.open(tmp_path / "out/gpu-check.tar.gz") as archive:
        packed = {*archive.getnames(), "gpu-check.tar.gz"}
    assert packed == {path.name for path in (tmp_path / "out").iterdir()}


def test_a_run_that_does_not_learn_fails_and_the_next_stage_runs(check, tmp_path):
    assert len(check("--stages", "learn,loader", accuracy=0.71, status=1)) == 2
    assert "did not learn" in summary(tmp_path)


@pytest.mark.parametrize(
    ("stage", "log"),
    [
        ("learn", "torch 2.11.0, NVIDIA H100, bf16, eager"),
        ("head-8M", "torch 2.11.0, NVIDIA H100, bf16, graph mode, eager head, CUDA graphs"),
        ("r50-graphs", "torch 2.11.0, NVIDIA H100, bf16, graph mode"),
        ("mbf", f"{TUNED}\nwarning: The replay of CUDA graphs failed to record."),
    ],
)
def test_a_step_that_fell_back_fails(check, tmp_path, stage, log):
    check("--stages", stage, log=log, status=1)
    assert "failed: " in summary(tmp_path)


def test_a_users_setting_replaces_the_stages(check, tmp_path):
    check("--stages", "r50", settings=["num_classes=7", "graph=False"], log="eager")
    words = (tmp_path / "calls").read_text().split()
    assert [word for word in words if "num_classes" in word][-1] == "num_classes=7"


def test_an_unknown_stage_a_missing_gpu_and_missing_packages_are_refused(check):
    assert "r51 is not a stage" in check("--stages", "r51", status=2)
    assert "no GPU" in check(gpus=0, status=2)
    assert "cannot import: easydict pydantic" in check(lacks="easydict pydantic", status=2)


@pytest.mark.slow
def test_the_real_programs_fallback_is_noticed(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHON", sys.executable)
    monkeypatch.setenv("CXX", "/no/compiler")
    command = [SCRIPT, "--stages", "r50", "out", *TINY, "graph=True"]
    assert subprocess.run(command, cwd=tmp_path).returncode == 1
    assert "times the baseline, but warning: Graph mode needs" in summary(tmp_path)
