"""Networks with the layers and keys of other makers', and with statistics that fit drawn faces."""

import io
from functools import cache

import numpy as np
import torch
from PIL import Image
from torch import nn

from oneflow_face.demo.faces import draw_face
from oneflow_face.models.build import build_backbone
from oneflow_face.models.spec import ModelSpec

SIZE, WIDTH = 16, 16
FACES = np.stack([Image.open(io.BytesIO(draw_face(n // 4, n % 4, SIZE))) for n in range(32)])
PROBES = FACES[::9]


def planes(pixels, *, bgr=False, mean=0.5, std=0.5):
    pixels = np.ascontiguousarray(pixels[..., ::-1] if bgr else pixels)
    return ((torch.tensor(pixels).permute(0, 3, 1, 2) / 255 - mean) / std).contiguous()


@torch.no_grad()
def run(network, **scaling):
    return network(planes(PROBES, **scaling)).numpy()


@torch.no_grad()
def as_trained(network, **scaling):
    """Filters are short, so that variances are small enough for epsilon to matter."""
    random = torch.Generator().manual_seed(0)
    for name, tensor in network.named_parameters():
        if tensor.ndim > 1:
            bound = 0.1 * tensor[0].numel() ** -0.5
            tensor.uniform_(-bound, bound, generator=random)
        elif tensor.requires_grad:
            tensor.uniform_(*(-0.2, 0.2) if "bias" in name else (0.2, 0.9), generator=random)
    for module in network.modules():
        module.momentum = 1.0
    network.train()(planes(FACES, **scaling))
    return network.eval()


class IrBlock(nn.Module):
    def __init__(self, inputs, outputs, stride):
        super().__init__()
        self.shortcut_layer = nn.MaxPool2d(1, stride)
        if inputs != outputs:
            conv = nn.Conv2d(inputs, outputs, 1, stride, bias=False)
            self.shortcut_layer = nn.Sequential(conv, nn.BatchNorm2d(outputs))
        first = nn.Conv2d(inputs, outputs, 3, 1, 1, bias=False)
        second = nn.Conv2d(outputs, outputs, 3, stride, 1, bias=False)
        norms = [nn.BatchNorm2d(width) for width in (inputs, outputs, outputs)]
        self.res_layer = nn.Sequential(
            norms[0], first, norms[1], nn.PReLU(outputs), second, norms[2]
        )

    def forward(self, x):
        return self.shortcut_layer(x) + self.res_layer(x)


@cache
def ir18():
    stages = ((64, 64), (64, 128), (128, 256), (256, 512))
    blocks = [each for a, b in stages for each in (IrBlock(a, b, 2), IrBlock(b, b, 1))]
    stem = nn.Conv2d(3, 64, 3, 1, 1, bias=False), nn.BatchNorm2d(64), nn.PReLU(64)
    end = nn.Flatten(), nn.Linear(512, WIDTH), nn.BatchNorm1d(WIDTH, affine=False)
    network = nn.Sequential()
    network.input_layer = nn.Sequential(*stem)
    network.body = nn.Sequential(*blocks)
    network.output_layer = nn.Sequential(nn.BatchNorm2d(512), nn.Identity(), *end)
    return as_trained(network)


@cache
def r18():
    return as_trained(build_backbone(ModelSpec("r18", WIDTH, image_size=SIZE)))


MAGFACE_INPUT = {"bgr": True, "mean": 0, "std": 1}


@cache
def magface():
    spec = ModelSpec("r18", WIDTH, image_size=SIZE, bn_eps=2e-5, embedding_bn_eps=2e-5)
    return as_trained(build_backbone(spec).requires_grad_(), **MAGFACE_INPUT)


def state(network, prefix=""):
    return {prefix + key: tensor for key, tensor in network.state_dict().items()}


def save_adaface(path):
    torch.save({"state_dict": state(ir18(), "model.") | {"head.kernel": torch.ones(9)}}, path)
    return run(ir18(), bgr=True)


def save_magface(path, prefix="features.module."):
    tensors = state(magface(), prefix) | {"fc.weight": torch.ones(WIDTH, 9)}
    torch.save({"epoch": 25, "arch": "iresnet18", "state_dict": tensors}, path)
    return run(magface(), **MAGFACE_INPUT)
