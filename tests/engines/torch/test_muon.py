"""Muon against torch's own and against float64, and the same update on any number of ranks."""

import math

import numpy as np
import pytest
import torch
from torch import nn

from oneflow_face.config.settings import Settings
from oneflow_face.engines.torch.backbone.muon import MuonParameters, assign_ranks, hidden_matrices
from oneflow_face.engines.torch.backbone.newton_schulz import orthogonalise
from oneflow_face.engines.torch.collectives import Collectives
from oneflow_face.engines.torch.device import Hardware
from oneflow_face.errors import UserError
from oneflow_face.models.build import build_backbone
from oneflow_face.models.spec import ModelSpec

SETTINGS = Settings(optimizer="muon", weight_decay=0.05, muon_lr=0.03, muon_weight_decay=0.2)
ONE, TRUE = torch.ones(()), torch.tensor(True)


def network():
    torch.manual_seed(0)
    layers = nn.Sequential(
        nn.Conv2d(3, 8, 3),
        nn.Conv2d(8, 8, 3, groups=8),
        nn.Conv2d(8, 12, 3),
        nn.Linear(24, 24),
        nn.Linear(24, 24),
        nn.Linear(10, 40),
        nn.BatchNorm1d(40),
    )
    return layers.to(memory_format=torch.channels_last)


class Rank(Collectives):
    """One of several ranks, whose all-reduce is left to the test."""

    def __init__(self, rank, size):
        super().__init__()
        self.rank, self.size = rank, size


def muon_for(module, collectives=None):
    parameters, hardware = dict(module.named_parameters()), Hardware(torch.device("cpu"))
    matrices = hidden_matrices(module)
    return MuonParameters(parameters, matrices, SETTINGS, hardware, collectives or Collectives())


def gradients(module, step):
    random = torch.Generator().manual_seed(step)
    return {name: torch.randn(p.shape, generator=random) for name, p in module.named_parameters()}


def fill(muon, given):
    for slot in muon.slots:
        slot.view(muon.gradient).copy_(given[slot.name])


def distance(found, expected):
    return float((found - expected).norm() / expected.norm())


def by_singular_values(matrix):
    """The iteration changes only the singular values, each by the same polynomial."""
    left, values, right = torch.linalg.svd(matrix.double(), full_matrices=False)
    values = values / values.norm()
    for _ in range(5):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    return left * values @ right


@pytest.mark.parametrize("shape", [(32, 32), (32, 288), (96, 16), (64, 2048)], ids=str)
@pytest.mark.parametrize("rank", [3, 1000])
def test_the_iteration_matches_float64(shape, rank):
    torch.manual_seed(1)
    batch = torch.randn(2, shape[0], rank) @ torch.randn(2, rank, shape[1])
    batch[1] *= 1e-4
    for found, matrix in zip(orthogonalise(batch), batch, strict=True):
        assert distance(found, by_singular_values(matrix)) < 2e-3


def test_a_gradient_of_zero_gives_no_update():
    assert not orthogonalise(torch.zeros(1, 8, 72)).any()


def test_steps_follow_torchs_muon_on_matrices_and_its_adamw_on_the_rest():
    module = network()
    muon, matrices = muon_for(module), hidden_matrices(module)
    assert list(matrices) == ["2.weight", "3.weight", "4.weight", "5.weight"]
    theirs = {
        name: nn.Parameter(p.detach().reshape(matrices.get(name, p.shape)).clone())
        for name, p in network().named_parameters()
    }
    start = {name: p.detach().clone() for name, p in theirs.items()}
    others = [p for name, p in theirs.items() if name not in matrices]
    optimisers = (
        torch.optim.Muon([theirs[n] for n in matrices], lr=0.03, momentum=0.9, weight_decay=0.2),
        torch.optim.AdamW(others, lr=SETTINGS.lr, weight_decay=0.05),
    )
    for step in range(4):
        given = gradients(module, step)
        fill(muon, given)
        muon.step(ONE * SETTINGS.lr, ONE, ONE, TRUE, muon.shared_updates(ONE, ONE))
        for name, parameter in theirs.items():
            parameter.grad = given[name].reshape(parameter.shape)
        for optimiser in optimisers:
            optimiser.step()
    for name, ours in module.named_parameters():
        change = ours.detach().reshape(start[name].shape) - start[name]
        limit = 0.03 if name in matrices else 1e-4  # torch iterates in bf16.
        assert distance(change, theirs[name].detach() - start[name]) < limit, name


@pytest.mark.parametrize("ranks", [2, 3, 7])
def test_the_ranks_shares_add_up_to_the_update_of_one(ranks):
    muons = [muon_for(network(), Rank(rank, ranks)) for rank in range(ranks)]
    alone = muon_for(network())
    for muon in (*muons, alone):
        fill(muon, gradients(network(), 0))
    shares = torch.stack([muon.shared_updates(ONE, ONE) for muon in muons])
    assert (shares != 0).sum(0).max() == 1
    assert shares.any(1).sum() == min(ranks, 4)
    torch.testing.assert_close(shares.sum(0), alone.shared_updates(ONE, ONE), rtol=0, atol=1e-5)


@pytest.mark.parametrize("seed", range(20))
def test_no_rank_gets_more_than_its_share_and_one_matrix(seed):
    random = np.random.default_rng(seed)
    costs, ranks = random.integers(1, 1000, random.integers(1, 60)), int(random.integers(1, 12))
    loads = np.bincount(assign_ranks(costs.tolist(), ranks), costs, minlength=ranks)
    assert len(loads) == ranks
    assert loads.max() - loads.min() <= costs.max()


@pytest.mark.parametrize("name", ["r18", "mbf", "slim", "vit_t", "inception_v3"])
def test_muon_takes_most_of_every_family_but_not_its_first_layer(name):
    with torch.device("meta"):
        module = build_backbone(ModelSpec(name))
    matrices, parameters = hidden_matrices(module), dict(module.named_parameters())
    assert not any(parameters[key].shape[1] <= 3 for key in matrices)
    assert sum(map(math.prod, matrices.values())) > 0.85 * sum(
        map(torch.numel, parameters.values())
    )


def test_a_network_without_matrices_is_refused():
    with pytest.raises(UserError, match="Set optimizer=adamw"):
        muon_for(nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8)))
