"""What the host launches one by one in a compiled step, read from a profiler trace."""

from collections import Counter

import pytest
import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

from oneflow_face.engines.torch.collectives import Collectives
from tests.engines.torch.engines import RATES, Rig

pytestmark = pytest.mark.slow
REGION = "## Call CompiledFxGraph"


@pytest.fixture
def two_ranks():
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    yield Collectives(dist.group.WORLD)
    dist.destroy_process_group()


def launches(events):
    """Compiled regions, and the operators that are inside neither a region nor another."""

    def kind(event):
        if event.name.startswith(REGION):
            return REGION
        return event.name if event.name.startswith(("aten::", "c10d::")) else None

    def nested(event):
        return event.cpu_parent and (kind(event.cpu_parent) or nested(event.cpu_parent))

    counts = Counter(kind(event) for event in events if kind(event) and not nested(event))
    return counts.pop(REGION), counts


def test_an_r50_step_on_two_ranks_is_at_most_64_regions_and_60_operators(two_ranks):
    recipe = {"network": "r50", "net_blocks": (3, 4, 14, 3), "embedding_size": 512}
    rig = Rig(two_ranks, graph=True, image_size=32, clip_grad_norm=5, sample_rate=0.9, **recipe)
    assert rig.engine.description.endswith("graph mode")
    (batch,) = rig.batches(1)
    with torch.compiler.set_stance("fail_on_recompile"), torch.profiler.profile() as profile:
        rig.engine.step(batch, RATES)
    regions, operators = launches(profile.events())
    assert 54 < regions <= 64
    assert operators.total() <= 60, operators
    assert operators["c10d::allreduce_"] >= 10
