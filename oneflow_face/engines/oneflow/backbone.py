"""The backbone. It trains as global tensors, and each rank embeds and saves from a local view."""

from operator import attrgetter
from typing import Any

import numpy as np
import oneflow as flow
from oneflow import mock_torch, nn

from oneflow_face.config.settings import Settings
from oneflow_face.engines.interface import Arrays
from oneflow_face.engines.oneflow.layout import BROADCAST, SPLIT, Layout, piece, to_numpy
from oneflow_face.engines.oneflow.sgd import Sgd, UpdateControl
from oneflow_face.models.spec import ModelSpec, check_weights
from oneflow_face.seeds import Purpose, generator

_COUNTER = ".num_batches_tracked"


class GivenDropout(nn.Module):
    """Apply a mask that the host draws, because a graph's generator cannot be reseeded."""

    def __init__(self, mask: flow.Tensor) -> None:
        super().__init__()
        self.register_buffer("mask", mask)

    def forward(self, x: flow.Tensor) -> flow.Tensor:
        return x * self.mask if self.training else x


class Backbone:
    def __init__(self, settings: Settings, spec: ModelSpec, layout: Layout) -> None:
        self._settings, self._spec, self._layout = settings, spec, layout
        with mock_torch.enable():
            from oneflow_face.models.build import build_backbone, initial_weights

            self.module, self._local = build_backbone(spec), build_backbone(spec)
            first = initial_weights(self._local, spec, settings.seed)
        self._shapes = {key: array.shape for key, array in first.items()}
        self._norms = [key.removesuffix(_COUNTER) for key in first if key.endswith(_COUNTER)]
        self._counters: Arrays = {}  # A graph does not count batches, so the host does.

        self.module.to_global(layout.placement, BROADCAST)
        self._tensors = self._share_memory()
        self._statistics = [t for key, t in self._tensors.items() if ".running_" in key]
        self.trained = {k: p for k, p in self.module.named_parameters() if p.requires_grad}
        self._velocity = {key: flow.zeros_like(self._tensors[key]) for key in self.trained}
        self.load_weights(first)
        self._mask = self._replace_dropout() if spec.dropout else None

    def _share_memory(self) -> dict[str, flow.Tensor]:
        """Make `_local` a backbone in eval mode that shares this rank's copy of the weights."""
        tensors = {}
        for key, tensor in self.module.state_dict().items():
            if not key.endswith(_COUNTER):
                owner, name = _locate(self._local, key)
                tensors[key] = piece(tensor)
                delattr(owner, name)
                setattr(owner, name, tensors[key])
        self._local.eval()
        return tensors

    def _replace_dropout(self) -> flow.Tensor:
        layers = dict(self._local.named_modules())
        (key,) = (key for key, layer in layers.items() if isinstance(layer, nn.Dropout))
        seen: dict[str, Any] = {}
        layers[key].register_forward_hook(lambda _layer, _x, y: seen.update(shape=y.shape))
        self.embed(np.zeros((1, self._spec.image_size, self._spec.image_size, 3), np.uint8))
        places = self._settings.rank_batch * self._layout.size
        mask = self._layout.zeros((places, *seen["shape"][1:]), SPLIT)
        owner, name = _locate(self.module, key)
        setattr(owner, name, GivenDropout(mask))
        return piece(mask)

    def set_mode(self, frozen: bool) -> None:
        self.module.train(not frozen)
        if self._settings.freeze_bn:
            layers = dict(self.module.named_modules())
            for key in self._norms:
                layers[key].eval()

    def draw_dropout(self, step: int) -> None:
        if self._mask is not None:
            random = generator(self._settings.seed, Purpose.DROPOUT, step, self._layout.rank)
            kept = random.random(tuple(self._mask.shape), np.float32) >= self._spec.dropout
            self._mask.copy_(self._layout.local(kept).float() / (1 - self._spec.dropout))

    def update(
        self, sgd: Sgd, gradients: dict[str, flow.Tensor], lr: float, control: UpdateControl
    ) -> None:
        for key, gradient in gradients.items():
            sgd.update(self._tensors[key], piece(gradient), self._velocity[key], lr, control)

    def count_batch(self) -> None:
        if not self._settings.freeze_bn:
            self._counters = {key: count + 1 for key, count in self._counters.items()}

    def statistics(self) -> flow.Tensor:
        """Copy this rank's BatchNorm statistics into one flat tensor."""
        return flow.cat(self._statistics)

    def load_statistics(self, flat: flow.Tensor) -> None:
        start = 0
        for tensor in self._statistics:
            tensor.copy_(flat[start : start + len(tensor)])
            start += len(tensor)

    def embed(self, images: np.ndarray) -> np.ndarray:
        if not len(images):
            return np.zeros((0, self._spec.embedding_size), np.float32)
        with flow.no_grad():
            return to_numpy(self._local(scale_images(self._layout.local(images), self._spec)))

    def weights(self) -> Arrays:
        arrays = {key: to_numpy(tensor) for key, tensor in self._tensors.items()}
        arrays |= {key: np.array(count, np.int64) for key, count in self._counters.items()}
        return {key: arrays[key] for key in self._shapes}

    def load_weights(self, weights: Arrays) -> None:
        check_weights(self._shapes, weights)
        for key, tensor in self._tensors.items():
            tensor.copy_(self._layout.local(weights[key].astype(np.float32, copy=False)))
        self._counters = {key + _COUNTER: weights[key + _COUNTER].copy() for key in self._norms}

    def velocity(self) -> Arrays:
        return {f"velocity.{key}": to_numpy(tensor) for key, tensor in self._velocity.items()}

    def load_velocity(self, state: Arrays) -> None:
        for key, tensor in self._velocity.items():
            tensor.copy_(self._layout.local(state[f"velocity.{key}"]))


def scale_images(images: flow.Tensor, spec: ModelSpec) -> flow.Tensor:
    """Convert uint8 (n, size, size, 3) to float32 (n, 3, size, size)."""
    return ((images.float() - 127.5) / spec.input_std).permute(0, 3, 1, 2).contiguous()


def _locate(root: nn.Module, key: str) -> tuple[Any, str]:
    """Return the module that holds `key`, and the attribute's name there."""
    path, _, name = key.rpartition(".")
    return attrgetter(path)(root) if path else root, name
