import re
import sys
from pathlib import Path

import pytest

from oneflow_face import engines
from oneflow_face.config.settings import Settings
from oneflow_face.distributed.context import RankContext
from oneflow_face.engines.oneflow import runtime, support
from oneflow_face.errors import UserError


@pytest.mark.parametrize(
    "given",
    [
        {"head_storage": "bf16"},
        {"precision": "bf16"},
        {"precision": "fp16", "graph": False},
        {"precision": "fp16", "device": "cpu"},
        {"allreduce_precision": "bf16"},
        {"cuda_graphs": True},
        {"profile_start": 3},
        {"loss": "adaface"},
        {"network": "vit_t"},
        {"optimizer": "adamw"},
        {"optimizer": "muon"},
    ],
)
def test_a_setting_that_cannot_be_honoured_is_refused_by_name(given):
    with pytest.raises(UserError, match=next(iter(given))):
        support.check_settings(Settings(engine="oneflow", **given))


REFUSED = {
    *("sync_bn", "activation_checkpointing", "optimizer", "gradient_acc"),
    *("sub_centres", "interclass_filtering_threshold", "head_storage"),
    *("allreduce_precision", "cudnn_enabled", "cudnn_benchmark", "profile_start"),
    *("teacher", "head_optimizer", "freeze_kept_centres", "refresh_bn"),
}


def test_every_key_is_classified():
    advice = "list a new key in support.ALLOWED if the engine honours it, and else in REFUSED"
    assert set(Settings.model_fields) ^ support.ALLOWED == REFUSED, advice


def test_the_torch_engine_reads_no_key_of_the_sections_that_are_allowed_whole():
    files = Path(engines.__file__).with_name("torch").rglob("*.py")
    read = {key for file in files for key in re.findall(r"settings\.(\w+)", file.read_text())}
    assert "sync_bn" in read
    assert not [key for each in support.SHARED_SECTIONS for key in each.model_fields if key in read]


def test_a_new_key_is_refused_once_it_is_set():
    class Newer(Settings):
        label_smoothing: float = 0

    support.check_settings(Newer())
    with pytest.raises(UserError, match=r"label_smoothing=0\.1"):
        support.check_settings(Newer(label_smoothing=0.1))


@pytest.mark.parametrize(
    ("gpus", "device", "chosen"),
    [([], "auto", "cpu"), ([7, 8], "auto", "cuda"), ([9, 9], "cpu", "cpu")],
)
def test_the_device_follows_the_gpus(monkeypatch, gpus, device, chosen):
    monkeypatch.setattr(support, "gpu_generations", lambda: gpus)
    assert support.choose_device(Settings(device=device), 1) == chosen


@pytest.mark.parametrize(
    ("gpus", "device", "message"),
    [([], "cuda", "0 are visible"), ([8], "auto", "1 are visible"), ([9, 9], "auto", r"9\.x")],
)
def test_a_missing_or_too_new_gpu_is_refused(monkeypatch, gpus, device, message):
    monkeypatch.setattr(support, "gpu_generations", lambda: gpus)
    with pytest.raises(UserError, match=message):
        support.choose_device(Settings(device=device), 1)


def test_a_missing_oneflow_gives_the_command_that_fixes_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "oneflow", None)
    monkeypatch.setenv("GLOG_minloglevel", "3")
    with pytest.raises(UserError, match=r"\./run\.sh setup-oneflow"):
        runtime.start_oneflow(Settings(), RankContext())


def test_switches_that_need_a_graph_are_named_without_one():
    given = {"nccl_fusion_max_ops": 3, "enable_fuse_add_to_output": False}
    assert support.idle_settings(Settings(graph=False, **given)) == list(given)
    assert support.idle_settings(Settings(**given)) == []
