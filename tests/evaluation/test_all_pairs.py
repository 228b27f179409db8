import json
import tracemalloc
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from sklearn.metrics import roc_curve

from oneflow_face.data.datasets.images import Images
from oneflow_face.data.images.file import ImageError
from oneflow_face.distributed.context import RankContext
from oneflow_face.errors import UserError
from oneflow_face.evaluation import tiles
from oneflow_face.evaluation.interface import EvalModel, SetOptions
from oneflow_face.evaluation.protocols import all_pairs
from oneflow_face.evaluation.protocols.all_pairs import open_all_pairs
from oneflow_face.evaluation.stats import sampler
from oneflow_face.evaluation.stats.groups import GroupTable, groups_json
from oneflow_face.evaluation.stats.trials import Trials
from oneflow_face.inference.tile_device import NumpyDevice


class Numbered(Images):
    """An image is one pixel, which spells its row."""

    kind, path = "list", Path("people")

    def __init__(self, labels, broken=()):
        self.labels, self.broken = np.asarray(labels), broken

    def load(self, row, out):
        if row in self.broken:
            raise ImageError("it is cut short")
        out[...] = row % 256, row // 256, 0
        return False


def model_of(features, context=None, gallery=None, device=None):
    def embed(pixels):
        return features[pixels[:, 0, 0] @ np.array([1, 256, 0])].astype(np.float32)

    context = context or RankContext()
    old = None if gallery is None else model_of(gallery, context)
    return EvalModel(embed, context, 1, 50, gallery=old, device=device or NumpyDevice(32))


def made_up(count=230, people=37, seed=0):
    """Shuffled people of very different sizes, of whom one fills more than a tile."""
    random = np.random.default_rng(seed)
    labels = random.permutation(np.append(random.integers(people, size=count - 45), [9] * 45))
    return labels, random.normal(size=(people, 12))[labels] + 0.7 * random.normal(size=(count, 12))


def every_pair(labels, features, gallery=None):
    first, second = (
        each / np.linalg.norm(each, axis=1, keepdims=True)
        for each in (features if gallery is None else gallery, features)
    )
    pairs = np.tri(len(labels), k=-1) if gallery is None else 1 - np.eye(len(labels))
    return (first @ second.T)[pairs > 0], (labels[:, None] == labels)[pairs > 0]


def assert_equals_reference(details, cosines, same):
    far, tar, _ = roc_curve(same, cosines, drop_intermediate=False)
    assert (details["matches"], details["non_matches"]) == (same.sum(), (~same).sum())
    assert details["eer"] == pytest.approx(np.interp(1, far + tar, far), abs=1e-12)
    for target, point in details["operating_points"].items():
        assert details[f"tar_at_far_{target}"] == tar[far <= float(target)].max()
        allowed = int(float(target) * (~same).sum())
        assert point["threshold"] == pytest.approx(np.sort(cosines[~same])[-allowed - 1], abs=1e-6)


@pytest.fixture(autouse=True)
def small_sample(monkeypatch):
    monkeypatch.setattr(sampler, "KEPT", 500)
    monkeypatch.setattr(all_pairs, "_ROUND_IMAGES", 100)


@pytest.mark.parametrize("two_models", [False, True])
def test_figures_equal_scikit_learns_and_intervals_do_not_depend_on_the_ranks(
    on_ranks, device_with, two_models
):
    (labels, features), device = made_up(), device_with(32)
    old = features + np.random.default_rng(1).normal(0, 0.3, features.shape) if two_models else None
    opened = open_all_pairs("people", Numbered(labels), SetOptions())
    one, three = (
        on_ranks(ranks, lambda context: opened.score(model_of(features, context, old, device)))[0]
        for ranks in (1, 3)
    )
    assert list(one.details()["operating_points"]) == ["0.0001", "0.001", "0.01", "0.1"]
    assert_equals_reference(one.details(), *every_pair(labels, features, old))
    assert three.points == one.points
    for ours, theirs in zip(one.figures(), three.figures(), strict=True):
        assert theirs.estimate.interval() == ours.estimate.interval()


def test_the_hardest_pairs_are_the_true_ones_with_their_own_images(device_with):
    labels, features = made_up()
    model = model_of(features, device=device_with(32))
    trials = open_all_pairs("", Numbered(labels), SetOptions()).score(model).trials
    cosines, same = every_pair(labels, features)
    unit = features / np.linalg.norm(features, axis=1, keepdims=True)
    hardest = np.sort(cosines[same]), np.sort(cosines[~same])[::-1]
    for kind, expected in zip((trials.matches, trials.non_matches), hardest, strict=True):
        assert kind.hardest(500)[2] == pytest.approx(expected[:500], abs=1e-6)
        first, second = kind.rows
        assert (unit[first] * unit[second]).sum(axis=1) == pytest.approx(kind.cosines, abs=1e-6)
        assert np.array_equal(kind.people, labels[np.array(kind.rows)])
        assert kind.histogram(np.linspace(-1, 1, 9)).sum() == len(expected)


def test_intervals_from_the_sample_are_near_those_from_every_pair(monkeypatch, device_with):
    labels, features = made_up()
    monkeypatch.setattr(sampler, "KEPT", 4000)
    model = model_of(features, device=device_with(32))
    sampled = open_all_pairs("", Numbered(labels), SetOptions()).score(model).trials
    monkeypatch.setattr(sampler, "KEPT", 1 << 20)
    rows = np.tril_indices(len(labels), -1)
    whole = Trials.listed(*every_pair(labels, features), rows, tuple(labels[np.array(rows)]))
    assert len(sampled.non_matches.cosines) < len(whole.non_matches.cosines) / 3
    for figure in (lambda t: t.tar_at(0.1), lambda t: t.far(0.2), lambda t: t.eer()):
        assert figure(sampled).margins == pytest.approx(figure(whole).margins, rel=0.2)


