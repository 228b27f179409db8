"""The Vision Transformer of Partial FC (An et al., 2022). Attribute names are arcface_torch's keys.

Randomness comes only from torch's default generator, and no shape depends on it.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from oneflow_face.models import layers
from oneflow_face.models.registry import NETWORKS, VIT_PATCH
from oneflow_face.models.spec import ModelSpec

Tokens = tuple[Tensor, Tensor | None]
"""The tokens (n, kept, width) and, when some are masked, their patch indices (n, kept, 1)."""

_HEADS = 8
_KEPT_SHARE = 0.9


class Attention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.proj = nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        # Each is (n, heads, tokens, width / heads).
        query, key, value = self.qkv(x).unflatten(2, (3, _HEADS, -1)).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(query, key, value)
        return self.proj(mixed.transpose(1, 2).flatten(2))


class MLP(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.fc1 = nn.Linear(width, 4 * width)
        self.fc2 = nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        return self.fc2(functional.relu6(self.fc1(x)))


class Block(nn.Module):
    survival: Tensor

    def __init__(self, width: int, drop_path: float) -> None:
        super().__init__()
        self.norm1 = nn.LayerNorm(width)
        self.attn = Attention(width)
        self.norm2 = nn.LayerNorm(width)
        self.mlp = MLP(width)
        # A float would be a constant of the compiled code, which blocks then could not share.
        self.register_buffer("survival", torch.tensor(1 - drop_path), persistent=False)

    def forward(self, tokens: Tokens) -> Tokens:
        x, kept_patches = tokens
        x = x + self._drop_path(self.attn(self.norm1(x)))
        return x + self._drop_path(self.mlp(self.norm2(x))), kept_patches

    def _drop_path(self, branch: Tensor) -> Tensor:
        if not self.training:
            return branch
        survives = torch.rand(branch.shape[0], 1, 1, device=branch.device) < self.survival
        return branch * (survives / self.survival)


class VisionTransformer(nn.Module):
    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        network = NETWORKS[spec.network]
        width, (depth,) = network.width, spec.net_blocks
        self.patches = (spec.image_size // VIT_PATCH) ** 2
        self.masked = network.masked
        self.pos_embed = nn.Parameter(torch.zeros(1, self.patches, width))
        self.mask_token = nn.Parameter(torch.zeros(1, 1, width), requires_grad=self.masked)
        self.patch_embed = nn.ModuleDict({"proj": nn.Conv2d(3, width, VIT_PATCH, VIT_PATCH)})
        self.blocks = nn.Sequential(
            *(Block(width, network.drop_path * index / (depth - 1)) for index in range(depth))
        )
        self.norm = nn.LayerNorm(width)
        self.dropout = layers.dropout(spec)
        self.feature = nn.Sequential(
            nn.Linear(self.patches * width, width, bias=False),
            nn.BatchNorm1d(width, eps=spec.bn_eps),
            nn.Linear(width, spec.embedding_size, bias=False),
            layers.embedding_norm(spec, learn_scale=True),
        )

    def stem(self, images: Tensor) -> Tokens:
        x = self.patch_embed["proj"](images).flatten(2).transpose(1, 2) + self.pos_embed
        if not (self.training and self.masked):
            return x, None
        order = torch.rand(x.shape[0], self.patches, 1, device=x.device).argsort(dim=1)
        kept_patches = order[:, : int(self.patches * _KEPT_SHARE)]
        return x.gather(1, kept_patches.expand(-1, -1, x.shape[2])), kept_patches

    def neck(self, tokens: Tokens) -> Tensor:
        x, kept_patches = self.norm(tokens[0]), tokens[1]
        if kept_patches is not None:
            blank = self.mask_token.expand(x.shape[0], self.patches, -1)
            x = blank.scatter(1, kept_patches.expand_as(x), x)
        return self.dropout(x.flatten(1))

    def embedding(self, x: Tensor) -> Tensor:
        return self.feature(x)

    def forward(self, images: Tensor) -> Tensor:
        return self.embedding(self.neck(self.blocks(self.stem(images))))

    def stages(self) -> list[Callable[[Any], Any]]:
        return [self.stem, *self.blocks, self.neck, self.embedding]
