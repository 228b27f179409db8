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

_STRIDE = 16
_USUAL_SIZES = (112, *(size for size in range(_STRIDE, 257, _STRIDE) if size != 112))
_IMAGE_SIZES = (*_USUAL_SIZES, *range(24, 257, _STRIDE), 299)


class _MisfitError(UserError):
    """The weights do not fit the network at one image size."""


class _OtherKeysError(_MisfitError):
    """The weights are another network's, so no image size can help."""


def fit_own(file: StateFile, network: str, like: ModelSpec | None) -> tuple[ModelSpec, Weights]:
    """Return the spec `like`, or else the only one that the weights fit, and those weights.

    An `embedding_size` of 0 in `like` is read from the weights.
    """
    problems: list[UserError] = []
    tried = [like] if like else [ModelSpec(network, 0, image_size=size) for size in _IMAGE_SIZES]
    for spec in tried:
        try:
            spec, weights = _fit(file, spec)
        except _MisfitError as error:
            problems.append(error)
            if isinstance(error, _OtherKeysError):
                break
            continue
        if not like:
            _refuse_other_sizes(file, spec)
            log.info("%s fits %s, and is run at %d pixels.", file.path, network, spec.image_size)
        return spec, weights
    raise UserError(f"{file.path}: {problems[0]}")


def _fit(file: StateFile, spec: ModelSpec) -> tuple[ModelSpec, Weights]:
    open_width = not spec.embedding_size
    spec = replace(spec, embedding_size=spec.embedding_size or ModelSpec.embedding_size)
    state, width = trial_state(spec)
    weights = file.under(_prefix(file, state))
    weights = {k: a for k, a in state.items() if k.endswith("num_batches_tracked")} | weights
    same_keys = weights.keys() == state.keys()
    if open_width and same_keys:
        found = _width(state, weights, spec.embedding_size)
        if found != spec.embedding_size:
            state, width = trial_state(replace(spec, embedding_size=found))
    try:
        check_weights({key: array.shape for key, array in state.items()}, weights)
        if isinstance(width, UserError):
            raise width
    except UserError as error:
        raise (_MisfitError if same_keys else _OtherKeysError)(str(error)) from error
    spec = replace(spec, embedding_size=width) if open_width else spec
    return spec, {key: np.asarray(weights[key], state[key].dtype) for key in state}


def _refuse_other_sizes(file: StateFile, spec: ModelSpec) -> None:
    """Refuse weights that fit the next usual size as well, as those before a global pool do."""
    for size in (spec.image_size + _STRIDE, spec.image_size - _STRIDE):
        try:
            _fit(file, replace(spec, image_size=size))
        except UserError:
            continue
        raise UserError(
            f"{file.path} fits {spec.network} at both {spec.image_size} and {size} pixels, and "
            "does not say which size it was trained at. `export` it to .safetensors or ONNX with "
            "--image-size, and use that file."
        )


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
