import time

import numpy as np
import pytest
import torch

from oneflow_face.engines.interface import Rates
from oneflow_face.engines.torch.device import Hardware
from tests.engines.torch.engines import RATES, Rig, gap
from tests.engines.torch.head.heads import MARGINS, errors

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
]


@pytest.fixture(autouse=True)
def true_fp32(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", False)


@pytest.mark.parametrize("name", MARGINS)
def test_every_loss_matches_the_float64_reference(name):
    assert max(errors(name, 0.3, hardware=Hardware(torch.device("cuda")))) < 1e-4


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_compiled_half_precision_tiles_stay_within_budget(dtype):
    assert max(errors("arcface", hardware=Hardware(torch.device("cuda"), dtype, True))) < 0.03


@pytest.mark.parametrize(
    ("mode", "path"),
    [
        ({}, "eager"),
        ({"graph": True, "cuda_graphs": False}, "graph mode"),
        ({"graph": True, "cuda_graphs": True}, "CUDA graphs"),
    ],
)
@pytest.mark.parametrize("optimizer", ["sgd", "muon"])
def test_steps_match_the_cpus(mode, path, optimizer):
    plain = {"freeze_bn": True, "optimizer": optimizer}
    cpu, gpu = (
        Rig(**plain | options).settle_statistics().train(4, Rates(1e-6, 1e-3))
        for options in ({}, {"on": "cuda", **mode})
    )
    assert gpu.engine.description.endswith(path)
    assert gap(gpu.state(), cpu.state(), "velocity") < 1e-2


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_a_step_never_waits_for_the_device(precision):
    rig = Rig(on="cuda", precision=precision, sample_rate=0.5, head_storage="bf16").train(1)
    torch.cuda.set_sync_debug_mode("error")
    try:
        rig.train(12, RATES)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert np.isfinite(rig.engine.read_stats().loss)


def test_a_busy_gpu_counts_no_wait_for_data_and_an_idle_one_counts_it_all():
    wait = Rig(on="cuda").engine.data_wait
    for cycles, least, most in [(4 * 10**9, 0, 0.01), (0, 0.09, 10)]:
        torch.cuda._sleep(cycles)
        with wait.measuring():
            time.sleep(0.1)
        assert least <= wait.seconds() <= most
