"""A stand-in driver, and a torch that reports what a CUDA build would."""

import os
import shlex
import sys
from pathlib import Path

import pytest
import torch

from oneflow_face.engines.torch import builds
from oneflow_face.engines.torch.device import choose_device
from oneflow_face.errors import UserError
from oneflow_face.system.gpus import Gpu
from tests.system.drivers import build_driver, use_driver

PYPI = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120"]


@pytest.fixture
def warnings(monkeypatch):
    said = []
    builds._warn_once.cache_clear()
    monkeypatch.setattr(builds.log, "warning", lambda text, *values: said.append(text % values))
    return said


@pytest.fixture
def machine(tmp_path, monkeypatch):
    def set_up(capabilities, driver=13000, *, release="2.13.0", cuda="13.0", status=0):
        use_driver(monkeypatch, tmp_path, capabilities, driver, status)
        available = bool(cuda) and not status and driver // 1000 >= int(float(cuda))
        monkeypatch.setattr(builds.published_builds, "__defaults__", ("x86_64",))
        monkeypatch.setattr(torch, "__version__", f"{release}+{'cu130' if cuda else 'cpu'}")
        monkeypatch.setattr(torch.version, "cuda", cuda)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: available)
        monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: PYPI)

    return set_up


def command(release, tag):
    index = f"https://download.pytorch.org/whl/{tag}"
    python = shlex.quote(sys.executable)
    return f"{python} -m pip install torch=={release}+{tag} --extra-index-url {index}"


@pytest.mark.parametrize(
    ("architecture", "capability", "driver", "runs"),
    [
        ("sm_86", (8, 9), (12, 0), True),
        ("sm_86", (8, 0), (13, 0), False),
        ("sm_86", (9, 0), (13, 0), False),
        ("sm_100", (10, 3), (13, 0), True),
        ("sm_100f", (10, 3), (13, 0), True),
        ("sm_100a", (10, 3), (13, 0), False),
        ("sm_90a", (9, 0), (13, 0), True),
        ("compute_90", (12, 0), (12, 8), True),
        ("compute_90", (12, 0), (12, 4), False),
        ("compute_90", (8, 9), (13, 0), False),
        ("compute_100f", (12, 0), (13, 0), False),
    ],
)
def test_binaries_serve_their_major_version_and_ptx_all_later_ones(
    architecture, capability, driver, runs
):
    build = builds.Build((12, 6), [architecture])
    assert build.runs_on(Gpu(0, "card", capability), driver) == runs


@pytest.mark.parametrize("wanted", ["auto", "cuda"])
def test_a_gpu_without_code_is_refused_with_the_command(machine, wanted):
    machine([70])
    with pytest.raises(UserError, match=r"no code for GPU 0 \(Card 70, .* 7\.0\)") as refusal:
        choose_device(wanted)
    assert command("2.13.0", "cu126") in str(refusal.value)


def test_only_the_gpus_of_the_job_count(machine):
    machine([89, 61])
    assert builds.find_mismatch(1) is None
    with pytest.raises(UserError, match="no code for GPU 1"):
        choose_device("auto", local_rank=0, local_size=2)


@pytest.mark.parametrize(
    ("facts", "cause", "remedy"),
    [
        ({"driver": 12040}, "too old for torch 2.13.0+cu130", command("2.13.0", "cu126")),
        ({"cuda": None}, "built without CUDA", command("2.13.0", "cu130")),
        ({"driver": 11080}, "supports CUDA 11.8", "Update it to one for CUDA 13 (version 580"),
        ({"status": 803}, "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH", "reboot"),
    ],
    ids=["old driver", "CPU build", "very old driver", "broken driver"],
)
def test_a_gpu_that_torch_cannot_see_is_a_warning_or_a_refusal(
    machine, warnings, facts, cause, remedy
):
    machine([80], **facts)
    assert choose_device("cpu").type == "cpu"
    assert warnings == []
    assert [choose_device("auto").type for _ in range(2)] == ["cpu", "cpu"]
    with pytest.raises(UserError) as refusal:
        choose_device("cuda")
    (warning,) = warnings
    assert warning.startswith("RUNNING ON THE CPU")
    assert all(part in text for part in (cause, remedy) for text in (warning, str(refusal.value)))


def test_hidden_gpus_are_not_missed(machine, warnings, monkeypatch):
    machine([80], cuda=None)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert choose_device("auto").type == "cpu"
    assert warnings == []


def test_any_other_failure_of_cuda_is_told_too(machine, monkeypatch):
    machine([80])
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert "torch.cuda.init()" in builds.find_mismatch().message


@pytest.mark.parametrize(
    ("capability", "release", "expected"),
    [
        (90, "2.14.1", ("2.14.1", "cu126")),
        (120, "2.14.1", ("2.13.0", "cu129")),
        (70, "2.15.0", ("2.13.0", "cu126")),
    ],
)
def test_the_installed_release_is_kept_where_it_has_the_build(
    machine, capability, release, expected
):
    machine([capability], 12080, release=release)
    assert builds.find_mismatch().message.endswith(command(*expected))


def test_no_command_is_given_for_gpus_that_no_one_build_serves(machine):
    machine([70, 120])
    message = builds.find_mismatch().message
    assert "CUDA_VISIBLE_DEVICES" in message
    assert "pip install" not in message


@pytest.mark.parametrize("host", ["x86_64", "aarch64"])
def test_the_table_is_torchs_own(host):
    pins = (Path(__file__).parents[3] / "constraints.txt").read_text().splitlines()
    assert f"torch=={builds.TESTED_RELEASE}" in pins
    if not torch.__version__.startswith(builds.TESTED_RELEASE):
        pytest.skip("another release has another table")
    for build in builds.published_builds(host):
        theirs = torch.cuda.PYTORCH_RELEASES_CODE_CC["{}.{}".format(*build.cuda)][host]
        assert set(build.architectures) == {f"sm_{number}" for number in theirs}
        assert builds.TESTED_RELEASE in build.releases


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="would hide the real driver")
def test_a_job_warns_once_on_the_terminal_and_in_its_log(tmp_path, program):
    """The real torch, whether built for the CPU or for a CUDA that is too new for this driver."""
    build_driver(tmp_path, [80, 80], version=12020)
    env = os.environ | {"LD_LIBRARY_PATH": str(tmp_path)}
    env.pop("CUDA_VISIBLE_DEVICES", None)
    job = ["train", "speed", "network=y1", "image_size=32", "batch_size=4", "num_classes=100"]
    job += ["graph=False", "max_steps=2", "device_num_per_node=2", f"output={tmp_path / 'run'}"]
    for text in (program(*job, env=env).stderr, (tmp_path / "run" / "train.log").read_text()):
        assert text.count("RUNNING ON THE CPU") == 1
        assert "+cu126 --extra-index-url" in text
