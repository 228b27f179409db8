import logging
import socket
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from oneflow_face.distributed.context import RankContext
from oneflow_face.distributed.group import Group
from oneflow_face.inference.tile_device import NumpyDevice


@pytest.fixture
def on_ranks():
    """Call `work(context)` on so many ranks, as threads, and give their results in rank order."""

    def run(size, work):
        names = [f"rank {rank}" for rank in range(size)]
        links = {rank: socket.socketpair() for rank in range(1, size)}
        groups = [Group(0, names, {rank: ends[0] for rank, ends in links.items()})]
        groups += [Group(rank, names, {0: ends[1]}) for rank, ends in links.items()]

        def one(group):
            try:
                return work(RankContext(group=group))
            finally:
                group.close()

        with ThreadPoolExecutor(size) as pool:
            return list(pool.map(one, groups))

    return run


@pytest.fixture(params=["numpy", "torch"])
def device_with(request):
    """Makes a device with tiles of a given side. torch runs a GPU's code on CPU tensors."""
    if request.param == "numpy":
        return NumpyDevice
    from oneflow_face.inference.torch_device import TorchDevice

    return lambda tile: TorchDevice("cpu", tile)


@pytest.fixture
def warnings_logged(caplog, monkeypatch):
    """The text of the package's warnings, whether or not the program has taken over its logger."""
    monkeypatch.setattr(logging.getLogger("oneflow_face"), "propagate", True)
    return lambda: caplog.text


@pytest.fixture
def search_reference():
    """1:N figures by sorting whole rows, from each gallery's (cosines, which are mates)."""

    def figures(galleries, fpirs):
        ranks, best, impostors = [], [], []
        for cosines, mates in galleries:
            for scores, own in zip(cosines, mates, strict=True):
                if own.any():
                    ranks.append(1 + own[np.argsort(-scores)].argmax())
                (best if own.any() else impostors).append(scores.max())
        ranks, best = np.array(ranks), np.array(best)
        found = {"rank1": np.mean(ranks == 1), "rank5": np.mean(ranks <= 5)}
        for fpir in fpirs:
            threshold = sorted(impostors, reverse=True)[int(fpir * len(impostors))]
            found[f"fnir_at_fpir_{fpir:g}"] = np.mean((ranks > 1) | (best <= threshold))
        return found

    return figures
