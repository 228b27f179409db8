import subprocess
import sys

import pytest
import torch
from torch.overrides import TorchFunctionMode

from oneflow_face.engines.torch.builds import Mismatch
from oneflow_face.inference import tile_device
from oneflow_face.inference.tile_device import HOST, open_tile_device
from oneflow_face.inference.torch_device import TorchDevice


@pytest.fixture
def two_gpus(monkeypatch):
    monkeypatch.setattr(tile_device, "visible_gpus", lambda: ["first", "second"])
    monkeypatch.setattr(tile_device, "find_mismatch", lambda count: None)


def test_each_rank_takes_its_gpu_unless_the_cpu_is_asked_for(two_gpus):
    chosen = [str(open_tile_device("auto", rank)._device) for rank in range(3)]
    assert chosen == ["cuda:0", "cuda:1", "cuda:0"]
    assert open_tile_device("cpu") is HOST


def test_a_gpu_that_torch_cannot_use_is_named_with_the_remedy(two_gpus, monkeypatch):
    warnings = []
    monkeypatch.setattr(tile_device, "find_mismatch", lambda count: Mismatch("Install X."))
    monkeypatch.setattr(tile_device.log, "warning", lambda *parts: warnings.append(parts[-1]))
    assert open_tile_device("auto") is HOST
    assert warnings == ["Install X."]


def test_evaluation_loads_no_framework_without_a_gpu():
    program = (
        "import sys, oneflow_face.evaluation.job, oneflow_face.inference.tile_device as module\n"
        "module.visible_gpus = list\n"
        "assert module.open_tile_device('auto') is module.HOST and 'torch' not in sys.modules"
    )
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


@pytest.fixture
def matmul():
    switches = torch.backends.cuda.matmul
    before = switches.allow_tf32
    yield switches
    switches.allow_tf32 = before


@pytest.mark.parametrize("allowed", [True, False])
def test_the_product_never_uses_tf32_and_leaves_trainings_choice(matmul, allowed):
    seen = set()

    class Watch(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function.__name__ == "matmul":
                seen.add((matmul.allow_tf32, matmul.fp32_precision))
            return function(*args, **kwargs or {})

    matmul.allow_tf32 = allowed
    rows = torch.ones(2, 3, dtype=torch.float16)
    with Watch():
        product = TorchDevice("cpu").product(rows, rows)
    assert seen == {(False, "ieee")}
    assert (matmul.allow_tf32, product.dtype) == (allowed, torch.float32)
