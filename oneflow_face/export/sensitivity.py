"""Choose the layers that stay in float, by the error that each one causes in int8.

Small errors of different layers add up. So each layer is tried alone, and those that cause most
error for their size stay in float, until the model is close enough or as large as it may be.
"""

import logging
from bisect import bisect_left
from collections.abc import Sequence
from typing import Any

import numpy as np

from oneflow_face.export.channel_ranges import Feed
from oneflow_face.export.qdq import Int8Layer, with_layers
from oneflow_face.inference.embed import unit
from oneflow_face.inference.onnx_session import open_session

log = logging.getLogger(__name__)

_ERROR_AIMED_AT = 0.003
"""One minus the mean cosine to the fp32 embeddings."""
_NEAR_BEST = 1.1
"""Where the aim is out of reach, the last tenth of the error is not worth more float layers."""
_MOST_GROUPS = 48
"""A deeper network's layers are tried a few neighbours at a time, which bounds the search."""
_RANKING_FEEDS, _CHECKING_FEEDS = 8, 24


def choose_int8_layers(
    model: Any, layers: list[Int8Layer], feeds: Sequence[Feed], most_bytes: int
) -> list[Int8Layer]:
    """Return the layers to quantise. Those left out do not take the file past `most_bytes`."""
    feeds = [feeds[row] for row in np.random.default_rng(0).permutation(len(feeds))]
    expected = _directions(model, feeds[:_CHECKING_FEEDS])

    def error(chosen: list[Int8Layer], count: int = _CHECKING_FEEDS) -> float:
        found = _directions(with_layers(model, chosen), feeds[:count])
        return float(1 - (found * expected[:count]).sum(1).mean())

    if (first_error := error(layers)) <= _ERROR_AIMED_AT:
        return layers
    log.info(
        "With all %d layers in int8 the cosine is %.4f. Looking for the most sensitive ones.",
        len(layers),
        1 - first_error,
    )
    splits = np.array_split(np.arange(len(layers)), min(len(layers), _MOST_GROUPS))
    groups = [[layers[row] for row in rows] for rows in splits]
    groups.sort(key=lambda group: -error(group, _RANKING_FEEDS) / _extra_bytes(group))

    # Each choice keeps one more group in float than the one before.
    choices, room = [layers], most_bytes - with_layers(model, layers).ByteSize()
    for group in groups:
        if _extra_bytes(group) <= room:
            room -= _extra_bytes(group)
            choices.append([layer for layer in choices[-1] if layer not in group])
    enough = max(_ERROR_AIMED_AT, _NEAR_BEST * error(choices[-1]))
    first = bisect_left(choices, True, hi=len(choices) - 1, key=lambda each: error(each) <= enough)
    return choices[first]


def _extra_bytes(layers: list[Int8Layer]) -> int:
    """Count what these layers add to the file in float, at four bytes a weight instead of one."""
    return 3 * sum(layer.weight_count for layer in layers)


def _directions(model: Any, feeds: Sequence[Feed]) -> np.ndarray:
    """Run the model as a user would, with integer kernels, and give a unit row for each feed."""
    session = open_session(model.SerializeToString(), "cpu", 0)
    embedding = [model.graph.output[0].name]
    return unit(np.stack([session.run(embedding, feed)[0].ravel() for feed in feeds]))
