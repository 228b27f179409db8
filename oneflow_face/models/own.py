"""A user's own backbone, named as `module:function`, behind the interface of the built-in ones."""

import inspect
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from oneflow_face.errors import UserError
from oneflow_face.models.spec import ModelSpec, Weights
from oneflow_face.system.user_code import blamed, import_function, working_folder_importable

_TRIAL_BATCH = 3


class OwnBackbone(nn.Module):
    """Wraps the user's module. The state dict keeps its keys, and `seed` initialises it."""

    def __init__(self, spec: ModelSpec, seed: int = 0) -> None:
        super().__init__()
        device = torch.get_default_device()
        with working_folder_importable(), torch.device("cpu"), _seeded(seed):
            self.own = _call(spec)
            self._check(spec)
        self.to(device)

    def stages(self) -> list[Callable[[Any], Any]]:
        # Some libraries keep a container of layers under the name `stages`.
        if inspect.ismethod(stages := getattr(self.own, "stages", None)):
            return [_contiguous, *stages()]
        return [_contiguous, self.own, _contiguous]

    def forward(self, images: Tensor) -> Tensor:
        return reduce(lambda x, stage: stage(x), self.stages(), images)

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.own.state_dict(*args, **kwargs)

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.own.load_state_dict(*args, **kwargs)

    def to(self, *args: Any, memory_format: Any = None, **kwargs: Any) -> Any:
        """Move the module but keep its memory format, as code that calls `view` depends on it."""
        return super().to(*args, **kwargs)

    def check_single_image(self, spec: ModelSpec) -> None:
        """Refuse batches of one if a fresh copy of the module cannot train on them."""
        with torch.device("cpu"):
            trial = OwnBackbone(spec).train()
        try:
            with _seeded(0), torch.no_grad():
                trial(torch.rand(1, 3, spec.image_size, spec.image_size, device="cpu"))
        except ValueError as error:
            raise UserError(
                f"batch_size is 1, but network {spec.network} cannot train on one image ({error}). "
                "Set batch_size=2 or more, freeze_bn=True, or sync_bn=True on several ranks."
            ) from None

    def _check(self, spec: ModelSpec) -> None:
        images = torch.rand(_TRIAL_BATCH, 3, spec.image_size, spec.image_size)
        self._check_output(spec, images, training=False)  # Lazy layers get their shapes here.
        buffers = {name: buffer.clone() for name, buffer in self.own.named_buffers()}
        self._check_output(spec, images, training=True)
        for name, buffer in self.own.named_buffers():
            buffer.data = buffers[name].contiguous()
            if not buffer.isfinite().all():
                raise UserError(
                    f"network {spec.network}: its buffer {name} holds infinity or NaN, which "
                    "would make every step look diverged. Use a large finite value."
                )
        if not any(parameter.requires_grad for parameter in self.parameters()):
            raise UserError(f"network {spec.network} has nothing to train. Unfreeze a layer.")

    def _check_output(self, spec: ModelSpec, images: Tensor, *, training: bool) -> None:
        given = f"images of shape {tuple(images.shape)}"
        with blamed("network", spec.network, f"fails on {given}"), torch.no_grad():
            output = self.train(training)(images)
        found = tuple(output.shape) if isinstance(output, Tensor) else type(output).__name__
        if found != (len(images), spec.embedding_size):
            raise UserError(
                f"network {spec.network} turns {given} into {found} in "
                f"{'training' if training else 'evaluation'}. Return one tensor of shape "
                f"{(len(images), spec.embedding_size)}, or change embedding_size."
            )


def trial_state(spec: ModelSpec) -> tuple[Weights, int | UserError]:
    """Build the module, and return its state dict and its embeddings' width or its error."""
    with working_folder_importable(), torch.device("cpu"), _seeded(0), torch.no_grad():
        module, size = _call(spec).eval(), spec.image_size
        width: int | UserError
        try:
            with blamed("network", spec.network, f"gives no embeddings at {size} pixels"):
                _, width = module(torch.rand(2, 3, size, size)).shape
        except UserError as error:
            width = error
    state = module.state_dict().items()
    return {k: t.numpy(force=True) for k, t in state if not nn.parameter.is_lazy(t)}, width


def _contiguous(x: Any) -> Any:
    return x.contiguous() if isinstance(x, Tensor) else x


def _call(spec: ModelSpec) -> nn.Module:
    function = import_function("network", spec.network)
    fault = "fails when called with the keywords embedding_size and image_size"
    with blamed("network", spec.network, fault):
        module = function(embedding_size=spec.embedding_size, image_size=spec.image_size)
    if not isinstance(module, nn.Module):
        raise UserError(
            f"network {spec.network} returns {type(module).__name__}. Return a torch.nn.Module."
        )
    return module.float()


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """Seed the global generators of Python, NumPy and torch, and restore them afterwards."""
    states = random.getstate(), np.random.get_state(), torch.get_rng_state()
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        torch.set_rng_state(states[2])
