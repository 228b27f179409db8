"""The networks that a config or a model file can name. A new one is one entry here."""

import re
from dataclasses import dataclass, replace
from difflib import get_close_matches

from oneflow_face.errors import UserError

IRESNET = "oneflow_face.models.iresnet:IResNet"
MOBILEFACENET = "oneflow_face.models.mobilefacenet:MobileFaceNet"
VIT = "oneflow_face.models.vit:VisionTransformer"
INCEPTION = "oneflow_face.models.inception:InceptionV3"
OWN = "oneflow_face.models.own:OwnBackbone"

VIT_PATCH = 9

_OWN_NAME = re.compile(r"\w+(\.\w+)*:\w+(\.\w+)*")


@dataclass(frozen=True)
class Network:
    family: str
    """`module:callable` that builds the backbone from a ModelSpec."""
    blocks: tuple[int, ...] = ()
    """Blocks at each resolution."""
    fc_type: str = ""
    """Empty where the family has no choice of embedding layer."""
    width: int = 64
    """Channels of the stem."""
    bn_eps: float = 1e-5
    embedding_bn_eps: float = 1e-5
    kaiming: bool = False
    """Start from Kaiming's normal weights, and not from N(0, 0.1)."""
    smallest_image: int = 16
    drop_path: float = 0.0
    """The chance that training skips a branch of the last block. In the first it is 0."""
    masked: bool = False
    """Training hides a tenth of the patches."""

    @property
    def on_oneflow(self) -> bool:
        return self.family in (IRESNET, MOBILEFACENET)


def _vit(width: int, depth: int, drop_path: float, *, masked: bool) -> Network:
    return Network(
        VIT,
        (depth,),
        width=width,
        bn_eps=2e-5,
        embedding_bn_eps=2e-5,
        smallest_image=2 * VIT_PATCH,
        drop_path=drop_path,
        masked=masked,
    )


NETWORKS = {
    "r18": Network(IRESNET, (2, 2, 2, 2), "FC"),
    "r34": Network(IRESNET, (3, 4, 6, 3), "FC"),
    "r50": Network(IRESNET, (3, 4, 14, 3), "FC"),
    "r100": Network(IRESNET, (3, 13, 30, 3), "FC"),
    "r200": Network(IRESNET, (6, 26, 60, 6), "FC"),
    "y1": Network(MOBILEFACENET, (1, 4, 6, 2), "GDC", bn_eps=1e-3, embedding_bn_eps=2e-5),
    "mbf": Network(MOBILEFACENET, (1, 4, 6, 2), "GDC", width=128, kaiming=True),
    "mbf_large": Network(MOBILEFACENET, (2, 8, 12, 4), "GDC", width=256, kaiming=True),
    "vit_t": _vit(256, 12, 0.1, masked=True),
    "vit_t_dp005_mask0": _vit(256, 12, 0.05, masked=False),
    "vit_s": _vit(512, 12, 0.1, masked=True),
    "vit_s_dp005_mask_0": _vit(512, 12, 0.05, masked=False),
    "vit_b": _vit(512, 24, 0.1, masked=True),
    "vit_b_dp005_mask_005": _vit(512, 24, 0.05, masked=True),
    "vit_l_dp005_mask_005": _vit(768, 24, 0.05, masked=True),
    "vit_h": _vit(1024, 48, 0.1, masked=False),
    "inception_v3": Network(INCEPTION, bn_eps=1e-3, kaiming=True, smallest_image=75),
}


def network_named(name: str) -> Network:
    """A built-in network, or a user's own. Nothing is imported."""
    if _OWN_NAME.fullmatch(name):
        return Network(OWN)
    if name not in NETWORKS:
        nearest = get_close_matches(name, NETWORKS, n=1)
        hint = f"Did you mean {nearest[0]}?" if nearest else "Name your own as module:function."
        raise UserError(f"network {name!r} is not one of {', '.join(NETWORKS)}. {hint}")
    return NETWORKS[name]


def same_layers(first: str, second: str) -> bool:
    """Whether two built-in networks differ at most in how they are trained."""
    if first not in NETWORKS or second not in NETWORKS:
        return False
    one, other = (replace(NETWORKS[name], drop_path=0, masked=False) for name in (first, second))
    return one == other