def test_ranks_on_different_devices_agree_on_the_tiles(on_ranks, device_with):
    labels, features = made_up()
    opened = open_all_pairs("", Numbered(labels), SetOptions())
    devices = device_with(64), NumpyDevice(32)

    def score(context):
        return opened.score(model_of(features, context, device=devices[context.rank]))

    assert_equals_reference(on_ranks(2, score)[0].details(), *every_pair(labels, features))


def test_only_a_small_share_of_the_scores_leaves_the_device(monkeypatch, device_with):
    monkeypatch.setattr(tiles, "_STEPS", 1 << 10)
    features, device = np.random.default_rng(0).normal(size=(2400, 12)), device_with(128)
    sizes, fetch = [], device.fetch
    device.fetch = lambda array: sizes.append(np.prod(array.shape)) or fetch(array)
    opened = open_all_pairs("", Numbered(np.arange(2400) % 600), SetOptions())
    pairs = opened.score(model_of(features, device=device)).details()["pairs"]
    assert 0 < sum(sizes) < pairs / 20


def test_a_floor_that_was_set_too_high_is_noticed(monkeypatch):
    monkeypatch.setattr(tiles, "_PILOT_MARGIN", -12)
    labels, features = made_up()
    score = open_all_pairs("", Numbered(labels), SetOptions()).score(model_of(features))
    assert_equals_reference(score.details(), *every_pair(labels, features))


@pytest.mark.parametrize("value", [0, 1, np.nan])
def test_equal_scores_are_all_rejected_and_do_not_pile_up(value):
    labels, features = made_up()
    opened = open_all_pairs("", Numbered(labels), SetOptions())
    score = opened.score(model_of(np.full_like(features, value)))
    assert (score.summary()["tar_at_far_0.1"], score.summary()["eer"]) == (0, 0.5)
    assert len(score.trials.non_matches.cosines) < 2 * sampler.KEPT
    json.dumps([each.estimate.interval() for each in score.figures()], allow_nan=False)


def test_unreadable_images_are_left_out_and_listed(on_ranks, warnings_logged):
    labels, features = made_up()
    opened = open_all_pairs("people", Numbered(labels, broken=(3, 200)), SetOptions())
    details = on_ranks(2, lambda context: opened.score(model_of(features, context)))[0].details()
    kept = np.delete(np.arange(len(labels)), [3, 200])
    assert_equals_reference(details, *every_pair(labels[kept], features[kept]))
    assert details["left_out"] == [f"people, image {row}: it is cut short" for row in (3, 200)]
    assert "2 images are left out" in warnings_logged()


def test_groups_have_the_counts_of_their_own_pairs_and_the_worst_is_named(tmp_path, on_ranks):
    labels, features = made_up()
    sites = np.array(["north"] * 17 + ["south"] * 17 + ["east"] * 2 + [""])
    (tmp_path / "g.csv").write_text(
        "person,site\n" + "".join(map("{},{}\n".format, range(37), sites))
    )
    options = SetOptions(groups=GroupTable(tmp_path / "g.csv"))
    opened = open_all_pairs("people", Numbered(labels), options)
    score = on_ranks(
        2, lambda context: opened.score(replace(model_of(features, context), threshold=-0.1))
    )[0]
    cosines, same = every_pair(labels, features)
    assert score.trials.far(-0.1).value == np.mean(cosines[~same] > -0.1)
    found = groups_json(score.groups)["groups"]["site"]
    for site, group in found.items():
        inside = sites[labels] == site
        cosines, same = every_pair(labels[inside], features[inside])
        assert group["false_accepts"] == (cosines[~same] > -0.1).sum()
        assert group["false_rejects"] == (cosines[same] <= -0.1).sum()
        assert (group["matches"], group["images"]) == (same.sum(), inside.sum())
    assert (found["east"]["far"], found["east"]["people"]) == (None, 2)
    assert "too few" in found["east"]["notes"]["far"]
    worst = max(("north", "south"), key=lambda site: found[site]["far"])
    assert groups_json(score.groups)["worst_groups"]["far"]["group"] == worst


def test_too_few_people_or_pairs_give_notes_and_no_numbers():
    features = made_up()[1]
    few = open_all_pairs("", Numbered(np.arange(40) % 4), SetOptions()).score(model_of(features))
    assert few.summary().keys() == {"xnorm", "spread"}
    assert "4 people" in few.details()["notes"]["eer"]
    opened = open_all_pairs("", Numbered(np.arange(40) % 8), SetOptions(fars=[1e-3, 0.1]))
    points = opened.score(model_of(features)).details()["operating_points"]
    assert (points["0.001"]["tar"], points["0.1"]["far"]) == (None, 0.1)


@pytest.mark.parametrize(
    ("labels", "message"),
    [([0, 0], "not two people"), ([0, 1], "nobody has two"), (np.zeros(10**6 + 1, int), "at most")],
)
def test_a_set_that_cannot_be_scored_is_refused_when_it_is_opened(labels, message):
    with pytest.raises(UserError, match=message):
        open_all_pairs("", Numbered(labels), SetOptions())


@pytest.mark.parametrize("people", [2, 100])
def test_memory_does_not_follow_the_pairs(monkeypatch, people):
    monkeypatch.setattr(tiles, "_STEPS", 1 << 10)
    features = np.random.default_rng(0).normal(size=(2400, 12))
    opened = open_all_pairs("", Numbered(np.arange(2400) % people), SetOptions())
    tracemalloc.start()
    pairs = opened.score(model_of(features, device=NumpyDevice(128))).details()["pairs"]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < pairs
