"""From a ModelSpec to a module, on whichever framework answers to the name `torch`."""

from pkgutil import resolve_name
from typing import Any

from oneflow_face.models.registry import network_named
from oneflow_face.models.spec import ModelSpec


def build_backbone(spec: ModelSpec) -> Any:
    """An `nn.Module` from scaled float images (n, 3, size, size) to embeddings (n, width).

    Its `stages()` are callables of about one block each, which chain to `forward`. The last is
    only the embedding layer, so that an engine can keep it in fp32. It takes a tensor; between
    the others there may be a tuple.

    A network named `module:function` is imported, so that name must come from the user.
    """
    return resolve_name(network_named(spec.network).family)(spec)
