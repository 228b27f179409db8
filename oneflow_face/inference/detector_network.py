"""One run of a face detector's ONNX file, YuNet or SCRFD: pixels in, boxes and landmarks out."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from oneflow_face.errors import UserError
from oneflow_face.inference.onnx_session import INPUT_TYPES, open_session, run_session
from oneflow_face.weights.foreign.onnx_graph import require_onnx

_STRIDES = (8, 16, 32, 64, 128)
_YUNET_OUTPUTS = [f"{kind}_{s}" for kind in ("cls", "obj", "bbox", "kps") for s in _STRIDES[:3]]
_SMALLEST_FIXED_SIDE = 160
_LOOKALIKES = {
    1: "it has one output, as a recognition model does",
    6: "it looks like an SCRFD without landmarks",
    10: "it looks like an SCRFD without landmarks",
}
"""What a wrong file probably is, by its number of outputs."""


@dataclass(frozen=True)
class Face:
    """One detection. Each point is the complex number x + iy, in pixels."""

    score: float
    centre: complex
    width: float
    height: float
    landmarks: np.ndarray

    @property
    def size(self) -> float:
        return (self.width * self.height) ** 0.5

    def in_photo(self, scale: complex, shift: complex) -> "Face":
        """Map this face back from a view that shows the photo's point z at scale * z + shift."""
        centre, landmarks = (self.centre - shift) / scale, (self.landmarks - shift) / scale
        width, height = self.width / abs(scale), self.height / abs(scale)
        return Face(self.score, centre, width, height, landmarks)


Decoded = tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]
"""The indices, scores, box centres and box sizes of the anchors that pass the threshold.
Centres and sizes are x + iy, in strides from the anchor."""


def _decode_yunet(outputs: list[np.ndarray], threshold: float) -> Decoded:
    classes, objects, boxes, _ = outputs
    scores = np.sqrt(np.maximum(classes * objects, 0)).ravel()
    kept = np.flatnonzero(scores >= threshold)
    return kept, scores[kept], _complex(boxes[kept, :2]), _complex(np.exp(boxes[kept, 2:]))


def _decode_scrfd(outputs: list[np.ndarray], threshold: float) -> Decoded:
    scores, boxes, _ = outputs
    kept = np.flatnonzero(scores >= threshold)
    # A box is the distances to its left, top, right and bottom.
    near, far = _complex(boxes[kept, :2]), _complex(boxes[kept, 2:])
    return kept, scores[kept, 0], (far - near) / 2, far + near


def _complex(points: np.ndarray) -> np.ndarray:
    return points[..., 0].astype(np.float64) + 1j * points[..., 1]


@dataclass(frozen=True)
class _Family:
    decode: Callable[[list[np.ndarray], float], Decoded]
    strides: tuple[int, ...]
    anchors: int
    """The number of anchors in each cell."""
    widths: tuple[int, ...]
    """How many values an anchor has in each kind of output. The landmarks come last."""
    bgr: bool
    mean: float
    std: float
    likely: float
    """The score from which a face is worth a closer look."""
    sure: float
    """The score that a face must reach in its close-up."""
    clear: float
    """The score of most faces when they are upright."""

    @property
    def fair(self) -> float:
        """The score below which a detection may well be a turned face, or no face."""
        return (self.sure + self.clear) / 2


_YUNET = _Family(
    _decode_yunet,
    strides=_STRIDES[:3],
    anchors=1,
    widths=(1, 1, 4, 10),
    bgr=True,
    mean=0,
    std=1,
    likely=0.5,
    sure=0.75,
    clear=0.9,
)
_SCRFD = _Family(
    _decode_scrfd,
    strides=_STRIDES[:3],
    anchors=2,
    widths=(1, 4, 10),
    bgr=False,
    mean=127.5,
    std=128,
    likely=0.35,
    sure=0.5,
    clear=0.7,
)
_SCRFD_BY_OUTPUTS = {9: _SCRFD, 15: replace(_SCRFD, strides=_STRIDES, anchors=1)}


