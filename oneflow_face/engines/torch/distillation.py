"""The teacher's embeddings of a step's images, and the backbone's cosine distance to them."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from oneflow_face.config.settings import Settings
from oneflow_face.engines.interface import Teacher
from oneflow_face.engines.torch.backbone.backbone import Backbone
from oneflow_face.engines.torch.device import Hardware
from oneflow_face.seeds import Purpose, generator

PROJECTION = "torch.teacher_projection"
"""The name, in a checkpoint's optimiser state, of the projection to the teacher's width."""


class Distillation:
    def __init__(self, teacher: Teacher, settings: Settings, hardware: Hardware) -> None:
        self._size = teacher.image_size
        self.checksum = np.frombuffer(bytes.fromhex(teacher.checksum), np.uint8)
        self.weight = torch.tensor(settings.teacher_weight, device=hardware.device)
        self.backbone: Backbone | None = None
        self._on_host: Callable[[np.ndarray], np.ndarray] | None = None
        if callable(teacher.model):
            self._on_host = teacher.model
        else:
            self.backbone = Backbone(teacher.model[0], hardware)
            self.backbone.load_weights(teacher.model[1])
            self.backbone.module.requires_grad_(False)
        self.parameters: dict[str, nn.Parameter] = {}
        """These are trained with the backbone, but are no part of the model."""
        if teacher.embedding_size != settings.embedding_size:
            shape = teacher.embedding_size, settings.embedding_size
            first = generator(settings.seed, Purpose.PROJECTION).normal(0, shape[1] ** -0.5, shape)
            self.parameters[PROJECTION] = nn.Parameter(hardware.upload(first.astype(np.float32)))
        self._distance = hardware.compile("head", _mean_distance)

    def host_targets(self, images: np.ndarray) -> np.ndarray:
        """Embed with a teacher that the host runs, such as an ONNX file: (passes, batch, width)."""
        if self._on_host is None:
            return np.empty(0, np.float32)
        sized = (_resized(each, self._size).numpy() for each in torch.from_numpy(images))
        return np.stack([self._on_host(each) for each in sized])

    def targets(self, images: Tensor, **options: Any) -> Tensor:
        """Embed with a teacher on the device. `options` go to `Backbone.eval_forward`."""
        assert self.backbone
        return self.backbone.eval_forward(_resized(images, self._size), **options)

    def distance(
        self, embeddings: Tensor, targets: Tensor, weights: Tensor, total_weight: Tensor
    ) -> Tensor:
        """Return these images' term of the mean cosine distance over the global batch."""
        projection = self.parameters.get(PROJECTION)
        return self._distance(embeddings, projection, targets, weights, total_weight)


def _mean_distance(
    embeddings: Tensor, projection: Tensor | None, targets: Tensor, weights: Tensor, total: Tensor
) -> Tensor:
    if projection is not None:
        embeddings = functional.linear(embeddings, projection)
    # A teacher may make NaN of an unreadable image, which a weight of 0 would not remove.
    targets = torch.where(weights[:, None] > 0, targets, 0)
    cosines = (functional.normalize(embeddings) * functional.normalize(targets)).sum(1)
    return (weights * (1 - cosines)).sum() / total.clamp_min(1)


def _resized(images: Tensor, size: int) -> Tensor:
    """Resize uint8 (n, side, side, 3) with the filter that `data.images.decode.fit` uses."""
    if images.shape[1] == size:
        return images
    planes = images.permute(0, 3, 1, 2).float()
    # Enlarging needs no antialiasing, and is faster without.
    planes = functional.interpolate(planes, size, mode="bilinear", antialias=size < images.shape[1])
    return planes.round_().to(torch.uint8).permute(0, 2, 3, 1).contiguous()
