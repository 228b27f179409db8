import json
import math

import numpy as np
import pytest
import torch

from oneflow_face.distributed.shard import sample_rows
from oneflow_face.engines.tiling import Tiling
from oneflow_face.engines.torch.device import Hardware
from oneflow_face.engines.torch.head.margin import Margin
from oneflow_face.engines.torch.head.rounding import noise, round_to_bf16
from oneflow_face.engines.torch.optimisers import SGD, AdamW
from tests.engines.torch.head.heads import (
    MARGINS,
    distance,
    errors,
    make_head,
    problem,
    rows_of,
    take_step,
)
from tests.engines.torch.head.reference import reference, reference_loss

CPU = torch.device("cpu")


@pytest.mark.parametrize("name", ["nsoftmax", "arcface", "cosface", "combined"])
def test_loss_and_gradients_are_those_of_oneflows_operators(shared_data, name):
    given = json.loads((shared_data / "expected" / "margin_softmax.json").read_text())
    case = given["cases"][name]
    embeddings, centres, labels = (
        torch.tensor(given[key]) for key in ("embeddings", "centres", "labels")
    )
    margin = Margin(given["scale"], *case["margins"])
    expected = [
        torch.tensor(case[key], dtype=torch.float64)
        for key in ("loss", "embedding_grad", "centre_grad")
    ]
    head = make_head(centres, margin)
    found = *take_step(head, embeddings, labels), rows_of(head)["velocity"]
    exact = reference(embeddings, centres, labels, margin)
    for ours, in_float64, theirs in zip(found, exact, expected, strict=True):
        assert distance(in_float64, theirs) < 1e-6
        assert distance(ours, theirs) < 1e-5


@pytest.mark.parametrize("rate", [1.0, 0.3, 0.001])
@pytest.mark.parametrize("name", MARGINS)
def test_every_loss_matches_the_float64_reference(name, rate):
    assert max(errors(name, rate)) < 2e-5


@pytest.mark.parametrize(("dtype", "budget"), [(torch.bfloat16, 0.03), (torch.float16, 0.004)])
def test_half_precision_stays_within_its_error_budget(dtype, budget):
    assert max(errors("arcface", hardware=Hardware(CPU, dtype))) < budget


def test_recomputing_the_exponentials_changes_no_bit():
    embeddings, centres, labels = problem(Margin())
    heads = [make_head(centres, Margin(), tiling=Tiling(64, kept)) for kept in (0, 100)]
    for head in heads:
        take_step(head, embeddings, labels)
    assert torch.equal(heads[0].centres, heads[1].centres)


def test_the_references_gradient_is_the_true_one_on_both_sides_of_pi():
    embeddings, centres, labels = problem(Margin(), classes=7, width=5, batch=4)
    cosines = torch.cosine_similarity(embeddings, centres[labels])
    assert cosines.min() < math.cos(math.pi - 0.5) < cosines.max()
    leaves = [tensor.double().requires_grad_() for tensor in (embeddings, centres)]
    assert torch.autograd.gradcheck(lambda *x: reference_loss(*x, labels, Margin(s=4)), leaves)


@pytest.mark.parametrize("name", ["arcface", "cosface", "combined", "all three"])
def test_a_margin_never_raises_the_target_and_never_rewards_a_wider_angle(name):
    cosines = torch.linspace(-1, 1, 2001, dtype=torch.float64)
    values, slopes = MARGINS[name].apply(cosines, torch.zeros(()), torch.ones(()))
    assert (values <= cosines).all()
    assert (values.diff() >= 0).all()
    assert values.diff().max() < 0.05
    assert (slopes >= 0).all()


def test_the_margin_warms_up_from_none():
    embeddings, centres, labels = problem(Margin())
    for share, margin in ((0, Margin(m2=0)), (0.5, Margin(m2=0.15, m3=0.1))):
        loss, _ = take_step(
            make_head(centres, MARGINS["combined"]), embeddings, labels, share=share
        )
        assert distance(loss, reference(embeddings, centres, labels, margin)[0]) < 1e-5


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", ["arcface", "all three", "adaface"])
def test_all_is_finite_at_cosines_of_one_and_minus_one_and_at_zero(name, dtype):
    _, centres, _ = problem(Margin())
    embeddings = torch.stack([centres[0], -centres[1], torch.zeros(123)])
    head = make_head(centres, MARGINS[name], hardware=Hardware(CPU, dtype))
    loss, gradient = take_step(head, embeddings, torch.arange(3), lr=0.1)
    assert all(tensor.isfinite().all() for tensor in (loss, gradient, head.centres))


