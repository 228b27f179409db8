"""`loss=module:function`, and what `PartialFC` shares with the trainer."""

import math

import pytest
import torch
from torch.nn import functional

from oneflow_face import PartialFC
from oneflow_face.config.load import load_settings
from oneflow_face.engines.torch.device import Hardware
from oneflow_face.engines.torch.head.margin import Margin, OwnMargin
from oneflow_face.errors import UserError
from tests.engines.torch.head.heads import distance, make_head, problem, rows_of, take_step
from tests.engines.torch.head.reference import reference, reference_loss


def arcface(cosine, norm):
    angle = cosine.clone().acos_() + 0.5
    return torch.where(angle > math.pi, cosine - 1 + math.cos(0.5), angle.cos())


def by_length(cosine, norm):
    return cosine - 0.3 * norm / norm.mean()


def margin_named(name, **more):
    return Margin.from_settings(load_settings("speed", {"loss": name, **more}))


@pytest.mark.parametrize("graph", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("straight", [False, True])
def test_arcface_as_a_function_gives_the_built_in_step(graph, straight):
    gradient = "straight" if straight else "exact"
    own = margin_named(f"{__name__}:arcface", loss_s=30, margin_gradient=gradient)
    embeddings, centres, labels = problem(own)
    ours = make_head(centres, Margin(s=30, straight=straight))
    theirs = make_head(centres, own, hardware=Hardware(torch.device("cpu"), graph=graph))
    expected, found = (
        (*take_step(head, embeddings, labels), rows_of(head)["velocity"]) for head in (ours, theirs)
    )
    assert max(map(distance, found, expected)) < 1e-5


def test_the_norm_gets_its_gradient_as_in_plain_autograd():
    margin = OwnMargin(function=by_length)
    embeddings, centres, labels = problem(margin)
    loss, gradient = take_step(make_head(centres, margin), embeddings, labels)

    leaf = embeddings.double().requires_grad_()
    cosines = functional.normalize(leaf) @ functional.normalize(centres.double()).T
    moved = by_length(cosines.gather(1, labels[:, None])[:, 0], leaf.norm(dim=1))
    logits = 64 * cosines.scatter(1, labels[:, None], moved[:, None])
    expected = functional.cross_entropy(logits, labels)
    assert distance(loss, expected.detach()) < 2e-5
    assert distance(gradient, torch.autograd.grad(expected, leaf)[0]) < 2e-5


def test_it_warms_up_from_no_margin():
    embeddings, centres, labels = problem(Margin())
    loss, _ = take_step(
        make_head(centres, OwnMargin(function=arcface)), embeddings, labels, share=0.0
    )
    assert distance(loss, reference(embeddings, centres, labels, Margin(m2=0))[0]) < 2e-5


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda cosine: cosine, "fails when called"),
        (lambda cosine, norm: cosine[:, None], r"into \(65, 1\)"),
        (lambda cosine, norm: cosine.sqrt(), "at cosine -1.00"),
        (lambda cosine, norm: cosine.detach(), "slope of 0"),
        (lambda cosine, norm: cosine - torch.rand(len(cosine)), "two results"),
    ],
)
def test_a_faulty_function_is_named_before_training(function, cause):
    with pytest.raises(UserError, match=cause):
        PartialFC(10, 4, 2, margins=function)


@pytest.mark.parametrize(
    ("name", "more", "cause"),
    [
        ("no_such_module:f", {}, "cannot be imported"),
        ("arcfase", {}, "module:function"),
        ("mine:f", {"loss_m2": 0.3}, "brings its own margin"),
    ],
)
def test_a_wrong_name_or_a_second_margin_is_refused(name, more, cause):
    with pytest.raises(UserError, match=cause):
        margin_named(name, **more)


@pytest.mark.parametrize(
    ("options", "margin"),
    [
        ({"margins": arcface}, Margin()),
        ({"sub_centres": 3}, Margin(sub_centres=3)),
        ({"margins": "adaface", "adaface_m": 0.3}, Margin(m2=0, adaptive=0.3)),
    ],
)
def test_the_module_follows_torchs_adamw_on_the_reference_loss(options, margin):
    embeddings, centres, labels = problem(margin, classes=30, width=16)
    head = PartialFC(30, 16, 12, optimizer="adamw", weight_decay=0.1, **options)
    head.centres.copy_(centres)
    head.variance.fill_(1e-3)  # From 0, AdamW would step by the sign of rounding noise.
    theirs = centres.double().requires_grad_()
    optimiser = torch.optim.AdamW([theirs], 0.01, weight_decay=0.1)
    zeros = torch.zeros_like(theirs)
    optimiser.state[theirs] = {
        "step": torch.zeros(()),
        "exp_avg": zeros,
        "exp_avg_sq": zeros + 1e-3,
    }
    norms, quality = embeddings.double().norm(dim=1), 0
    for _ in range(3):
        head(embeddings, labels)
        head.step(0.01)
        optimiser.zero_grad()
        reference_loss(embeddings.double(), theirs, labels, margin, quality=quality).backward()
        optimiser.step()
        quality = ((norms - norms.mean()) / (norms.std(correction=0) + 1e-3) * 0.333).clamp(-1, 1)
    assert distance(head.centres - centres, theirs.detach() - centres) < 1e-3
    assert ("norm_statistics" in head.state_dict()) == bool(margin.adaptive)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("rate", [1, 0.1])
def test_accumulated_passes_give_the_mean_of_their_gradients(rate):
    embeddings, centres, labels = problem(Margin())
    head = PartialFC(507, 123, 4, sample_rate=rate, momentum=0, weight_decay=0, gradient_acc=3)
    head.centres.copy_(centres)
    expected = 0
    for some, their_labels in zip(embeddings.chunk(3), labels.chunk(3), strict=True):
        loss = head(some.clone().requires_grad_(), their_labels)
        (loss / 3).backward()
        rows = head._pending[-1].rows
        assert rows is None or set(their_labels.tolist()) <= set(rows)
        right, _, gradient = reference(some, centres, their_labels, Margin(), classes=rows)
        assert loss.item() == pytest.approx(right.item(), rel=2e-5, abs=1e-5)
        expected = expected + gradient / 3
    with pytest.raises(RuntimeError, match="raise gradient_acc"):
        head(some, their_labels)
    head.step(1.0)
    assert distance(head.velocity, expected) < 2e-5
