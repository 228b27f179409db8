import dataclasses
import logging
import math

import numpy as np
import pytest
import torch

from oneflow_face.config.model_spec import spec_from_settings
from oneflow_face.config.settings import Settings
from oneflow_face.engines.interface import Rates
from oneflow_face.engines.torch.backbone.cpu_convolutions import speed_up
from oneflow_face.engines.torch.device import open_hardware
from oneflow_face.engines.torch.head.margin import Margin
from oneflow_face.errors import UserError
from oneflow_face.models.build import build_backbone
from tests.engines.torch.engines import CLASSES, RATES, Rig, differing, gap
from tests.engines.torch.head.reference import reference_loss


@pytest.mark.parametrize("clip", [None, 0.5])
def test_steps_match_plain_float64_autograd_and_torchs_sgd(clip):
    rig = Rig(clip_grad_norm=clip, image_size=32)
    start = rig.state()
    plain = build_backbone(spec_from_settings(rig.settings)).double()
    plain.load_state_dict({name: torch.from_numpy(start[name]) for name in plain.state_dict()})
    centres = torch.from_numpy(start["centres"]).double().requires_grad_()
    trained = {name: p for name, p in plain.named_parameters() if p.requires_grad}
    sgd = torch.optim.SGD([*trained.values(), centres], 1e-5, momentum=0.9, weight_decay=5e-4)
    for batch in rig.batches(2):
        rig.engine.step(batch, Rates(1e-5, 1e-5))
        images = (torch.from_numpy(batch.images).permute(0, 3, 1, 2).double() - 127.5) / 127.5
        labels, margin = torch.from_numpy(batch.labels), Margin(s=8, m2=0, m3=0.4)
        loss = reference_loss(plain(images), centres, labels, margin)
        sgd.zero_grad()
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(trained.values(), clip or math.inf)
        sgd.step()
        stats = rig.engine.read_stats()
        assert stats.loss == pytest.approx(loss.item(), rel=1e-4)
        assert stats.grad_norm == pytest.approx(norm.item(), rel=1e-2)
    tensors = {f"velocity.{name}": p for name, p in trained.items()} | {"velocity": centres}
    expected = {name: 1e-5 * sgd.state[p]["momentum_buffer"].numpy() for name, p in tensors.items()}
    assert gap(rig.state(), expected, "velocity") < 1e-2


@pytest.mark.parametrize(
    "recipe",
    [{}, {"sample_rate": 0.3}, {"loss": "adaface"}, {"sub_centres": 2}, {"optimizer": "adamw"}],
    ids=str,
)
def test_accumulated_passes_equal_the_larger_batch(recipe):
    rates = Rates(1e-7, 1e-3)
    one, four = (
        Rig(freeze_bn=True, gradient_acc=passes, **recipe).settle_statistics().train(3, rates)
        for passes in (1, 4)
    )
    assert four.engine.read_stats().loss == pytest.approx(one.engine.read_stats().loss, rel=1e-4)
    assert gap(four.state(), one.state(), "velocity") < 1e-2
    assert gap(four.state(), one.state(), "centres") < 1e-5


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_updating_in_chunks_changes_no_bit(monkeypatch, optimizer):
    whole = Rig(optimizer=optimizer).train()
    monkeypatch.setattr("oneflow_face.engines.torch.backbone.flat._EAGER_CHUNK", 1 << 16)
    assert not differing(Rig(optimizer=optimizer).train().state(), whole.state())


def test_activation_checkpointing_changes_no_bit():
    plain, saving = (Rig(dropout=0.3, activation_checkpointing=on).train() for on in (False, True))
    assert not differing(plain.state(), saving.state())


@pytest.mark.parametrize("optimizer", ["sgd", "adamw", "muon"])
@pytest.mark.parametrize("bad_step", [0, 1])
def test_a_step_that_is_not_finite_changes_nothing(monkeypatch, bad_step, optimizer):
    rig, clean = Rig(optimizer=optimizer), Rig(optimizer=optimizer)
    for index, batch in enumerate(rig.batches(3)):
        with monkeypatch.context() as patch:
            if index == bad_step:
                patch.setattr("oneflow_face.engines.torch.backbone.backbone.INPUT_MEAN", math.inf)
            rig.engine.step(batch, RATES)
        if index != bad_step:
            clean.engine.step(batch, RATES)
    assert not differing(rig.state(), clean.state())
    assert rig.engine.read_stats() == dataclasses.replace(
        clean.engine.read_stats(), skipped=1, skipped_in_a_row=1
    )


