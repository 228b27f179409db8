import pytest

from oneflow_face.config.settings import Settings
from oneflow_face.training.memory.check import remedies
from oneflow_face.training.memory.plan import MemoryPlan


def plan_for(**settings):
    return MemoryPlan(Settings(**settings), 10_000_000, 0, "cuda", 2, None)


@pytest.mark.parametrize("ranks", [2, 11, 37, 300])
def test_the_fewest_ranks_that_fit_are_advised(ranks):
    memory = plan_for(num_nodes=ranks, node_ips=("node",) * ranks).total
    assert any(f"over {ranks} ranks" in line for line in remedies(plan_for(), memory))


def test_a_change_that_another_setting_rules_out_is_passed_over():
    assert "head_storage=bf16" in next(remedies(plan_for(cuda_graphs=True), 1 << 30))
