"""Fit a bare state dict to a user's `module:function`. It records no sizes, so they are tried."""

import logging
from collections import Counter
from dataclasses import replace

import numpy as np

from oneflow_face.errors import UserError
from oneflow_face.models.own import trial_state
from oneflow_face.models.spec import ModelSpec, Weights, check_weights
from oneflow_face.weights.foreign.state_dict import StateFile, several_backbones

log = logging.getLogger(__name__)

_IMAGE_SIZES = (112, *(size for size in range(16, 257, 8) if size != 112), 299)


def fit_own(file: StateFile, network: str, like: ModelSpec | None) -> tuple[ModelSpec, Weights]:
    """Return the spec `like`, or else the first that the weights fit, and those weights."""
    problems = []
    tried = [like] if like else [ModelSpec(network, image_size=size) for size in _IMAGE_SIZES]
    for spec in tried:
        state, width = trial_state(spec)
        weights = file.under(_prefix(file, state))
        weights = {k: a for k, a in state.items() if k.endswith("num_batches_tracked")} | weights
        if not like and weights.keys() == state.keys():
            found = _width(state, weights, spec.embedding_size)
            if found != spec.embedding_size:
                state, width = trial_state(replace(spec, embedding_size=found))
        try:
            check_weights({key: array.shape for key, array in state.items()}, weights)
            if isinstance(width, UserError):
                raise width
        except UserError as error:
            problems.append(error)
            if weights.keys() != state.keys():
                break
            continue
        if not like:
            spec = replace(spec, embedding_size=width)
            log.info("%s fits %s, and is run at %d pixels.", file.path, network, spec.image_size)
        return spec, {key: np.asarray(weights[key], state[key].dtype) for key in state}
    raise UserError(f"{file.path}: {problems[0]}")


def _prefix(file: StateFile, state: Weights) -> str:
    """Find the prefix under which the file has most of the module's keys."""
    votes: Counter[str] = Counter()
    for key in file.tensors:
        starts = (0, *(place + 1 for place, letter in enumerate(key) if letter == "."))
        votes.update(key[:start] for start in starts if key[start:] in state)
    best = [prefix for prefix, count in votes.items() if count == max(votes.values())]
    if len(best) > 1 and votes[best[0]] == len(state):
        raise several_backbones(best, file.path)
    return best[0] if best else ""


def _width(state: Weights, weights: Weights, asked: int) -> int:
    """Read the file's embedding size from the last axis where the module has `asked` instead."""
    sides = (
        found
        for key in reversed(state)
        for side, found in zip(state[key].shape, weights[key].shape, strict=False)
        if side == asked != found
    )
    return next(sides, asked)