@pytest.mark.parametrize("storage", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("optimiser", [SGD(), SGD(decoupled=True), AdamW()])
def test_only_the_sampled_rows_change(optimiser, storage):
    embeddings, centres, labels = problem(Margin(), classes=100)
    head = make_head(centres, Margin(), optimiser=optimiser, storage=storage)
    for step in range(1, 6):
        before = {name: rows.clone() for name, rows in rows_of(head).items()}
        rows, _ = sample_rows(head.shard, labels.numpy(), 0.2, 0, step)
        take_step(head, embeddings, labels, rows=rows, lr=0.1, seed=step)
        for name, now in rows_of(head).items():
            changed = np.flatnonzero((now != before[name]).any(1))
            assert set(changed) <= set(rows)
            assert name == "centres" or len(changed) > len(rows) / 2
    assert not head.centres[-1].any()


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (SGD(0.9, 0.01), lambda rows: torch.optim.SGD(rows, 0.01, 0.9, weight_decay=0.01)),
        (AdamW(eps=1e-4), lambda rows: torch.optim.AdamW(rows, 0.01, eps=1e-4, weight_decay=0.1)),
    ],
)
def test_each_row_follows_torchs_optimiser_over_the_steps_that_sample_it(ours, theirs):
    embeddings, centres, labels = problem(Margin(), classes=40, width=16)
    head = make_head(centres, Margin(s=8), optimiser=ours)
    separate = [row.double().requires_grad_() for row in centres]
    optimiser = theirs(separate)
    for step in range(1, 6):
        rows, _ = sample_rows(head.shard, labels.numpy(), 0.5, 0, step)
        take_step(head, embeddings, labels, rows=rows, lr=0.01)
        whole = torch.stack(separate).detach()
        gradient = reference(embeddings, whole, labels, Margin(s=8), classes=rows)[2]
        for row, parameter in enumerate(separate):
            parameter.grad = gradient[row] if row in rows else None
        optimiser.step()
    moved = torch.stack(separate).detach() - centres
    assert distance(rows_of(head)["centres"] - centres, moved) < 1e-4


def test_decoupled_decay_bypasses_a_velocity_that_includes_the_rate():
    weights, state = torch.tensor(2.0), {"velocity": torch.tensor(0.5)}
    new, state = SGD(0.9, 0.01, True).update(weights, state, torch.tensor(3.0), torch.tensor(0.1))
    assert state["velocity"] == pytest.approx(0.9 * 0.5 + 0.1 * 3)
    assert new == pytest.approx(2 - 0.75 - 0.1 * 0.01 * 2)


def test_adaface_tracks_the_norms_and_ignores_a_bad_step():
    embeddings, centres, labels = problem(Margin())
    head, norms = make_head(centres, MARGINS["adaface"]), embeddings.norm(dim=1)
    for factor in (1, math.nan, 2):
        take_step(head, embeddings * factor, labels)
    expected = 1.01 * torch.stack([norms.mean(), norms.std(correction=0)])
    assert torch.allclose(head.quality.statistics, expected)


def test_adafaces_statistics_leave_out_unreadable_images():
    embeddings, centres, labels = problem(Margin())
    head, weights = make_head(centres, MARGINS["adaface"]), torch.ones(len(labels))
    take_step(head, embeddings, labels, weights=0 * weights)
    embeddings[:3], weights[:3] = 100, 0
    take_step(head, embeddings, labels, weights=weights)
    norms = embeddings[3:].double().norm(dim=1)
    expected = [float(norms.mean()), float(norms.std(correction=0))]
    assert head.quality.statistics.tolist() == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("kind", [torch.int32, torch.int64])
def test_the_rounding_noise_is_a_32_bit_hash_of_the_seed_the_row_and_the_column(monkeypatch, kind):
    arange = torch.arange  # The columns' type differs between a CPU and a GPU.
    monkeypatch.setattr(torch, "arange", lambda count, **_: arange(count, dtype=kind))

    def wrap(number):
        return (number + 2**31) % 2**32 - 2**31

    def hashed(row, column, seed):
        bits = wrap((row * 0x2C1B3C6D + seed) * 0x297A2D39 + column)
        bits = wrap((bits ^ bits >> 15) * 0x45D9F3B)
        bits = wrap((bits ^ bits >> 13) * 0x27D4EB2F)
        return bits ^ bits >> 16

    # With this seed, the sum for row 0 passes 2^31 at its third column.
    rows, seed = [0, 1, 5_000_000, 2**31 - 1], wrap((2**31 - 2) * pow(0x297A2D39, -1, 2**32))
    found = noise(torch.tensor(rows).int(), 5, torch.tensor(seed).int())
    assert found.tolist() == [[hashed(row, column, seed) for column in range(5)] for row in rows]


@pytest.mark.parametrize("value", [1.0003, -0.01234, 1 + 2**-8])
def test_stochastic_rounding_picks_a_neighbour_without_bias(value):
    values, rows = torch.full((64, 64), value), torch.arange(64)
    seeds = torch.arange(256, dtype=torch.int32)
    rounded = torch.stack([round_to_bf16(values, noise(rows, 64, seed)) for seed in seeds]).double()
    low, high = rounded.unique()
    assert low < value < high
    assert abs(rounded.mean() - value) < (high - low) * 0.002
    # Each value on its own is unbiased over time, too.
    assert (rounded.mean(0) - value).abs().max() < (high - low) * 0.16
