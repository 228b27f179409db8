"""One global batch gives the same step on any number of ranks, in any layout."""

from functools import cache
from pathlib import Path

import pytest
import torch

from oneflow_face.config.settings import Settings
from oneflow_face.launch.launcher import run_job
from tests.engines.torch.head.heads import MARGINS
from tests.engines.torch.jobs import compare

# Relative distance of the velocities, which magnify any difference, and of the weights.
TOLERANCE = 1e-3
# Rounding alone gives 3e-5, and one activation that it carries across a PReLU's kink 5e-3.
MUON_TOLERANCE = 2e-2
LAYOUTS = {
    "split": {},
    "replicated": {"model_parallel": False},
    "accumulated": {"gradient_acc": 2},
    "synchronised BatchNorm": {"sync_bn": True},
}
COMPILED = {name: LAYOUTS[name] | {"graph": True} for name in ("split", "replicated")}


@pytest.fixture(autouse=True)
def importable_jobs(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[3]))


def launch(ranks, device="cpu", **arguments):
    settings = Settings(device_num_per_node=ranks, device=device)
    return run_job(compare, settings, arguments)


@cache
def eager(ranks):
    narrow = {"bf16 all-reduce": {"allreduce_precision": "bf16"}}
    return launch(ranks, layouts=LAYOUTS | narrow, muon={}, heads=ranks == 3)


@pytest.mark.xdist_group("ranks")
class TestEager:
    @pytest.mark.parametrize("layout", LAYOUTS)
    @pytest.mark.parametrize("ranks", [2, 3])
    def test_ranks_give_the_weights_of_one(self, ranks, layout):
        assert eager(ranks)[layout] < TOLERANCE

    @pytest.mark.parametrize("ranks", [2, 3])
    def test_ranks_share_muons_work_and_move_as_one(self, ranks):
        assert eager(ranks)["Muon"] < MUON_TOLERANCE

    def test_gradients_can_travel_in_bf16(self):
        assert eager(2)["split"] < eager(2)["bf16 all-reduce"] < 0.02

    @pytest.mark.parametrize("name", [*MARGINS, "module", "accuracy"])
    def test_three_uneven_shards_match_the_float64_reference(self, name):
        assert eager(3)[name] < 2e-5

    def test_the_fusion_settings_bound_every_all_reduce_from_the_first_step(self):
        counted = eager(3)["all-reduces"]
        by_size, by_count = counted["0.1 1000"], counted["16 7"]
        for first, second in (by_size, by_count):
            assert first == second
            assert sum(tensors for _, tensors, _ in first) == counted["tensors"]
            assert all(during_backward for _, _, during_backward in first)
        assert all(size <= 0.1 * 2**20 or tensors == 1 for size, tensors, _ in by_size[0])
        assert max(tensors for _, tensors, _ in by_size[0]) > 1
        assert len(by_count[0]) == -(-counted["tensors"] // 7)
        assert max(tensors for _, tensors, _ in by_count[0]) == 7


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_compiled_ranks_give_the_weights_of_one_eager_rank(ranks):
    found = launch(ranks, layouts=COMPILED)
    assert max(found[name] for name in COMPILED) < TOLERANCE


@pytest.mark.slow
def test_compiled_muon_on_two_ranks_moves_as_one_eager_rank():
    assert launch(2, layouts={}, muon={"graph": True})["Muon"] < MUON_TOLERANCE


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_two_gpus_over_nccl_give_the_weights_of_one_cpu(monkeypatch):
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")
    found = launch(2, "cuda", layouts=LAYOUTS, muon={})
    assert found["Muon"] < MUON_TOLERANCE
    assert max(found[name] for name in LAYOUTS) < 10 * TOLERANCE
