"""A stand-in for CUDA graphs on the CPU, with the rules that make them hard to use.

A capture changes nothing. A replay repeats the captured operators on the very same memory, with
the Python values of the capture, and reading a value back during a capture is an error.
"""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from oneflow_face.engines.torch.device import Hardware


class Graph:
    capturing = None
    replays = 0

    def capture_begin(self, pool, capture_error_mode):
        assert Graph.capturing is None
        Graph.capturing, self.operators = self, []

    def capture_end(self):
        Graph.capturing = None

    @torch.no_grad()
    def replay(self):
        Graph.replays += 1
        for operator, arguments, options, result in self.operators:
            new = operator(*arguments, **options)
            for old, value in zip(tree_leaves(result), tree_leaves(new), strict=True):
                if old is not None and value is not None and old is not value:
                    old.data.copy_(value)


class Watched(TorchDispatchMode):
    """Autograd picks other formulas under any such mode, so plain steps need one to round alike."""

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        return operator(*arguments, **options or {})


class Capture(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        options = options or {}
        if operator.is_view:
            return operator(*arguments, **options)
        if operator.namespace == "c10d" or operator is torch.ops.aten._local_scalar_dense.default:
            raise RuntimeError(f"{operator} is not permitted when stream is capturing")
        if operator._schema.is_mutable:
            result = options.get("out", arguments[0]) if operator._schema.returns else None
        else:  # On copies, as BatchNorm's schema does not say that it changes its statistics.
            result = operator(*tree_map_only(torch.Tensor, torch.clone, arguments), **options)
        Graph.capturing.operators.append((operator, arguments, options, result))
        return result


def pretend(monkeypatch):
    """Graph mode is left uncompiled, so that the stand-in sees every operator."""
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    monkeypatch.setattr(Hardware, "has_graphs", True)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
    monkeypatch.setattr(torch.cuda, "stream", lambda _stream: Capture())
    for name in ("Stream", "graph_pool_handle", "synchronize", "empty_cache"):
        monkeypatch.setattr(torch.cuda, name, lambda: None)
    monkeypatch.setattr(Graph, "replays", 0)