def test_the_loss_scale_backs_off_without_counting_and_then_grows(monkeypatch):
    monkeypatch.setattr("oneflow_face.engines.torch.loss_scaler.FIRST_LOSS_SCALE", 2.0**24)
    monkeypatch.setattr("oneflow_face.engines.torch.loss_scaler.LOSS_SCALE_PERIOD", 3)
    rig = Rig(precision="fp16", batch_size=4)
    start, batch, scales = rig.state(), rig.batches(1)[0], []
    while not scales or scales[-1] <= min(scales):
        rig.engine.step(batch, Rates(1e-6, 1e-6))
        scales.append(float(rig.engine.optimiser_state()["torch.loss_scale"]))
        if len(scales) == 1:
            assert differing(rig.state(), start) == {"torch.loss_scale"}
    stats = rig.engine.read_stats()
    assert (stats.skipped, stats.skipped_in_a_row) == (24 - math.log2(min(scales)), 0)
    assert scales[-4:] == [min(scales)] * 3 + [2 * min(scales)]
    assert all(np.isfinite(array).all() for array in rig.state().values())


def test_a_frozen_backbone_keeps_its_embeddings_while_the_head_learns():
    rig = Rig()
    start, images = rig.state(), rig.batches(1)[0].images
    before = rig.engine.embed(images)
    rig.train(3, Rates(0.1, 0.1, backbone_frozen=True))
    assert np.array_equal(rig.engine.embed(images), before)
    assert differing(rig.state(), start) == {"centres", "velocity"}


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_a_step_reads_nothing_back_and_mixes_no_devices(optimizer):
    """The meta device has no values, so any read fails, as does any tensor left on the CPU."""
    recipe = {"sample_rate": 0.5, "clip_grad_norm": 5, "loss": "adaface", "sub_centres": 2}
    rig = Rig(on="meta", gradient_acc=2, optimizer=optimizer, **recipe).train(2)
    with pytest.raises((NotImplementedError, RuntimeError), match="meta"):
        rig.engine.read_stats()


def test_bf16_rows_cross_the_interface_as_their_bits_and_load_into_either_storage():
    narrow, wide = Rig(head_storage="bf16").train(), Rig()
    rows = narrow.engine.rows(0, CLASSES)
    wide.engine.load_rows(0, rows)
    widened = wide.engine.rows(0, CLASSES)["centres"].view(np.uint32)
    assert np.array_equal(widened, rows["centres"].astype(np.uint32) << 16)


@pytest.mark.parametrize(
    "conv",
    [
        {"kernel_size": 3, "padding": 1, "groups": 16},
        {"kernel_size": 3, "padding": 1, "groups": 32, "stride": 2},
        {"kernel_size": 8, "groups": 32},
    ],
    ids=str,
)
def test_the_fast_cpu_convolutions_are_the_same_convolutions(conv):
    torch.manual_seed(0)
    layer, x = torch.nn.Conv2d(32, 32, bias=False, **conv), torch.randn(2, 32, 8, 8).bfloat16()

    def run(x):
        y = layer(x.requires_grad_())
        return y, *torch.autograd.grad(y.float().square().sum(), [x, layer.weight])

    expected = run(x.float())
    speed_up(layer, torch.bfloat16)
    assert type(layer) is not torch.nn.Conv2d
    with torch.autocast("cpu", torch.bfloat16):
        found = run(x)
    for ours, exact in zip(found, expected, strict=True):
        assert (ours - exact).norm() / exact.norm() < 0.01


@pytest.mark.parametrize("compiler", ["no-such-compiler", "false"])
def test_without_a_compiler_it_says_so_and_runs_eagerly(monkeypatch, caplog, compiler):
    monkeypatch.setenv("CXX", compiler)
    monkeypatch.setattr(logging.getLogger("oneflow_face"), "propagate", True)
    assert not open_hardware(Settings(device="cpu"), 0, 1).graph
    assert "C++ compiler" in caplog.text


def test_more_ranks_than_gpus_is_refused():
    ranks = torch.cuda.device_count() + 1
    with pytest.raises(UserError, match="device_num_per_node"):
        open_hardware(Settings(device="cuda"), 0, ranks)


def test_a_backbone_of_ones_own_may_use_a_reentrant_checkpoint():
    plain, reentrant = (
        Rig(network=f"tests.models.own_networks:{name}", net_blocks=None, nccl_fusion_max_ops=1)
        for name in ("Recomputed", "Reentrant")
    )
    assert gap(reentrant.train().state(), plain.train().state(), "velocity") < 1e-5


def test_one_image_is_refused_only_where_a_backbone_of_ones_own_cannot_train_on_it():
    own = {"net_blocks": None, "batch_size": 1}
    assert Rig(network="tests.models.own_networks:Staged", **own).train(1).engine.read_stats().loss
    with pytest.raises(UserError, match="cannot train on one image"):
        Rig(network="tests.engines.torch.test_engine:normalised", **own)


def normalised(embedding_size, image_size):
    linear = torch.nn.Linear(3 * image_size**2, embedding_size)
    return torch.nn.Sequential(torch.nn.Flatten(), linear, torch.nn.BatchNorm1d(embedding_size))