class DetectorNetwork:
    """Any thread may call this network. A run takes one core, as threads share out the photos."""

    def __init__(self, path: Path, device: str = "auto", local_rank: int = 0) -> None:
        require_onnx()
        self._open = partial(
            open_session, device=device, local_rank=local_rank, threads=1, sizes_vary=True
        )
        self._path, self._session = path, self._open(path)
        self._input, self._outputs, self.family = _recognise(path, self._session)
        height, width = self._input.shape[2:]
        fixed = isinstance(width, int) and isinstance(height, int) and min(width, height) > 0
        self.fixed_size: tuple[int, int] | None = (width, height) if fixed else None
        """The (width, height) that smaller pictures are padded to, if the file needs one."""
        if fixed and min(width, height) < _SMALLEST_FIXED_SIDE:
            raise UserError(
                f"{path} takes only {width}x{height} pixels. Give a detector whose input is of "
                f"any size, or at least {_SMALLEST_FIXED_SIDE} pixels each way."
            )
        if not (fixed and self._make_size_dynamic()):
            self._run(np.zeros((1, 1, 3), np.uint8))

    def __call__(self, pixels: np.ndarray) -> list[Face]:
        """Return the likely faces in uint8 RGB, before non-maximum suppression."""
        outputs, (width, height) = self._run(pixels)
        kept, scores, centres, extents = self.family.decode(outputs, self.family.likely)
        positions, strides = (each[kept] for each in _anchors(self.family, width, height))
        centres, extents = positions + centres * strides, extents * strides
        points = (
            positions[:, None] + _complex(outputs[-1][kept].reshape(-1, 5, 2)) * strides[:, None]
        )
        valid = np.isfinite(points.sum(1) + centres + extents)
        valid &= (extents.real > 0) & (extents.imag > 0)
        return [
            Face(scores.item(at), centres.item(at), size.real, size.imag, points[at])
            for at, size in enumerate(extents.tolist())
            if valid[at]
        ]

    def _run(self, pixels: np.ndarray) -> tuple[list[np.ndarray], tuple[int, int]]:
        """Return each kind of output as (anchors, values), and the size after padding."""
        family, step = self.family, self.family.strides[-1]
        width, height = self.fixed_size or (-(-side // step) * step for side in pixels.shape[1::-1])
        planes = np.zeros((1, 3, height, width), INPUT_TYPES[self._input.type])
        ordered = pixels[..., ::-1] if family.bgr else pixels
        planes[0, :, : pixels.shape[0], : pixels.shape[1]] = ordered.transpose(2, 0, 1)
        if family.mean:
            planes -= family.mean
            planes /= family.std
        failure = f"{self._path} fails on {width}x{height} pixels"
        outputs = run_session(self._session, self._outputs, {self._input.name: planes}, failure)
        cells = [(width // stride) * (height // stride) for stride in family.strides]
        wanted = [count * family.anchors * values for values in family.widths for count in cells]
        if [output.size for output in outputs] != wanted:
            raise _not_a_detector(self._path, "its outputs have other sizes than theirs")
        levels = len(family.strides)
        return [
            np.concatenate(outputs[kind * levels :][:levels], axis=None).reshape(-1, values)
            for kind, values in enumerate(family.widths)
        ], (width, height)

    def _make_size_dynamic(self) -> bool:
        """Try a dynamic input size, as padding a close-up to 640 pixels is 16 times the work."""
        import onnx

        before = self._session, self.fixed_size
        # Whatever goes wrong, the file still works as it was declared.
        with suppress(Exception):
            model = onnx.load(self._path)
            (declared,) = (each for each in model.graph.input if each.name == self._input.name)
            for axis, name in ((2, "height"), (3, "width")):
                declared.type.tensor_type.shape.dim[axis].dim_param = name
            del model.graph.value_info[:]
            for output in model.graph.output:
                output.type.tensor_type.ClearField("shape")
            self._session = self._open(model.SerializeToString())
            self.fixed_size = None
            self._run(np.zeros((128, 384, 3), np.uint8))
            return True
        self._session, self.fixed_size = before
        return False


@lru_cache(32)
def _anchors(family: _Family, width: int, height: int) -> tuple[np.ndarray, np.ndarray]:
    """Return each anchor's position and stride, in the order of the outputs."""
    grids = [
        stride * np.add.outer(1j * np.arange(height // stride), np.arange(width // stride))
        for stride in family.strides
    ]
    strides = np.repeat(family.strides, [grid.size * family.anchors for grid in grids])
    return np.concatenate(grids, axis=None).repeat(family.anchors), strides


def _recognise(path: Path, session: Any) -> tuple[Any, list[str], _Family]:
    """Return the input, the outputs' names by kind and then by stride, and the family."""
    inputs, names = session.get_inputs(), [output.name for output in session.get_outputs()]
    if len(inputs) != 1 or inputs[0].type not in INPUT_TYPES or len(inputs[0].shape) != 4:
        raise _not_a_detector(path, "it does not take one float image")
    if set(names) == set(_YUNET_OUTPUTS):
        return inputs[0], _YUNET_OUTPUTS, _YUNET
    if len(names) in _SCRFD_BY_OUTPUTS:
        return inputs[0], names, _SCRFD_BY_OUTPUTS[len(names)]
    raise _not_a_detector(path, _LOOKALIKES.get(len(names), f"it has {len(names)} outputs"))


def _not_a_detector(path: Path, reason: str) -> UserError:
    return UserError(
        f"{path} is neither YuNet nor SCRFD with five landmarks: {reason}. Give a detector such "
        "as face_detection_yunet_2023mar.onnx or buffalo_l's det_10g.onnx."
    )
