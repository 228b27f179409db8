"""A trained backbone that notes the mean and variance of what enters some of its BatchNorms."""

from collections.abc import Iterable
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from oneflow_face.engines.interface import Arrays
from oneflow_face.engines.torch.backbone.embedder import Embedder
from oneflow_face.models.spec import ModelSpec


class NormInputs(Embedder):
    def __init__(
        self, spec: ModelSpec, weights: Arrays, norms: Iterable[str], device: str, local_rank: int
    ) -> None:
        super().__init__(spec, weights, device, local_rank)
        # For each image: (2, channels), the variance and the mean over its positions.
        self._moments: dict[str, list[np.ndarray]] = {name: [] for name in norms}
        for name in self._moments:
            norm = self._backbone.module.get_submodule(name)
            norm.register_forward_pre_hook(partial(self._note, name))

    def statistics(self) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        """Return each channel's mean and variance over all the images so far."""
        found = {}
        for name, moments in self._moments.items():
            variances, means = np.stack(moments, axis=1).astype(np.float64)
            found[name] = means.mean(0), variances.mean(0) + means.var(0)
        return found

    def _note(self, name: str, _norm: nn.Module, inputs: tuple[Tensor]) -> None:
        x = inputs[0].reshape(*inputs[0].shape[:2], -1)
        mean = x.mean(2, keepdim=True)
        moments = torch.stack([(x - mean).square().mean(2), mean[..., 0]], dim=1)
        self._moments[name].extend(moments.numpy(force=True))
