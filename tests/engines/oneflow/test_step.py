"""The real OneFlow's step, beside the torch engine's from the same start and batches."""

import functools

import numpy as np
import pytest

# One worker takes them all, or each would compute the same results.
pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("oneflow_steps")]

TOLERANCE = 1e-3  # A share of how far five steps move a group of tensors.
LOSS_TOLERANCE = 1e-4


def case(margin_steps=1, spoilt=(), **settings):
    return {"settings": settings, "margin_steps": margin_steps, "spoilt": spoilt}


SAMPLED = {"partial_fc": True, "sample_rate": 0.4}
SCARCE = {"partial_fc": True, "sample_rate": 0.02}  # Fewer rows than a batch has positives.
COMBINED = {"loss": "combined", "loss_m1": 1.5, "loss_m2": 0.8, "loss_m3": 0.2}  # Passes pi.
COSFACE = {"loss": "cosface", "loss_m2": 0, "loss_m3": 0.4}
EVERYWHERE = {
    "replicated": case(model_parallel=False, **COSFACE),
    "split": case(clip_grad_norm=5),
    "sampled": case(spoilt=[3], weight_decay_mode="decoupled", **SAMPLED, **COMBINED),
}
CASES = {
    1: EVERYWHERE
    | {
        "softmax": case(graph=False, loss="softmax"),
        "straight": case(graph=False, margin_gradient="straight", momentum=0, **COMBINED),
    },
    2: EVERYWHERE
    | {
        "eager": case(graph=False, spoilt=[3], margin_steps=3, **SCARCE, **COMBINED),
        "eager replicated": case(graph=False, model_parallel=False),
        "fine-tuning": case(freeze_backbone_steps=2, margin_steps=3, freeze_bn=True, **SCARCE),
    },
}
DROPOUT = {"dropout": case(dropout=0.4), "eager dropout": case(dropout=0.4, graph=False)}
PAIRS = [(size, name) for size, cases in CASES.items() for name in cases]


@pytest.fixture(scope="module")
def results(take_steps):
    @functools.cache
    def of(engine, size):
        more = DROPOUT if (engine, size) == ("oneflow", 2) else {}
        return take_steps(engine, size, CASES[size] | more)

    return of


def group_of(key):
    kinds = ("running_mean", "running_var", "num_batches_tracked", "velocity.")
    return next((kind for kind in kinds if kind in key), "weights" if "." in key else key)


def differences(found, expected):
    """By group: the distance between the last states, and that from the first state."""
    squares = {}
    for key, start in expected[0].items():
        if not key.startswith("torch."):
            pair = [np.square(other - expected[-1][key]).sum() for other in (found[-1][key], start)]
            squares[group_of(key)] = np.add(squares.get(group_of(key), 0), pair)
    return {group: np.sqrt(pair) for group, pair in squares.items()}


@pytest.mark.parametrize(("size", "name"), PAIRS)
def test_five_steps_agree_with_the_torch_engine(results, size, name):
    for ours, theirs in zip(results("oneflow", size), results("torch", size), strict=True):
        found, expected = ours[name], theirs[name]
        for a, b in zip(found["tallies"], expected["tallies"], strict=True):
            assert a.loss == (b.loss and pytest.approx(b.loss, rel=LOSS_TOLERANCE))
            assert a.grad_norm == (b.grad_norm and pytest.approx(b.grad_norm, rel=TOLERANCE))
            assert a.accuracy == (b.accuracy and pytest.approx(b.accuracy))
            assert (a.skipped, a.skipped_in_a_row) == (b.skipped, b.skipped_in_a_row)
        for group, (error, change) in differences(found["states"], expected["states"]).items():
            assert error <= TOLERANCE * change, group
        largest = np.abs(expected["embeddings"]).max()
        np.testing.assert_allclose(
            found["embeddings"], expected["embeddings"], atol=TOLERANCE * largest
        )


@pytest.mark.parametrize("name", ["sampled", "eager"])
def test_only_sampled_rows_change(results, name):
    for rank in results("oneflow", 2):
        states, rows = rank[name]["states"], rank[name]["rows"]
        for key in ("centres", "velocity"):
            changed = (states[5][key] != states[4][key]).any(axis=1)
            np.testing.assert_array_equal(np.flatnonzero(changed), rows[4])


@pytest.mark.parametrize("name", ["sampled", "eager"])
def test_a_step_that_is_not_finite_on_one_rank_changes_nothing_on_any(results, name):
    for rank in results("oneflow", 2):
        np.testing.assert_equal(rank[name]["states"][3], rank[name]["states"][2])
        assert [stats.skipped for stats in rank[name]["tallies"]] == [0, 0, 1, 0, 0]


def test_statistics_are_each_ranks_own_until_shared(results):
    first, second = (rank["split"] for rank in results("oneflow", 2))
    for key, array in first["states"][-1].items():
        if "." in key:
            assert np.array_equal(array, second["states"][-1][key]) != ("running_" in key), key
    np.testing.assert_array_equal(first["embeddings"], second["embeddings"])


def test_dropout_depends_only_on_seed_step_and_rank(results):
    losses = {
        name: [stats.loss for stats in result["tallies"]]
        for name, result in results("oneflow", 2)[0].items()
    }
    assert losses["dropout"] == pytest.approx(losses["eager dropout"], rel=LOSS_TOLERANCE)
    assert losses["dropout"][0] != pytest.approx(losses["split"][0], rel=LOSS_TOLERANCE)
