"""A step with a teacher, against plain autograd and against itself on every path."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch
from torch.nn import functional

from oneflow_face.data.images.decode import fit
from oneflow_face.engines.interface import Rates
from oneflow_face.engines.torch.distillation import PROJECTION, _resized
from oneflow_face.models.build import build_backbone
from tests.engines.torch import cuda_graphs, teachers
from tests.engines.torch.engines import CLASSES, RATES, Rig, differing, gap
from tests.engines.torch.test_self_check import THREE_LAYERS, miscompile

teacher = cache(teachers.teacher)


def in_float64(spec, weights):
    module = build_backbone(spec)
    module.load_state_dict({name: torch.from_numpy(array) for name, array in weights.items()})
    return module.double().eval()


def planes(images):
    return (torch.as_tensor(images).permute(0, 3, 1, 2).double() - 127.5) / 127.5


def plain_autograd(rig, model, batch):
    """Both losses, and every gradient under the name of its velocity."""
    state, settings = rig.state(), rig.settings
    student = in_float64(rig.engine._backbone.spec, rig.engine.weights())
    learned = dict(student.named_parameters())
    embeddings = projected = student(planes(batch.images))
    if PROJECTION in state:
        learned[PROJECTION] = torch.tensor(state[PROJECTION]).double().requires_grad_()
        projected = embeddings @ learned[PROJECTION].T
    sized = _resized(torch.from_numpy(batch.images), model[0].image_size)
    targets = in_float64(*model)(planes(sized)).detach()
    labels, readable = torch.from_numpy(batch.labels), torch.from_numpy(batch.weights > 0)
    centres = functional.normalize(torch.from_numpy(state["centres"]).double())
    cosines = functional.normalize(embeddings) @ centres.T
    logits = settings.loss_s * (cosines - settings.loss_m3 * functional.one_hot(labels, CLASSES))
    loss = functional.cross_entropy(logits[readable], labels[readable])
    distance = (1 - functional.cosine_similarity(projected, targets))[readable].mean()
    (loss + settings.teacher_weight * distance).backward()
    gradients = {f"velocity.{n}": p.grad.numpy() for n, p in learned.items() if p.requires_grad}
    return loss.item(), distance.item(), gradients


@pytest.mark.parametrize(
    ("on_host", "shape", "recipe", "tolerance"),
    [
        (False, (16, 16), {}, 1e-4),
        (False, (24, 20), {"gradient_acc": 3}, 1e-4),
        (True, (24, 20), {"gradient_acc": 2, "activation_checkpointing": True}, 1e-4),
        (True, (24, 20), {"precision": "fp16"}, 0.1),
    ],
)
def test_losses_and_gradients_are_those_of_plain_autograd(on_host, shape, recipe, tolerance):
    plain = {"freeze_bn": True, "weight_decay": 0, "teacher_weight": 30}
    rig = Rig(teacher=teacher(on_host, *shape), **plain, **recipe).settle_statistics()
    if "precision" in recipe:
        rig.engine._step.scaler.scale.fill_(4)
    (batch,) = rig.batches(1)
    batch.weights[[0, 1, 7]] = 0
    loss, distance, gradients = plain_autograd(rig, teacher(False, *shape).model, batch)
    rig.engine.step(batch, Rates(1, 1))
    stats = rig.engine.read_stats()
    assert (stats.loss, stats.teacher_loss) == pytest.approx((loss, distance), rel=tolerance)
    assert gap(rig.state(), gradients, "velocity.") < tolerance
    assert (PROJECTION in rig.state()) == (shape[1] != 16)
    if PROJECTION in rig.state():
        assert gap(rig.state(), gradients, f"velocity.{PROJECTION}") < tolerance


@pytest.mark.parametrize("size", [16, 31, 112])
def test_the_teacher_sees_the_pixels_that_embed_would_give_it(size):
    images = np.random.default_rng(0).integers(256, size=(2, 40, 40, 3), dtype=np.uint8)
    expected = np.stack([fit(image, size) for image in images]).astype(int)
    assert np.abs(_resized(torch.from_numpy(images), size).numpy() - expected).max() <= 1


@pytest.mark.parametrize(("weight", "skipped"), [(0, 0), (1, 1)])
def test_a_target_that_is_not_finite_skips_the_step_unless_its_image_is_unreadable(weight, skipped):
    def first_is_nan(images):
        return np.float32([[np.nan] * 20, *np.ones((len(images) - 1, 20))])

    rig = Rig(teacher=replace(teacher(), model=first_is_nan), precision="fp16", **THREE_LAYERS)
    scale, (batch,) = rig.engine._step.scaler.scale.fill_(4), rig.batches(1)
    batch.weights[0], before = weight, rig.state()
    rig.engine.step(batch, RATES)
    stats = rig.engine.read_stats()
    assert (stats.skipped, stats.skipped_in_a_row, scale.item()) == (skipped, skipped, 4)
    assert (PROJECTION in differing(rig.state(), before)) == (not skipped)


def test_a_frozen_backbone_is_measured_against_the_teacher_and_stays():
    rig = Rig(teacher=teacher())
    start = rig.state()
    rig.train(2, Rates(0.1, 0.1, backbone_frozen=True))
    assert differing(rig.state(), start) == {"centres", "velocity"}
    assert 0.5 < rig.engine.read_stats().teacher_loss < 1.5


def test_a_step_with_a_teacher_reads_nothing_back_and_mixes_no_devices():
    rig = Rig(on="meta", teacher=teacher(), gradient_acc=2).train(1)
    assert rig.engine._step.distillation.parameters[PROJECTION].is_meta


@pytest.mark.parametrize("on_host", [False, True])
def test_replayed_steps_follow_the_teacher_and_the_trial_leaves_no_trace(monkeypatch, on_host):
    recipe = THREE_LAYERS | {"teacher": teacher(on_host), "gradient_acc": 2}
    cuda_graphs.pretend(monkeypatch)
    plain, replayed = (Rig(**recipe, graph=on, cuda_graphs=on) for on in (False, True))
    assert replayed.engine.description.endswith("CUDA graphs")
    cuda_graphs.Graph.replays = 0
    with cuda_graphs.Watched():
        plain.train(4)
        replayed.train(4)
    assert cuda_graphs.Graph.replays == 3
    assert not differing(replayed.state(), plain.state())
    assert replayed.engine.read_stats() == plain.engine.read_stats()


@pytest.mark.parametrize(
    ("name", "said", "part"),
    [
        ("Bottleneck", "the teacher's stage 2's output", "backbone"),
        ("_mean_distance", "the teacher's loss", "head"),
    ],
)
def test_the_trial_finds_a_miscompiled_teacher(monkeypatch, messages, name, said, part):
    model = teacher()
    miscompile(monkeypatch, **{name: lambda function, *arguments: 1.02 * function(*arguments)})
    rig = Rig(teacher=model, **THREE_LAYERS, graph=True)
    assert rig.engine.description.endswith(f"graph mode, eager {part}")
    assert said in messages.text


@pytest.mark.slow
def test_a_compiled_teacher_gives_the_eager_step():
    model = Rig(**THREE_LAYERS, embedding_size=20, seed=3).engine
    small = replace(teacher(), image_size=16, model=(model._backbone.spec, model.weights()))
    eager, compiled = (Rig(teacher=small, **THREE_LAYERS, graph=on) for on in (False, True))
    assert compiled.engine.description.endswith("graph mode")
    with torch.compiler.set_stance("fail_on_recompile"):
        compiled.train()
    assert gap(compiled.state(), eager.train().state(), "velocity.") < 1e-3
