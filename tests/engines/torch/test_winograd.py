import copy
import ctypes
import subprocess

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

from oneflow_face.config.model_spec import spec_from_settings
from oneflow_face.config.settings import Settings
from oneflow_face.engines.torch.backbone import winograd
from oneflow_face.engines.torch.backbone.cpu_convolutions import speed_up
from oneflow_face.engines.torch.backbone.embedder import Embedder
from oneflow_face.engines.winograd_shapes import scratch_values
from oneflow_face.models.build import build_backbone, initial_weights
from tests.training.tiny import assert_same_state, logged, train_here

pytestmark = [
    pytest.mark.skipif(
        torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"),
        reason="the kernels need AVX2 or AVX-512",
    ),
    pytest.mark.xdist_group("winograd"),
]


def results(convolve, x, weight, gradient):
    x, weight = x.clone().requires_grad_(), weight.clone().requires_grad_()
    y = convolve(x, weight)
    return y.detach(), *torch.autograd.grad(y, [x, weight], gradient)


def tensors(images, inputs, outputs, height, width, stride):
    torch.manual_seed(0)
    # An activation's output has a mean, which the transforms must cancel.
    x = torch.randn(images, inputs, height, width).relu()
    gradient = torch.randn(images, outputs, -(-height // stride), -(-width // stride))
    return x, torch.randn(outputs, inputs, 3, 3), gradient


def distance_from_float64(*shape, stride):
    given = tensors(*shape, stride)
    found = results(lambda x, w: winograd.convolve(x, w, stride), *given)
    exact = results(
        lambda x, w: functional.conv2d(x, w, None, stride, 1), *(each.double() for each in given)
    )
    return np.max([(a - b).norm() / b.norm() for a, b in zip(found, exact, strict=True)])


def calls(run):
    with torch.profiler.profile() as profile:
        result = run()
    return result, sum(event.name == "oneflow_face::winograd" for event in profile.events())


@given(
    images=st.integers(1, 9),
    inputs=st.sampled_from([32, 64, 96]),
    outputs=st.sampled_from([32, 64, 96]),
    height=st.integers(4, 23),
    width=st.integers(4, 23),
    stride=st.integers(1, 2),
)
def test_the_output_and_both_gradients_agree_with_float64(
    images, inputs, outputs, height, width, stride
):
    assert distance_from_float64(images, inputs, outputs, height, width, stride=stride) < 2e-5


@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize(("channels", "side"), [(64, 56), (128, 28), (256, 14), (512, 7)])
def test_they_agree_at_the_shapes_of_r50(channels, side, stride):
    assert distance_from_float64(3, channels, channels, side, side, stride=stride) < 2e-5


@pytest.mark.parametrize("stride", [1, 2])
def test_neither_the_threads_nor_the_layout_change_a_bit(stride):
    given = tensors(9, 64, 32, 18, 21, stride)
    channels_last = [each.contiguous(memory_format=torch.channels_last) for each in given]
    before, found = torch.get_num_threads(), []
    try:
        for threads, each in [(1, given), (3, channels_last)]:
            torch.set_num_threads(threads)
            found.append(results(lambda x, w: winograd.convolve(x, w, stride), *each))
    finally:
        torch.set_num_threads(before)
    assert all(map(torch.equal, *found))


@pytest.mark.slow
@pytest.mark.parametrize("lanes", [8, 16])
def test_the_kernels_of_each_vector_width_are_right_and_stay_in_their_scratch(
    lanes, tmp_path, monkeypatch
):
    """GCC builds wide vectors from narrow ones, so AVX-512's layout can be run on any CPU."""
    library = tmp_path / "kernels.so"
    flags = [*winograd._FLAGS.split(), f"-DLANES={lanes}", "-Wno-psabi"]
    subprocess.run(["g++", *flags, winograd._SOURCE, "-o", library], check=True)
    monkeypatch.setattr(winograd, "_kernels", lambda: ctypes.CDLL(str(library)))
    workspace, margins = winograd._Workspace, []
    for stride in (1, 2):
        size = scratch_values(inputs=64, outputs=96, stride=stride)
        scratch = torch.full([2 * size], torch.nan)
        margins.append(scratch[size:])
        address = scratch.data_ptr()
        monkeypatch.setattr(winograd, "_Workspace", lambda _, *rest, a=address: workspace(a, *rest))
        assert distance_from_float64(16, 64, 96, 14, 17, stride=stride) < 2e-5
    assert torch.cat(margins).isnan().all()


@pytest.mark.parametrize(
    ("conv", "shape", "taken"),
    [
        ({}, (2, 32, 9, 9), True),
        ({"bias": False, "padding": "same"}, (2, 32, 9, 9), True),
        ({"stride": 2}, (4, 32, 14, 14), True),
        ({"stride": 2}, (16, 32, 10, 10), False),
        ({}, (1, 32, 5, 5), False),
        ({}, (64, 32, 2, 9), False),
        ({}, (32, 20, 20), False),
        ({"stride": (1, 2)}, (4, 32, 16, 16), False),
        ({"stride": 3}, (4, 32, 24, 24), False),
        ({"padding": 0}, (2, 32, 16, 16), False),
        ({"padding_mode": "reflect"}, (2, 32, 9, 9), False),
        ({"dilation": 2}, (2, 32, 16, 16), False),
        ({"groups": 2}, (2, 32, 9, 9), False),
        ({"out_channels": 48}, (2, 32, 9, 9), False),
    ],
    ids=str,
)
def test_shapes_alone_choose_the_path_and_the_layer_computes_the_same(conv, shape, taken):
    usual = {"in_channels": 32, "out_channels": 32, "kernel_size": 3, "padding": 1}
    plain, x = torch.nn.Conv2d(**usual | conv), torch.randn(shape)
    layer = copy.deepcopy(plain)
    speed_up(layer, torch.float32)
    found, count = calls(lambda: layer(x))
    assert count == taken
    torch.testing.assert_close(found, plain(x), atol=2e-5, rtol=0)
    assert layer.state_dict().keys() == plain.state_dict().keys()


def test_the_filters_gradient_is_refused_where_its_kernel_would_leave_gaps():
    with pytest.raises(ValueError, match="3x3"):
        distance_from_float64(4, 32, 32, 2, 9, stride=1)


def test_an_input_with_other_channels_is_refused_as_pytorch_refuses_it():
    layer = torch.nn.Conv2d(32, 32, 3, padding=1)
    speed_up(layer, torch.float32)
    with pytest.raises(RuntimeError, match="channels"):
        layer(torch.randn(4, 64, 8, 8))


def test_embedding_takes_the_path_and_gives_the_plain_networks_result():
    spec = spec_from_settings(Settings(network="r18", image_size=32))
    plain = build_backbone(spec).eval()
    weights = initial_weights(plain, spec, 0)
    plain.load_state_dict({name: torch.from_numpy(array) for name, array in weights.items()})
    images = np.random.default_rng(0).integers(0, 256, (8, 32, 32, 3), np.uint8)
    embedder = Embedder(spec, weights, "cpu")
    found, count = calls(lambda: embedder(images))
    with torch.no_grad():
        expected = plain((torch.from_numpy(images).permute(0, 3, 1, 2) - 127.5) / spec.input_std)
    assert count >= 8
    assert np.linalg.norm(found - expected.numpy()) < 2e-5 * expected.norm()


@pytest.mark.parametrize("fault", ["no compiler", "a failing compiler", "wrong results"])
def test_kernels_that_cannot_be_trusted_are_left_out_with_a_warning(fault, monkeypatch, messages):
    if fault == "wrong results":
        forward = winograd._forward
        monkeypatch.setattr(winograd, "_forward", lambda *given: forward(*given) * 1.001)
    else:
        monkeypatch.setenv("CXX", "no-such-compiler" if fault == "no compiler" else "false")
        monkeypatch.setattr(winograd, "_kernels", winograd._kernels.__wrapped__)
    monkeypatch.setattr(winograd, "is_available", winograd.is_available.__wrapped__)
    layer = torch.nn.Conv2d(32, 32, 3, padding=1)
    speed_up(layer, torch.float32)
    assert type(layer) is torch.nn.Conv2d
    assert "Winograd convolutions cannot be used" in messages.text


R18 = {"network": "r18", "net_blocks": None, "image_size": 32, "batch_size": 8, "lr": 1e-4}


def test_training_gives_the_losses_of_plain_convolutions(tmp_path, monkeypatch):
    _, count = calls(lambda: train_here(tmp_path / "with", **R18, total_steps=4))
    monkeypatch.setattr(winograd, "is_available", lambda: False)
    train_here(tmp_path / "without", **R18, total_steps=4)
    found, expected = (
        [line["loss"] for line in logged(tmp_path / run).values()] for run in ("with", "without")
    )
    assert count >= 4 * 8
    assert found == pytest.approx(expected, rel=1e-3)


def test_a_resumed_run_ends_with_the_same_bytes(tmp_path):
    train_here(tmp_path / "whole", **R18, total_steps=2)
    train_here(tmp_path / "parts", **R18, total_steps=2, max_steps=1)
    train_here(tmp_path / "parts", **R18, total_steps=2, resume=True)
    assert_same_state(tmp_path / "parts", tmp_path / "whole", 2)
