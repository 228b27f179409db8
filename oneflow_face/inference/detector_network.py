"""One run of a face detector's ONNX file, YuNet or SCRFD: pixels in, boxes and landmarks out."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from oneflow_face.errors import UserError
from oneflow_face.inference.onnx_session import open_session
from oneflow_face.weights.foreign.onnx_graph import require_onnx

_STRIDES = (8, 16, 32, 64, 128)
_YUNET_OUTPUTS = [f"{kind}_{s}" for kind in ("cls", "obj", "bbox", "kps") for s in _STRIDES[:3]]
_TYPES = {"tensor(float)": np.float32, "tensor(float16)": np.float16}
_SMALLEST_FIXED_SIDE = 160


@dataclass(frozen=True)
class Face:
    """Places are x + iy, in pixels."""

    score: float
    centre: complex
    width: float
    height: float
    landmarks: np.ndarray

    @property
    def size(self) -> float:
        return (self.width * self.height) ** 0.5

    def before(self, scale: complex, shift: complex) -> "Face":
        """This face of a view, in the picture whose place z the view shows at scale * z + shift."""
        centre, landmarks = (self.centre - shift) / scale, (self.landmarks - shift) / scale
        width, height = self.width / abs(scale), self.height / abs(scale)
        return Face(self.score, centre, width, height, landmarks)


Decoded = tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]
"""Of the likely anchors: their numbers and scores, and their boxes' centres and extents as x + iy,
in strides from the anchor."""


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
    """For each cell."""
    widths: tuple[int, ...]
    """An anchor's values in each kind of output. The landmarks come last."""
    bgr: bool
    mean: float
    std: float
    likely: float
    """The score from which a face is worth a closer look."""
    sure: float
    """The score that it must reach there."""
    clear: float
    """The score of most faces when they are upright."""


_YUNET = _Family(_decode_yunet, _STRIDES[:3], 1, (1, 1, 4, 10), True, 0, 1, 0.5, 0.75, 0.9)
_SCRFD_BY_OUTPUTS = {
    9: _Family(_decode_scrfd, _STRIDES[:3], 2, (1, 4, 10), False, 127.5, 128, 0.35, 0.5, 0.7),
    15: _Family(_decode_scrfd, _STRIDES, 1, (1, 4, 10), False, 127.5, 128, 0.35, 0.5, 0.7),
}


class DetectorNetwork:
    """Any thread may call it. A run takes one core, as photos are shared among threads."""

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
        """(width, height), to which smaller pictures are padded."""
        if fixed and min(width, height) < _SMALLEST_FIXED_SIDE:
            raise UserError(
                f"{path} takes only {width}x{height} pixels. Give a detector whose input is of "
                f"any size, or at least {_SMALLEST_FIXED_SIDE} pixels each way."
            )
        if not (fixed and self._free_the_size()):
            self._run(np.zeros((1, 1, 3), np.uint8))

    def __call__(self, pixels: np.ndarray) -> list[Face]:
        """The likely faces in uint8 RGB, each as often as anchors found it."""
        outputs, size = self._run(pixels)
        kept, scores, centres, extents = self.family.decode(outputs, self.family.likely)
        places, strides = (each[kept] for each in _anchors(self.family, *size))
        centres, extents = places + centres * strides, extents * strides
        points = places[:, None] + _complex(outputs[-1][kept].reshape(-1, 5, 2)) * strides[:, None]
        sound = np.isfinite(points.sum(1) + centres + extents)
        sound &= (extents.real > 0) & (extents.imag > 0)
        numbers = (each[sound].tolist() for each in (scores, centres, extents.real, extents.imag))
        return list(map(Face, *numbers, points[sound]))

    def _run(self, pixels: np.ndarray) -> tuple[list[np.ndarray], tuple[int, int]]:
        """Each kind of output as (anchors, values), and the size after padding with black."""
        family, step = self.family, self.family.strides[-1]
        width, height = self.fixed_size or (-(-side // step) * step for side in pixels.shape[1::-1])
        planes = np.zeros((1, 3, height, width), _TYPES[self._input.type])
        ordered = pixels[..., ::-1] if family.bgr else pixels
        planes[0, :, : pixels.shape[0], : pixels.shape[1]] = ordered.transpose(2, 0, 1)
        if family.mean:
            planes -= family.mean
            planes /= family.std
        try:
            outputs = self._session.run(self._outputs, {self._input.name: planes}, _quietly())
        except Exception as error:  # onnxruntime's errors share no narrower base.
            raise UserError(
                f"{self._path} fails on {width}x{height} pixels ({error}). Export it again."
            ) from error
        cells = [(width // stride) * (height // stride) for stride in family.strides]
        wanted = [count * family.anchors * values for values in family.widths for count in cells]
        if [output.size for output in outputs] != wanted:
            raise _not_a_detector(self._path, "its outputs have other sizes than theirs")
        levels = len(family.strides)
        return [
            np.concatenate(outputs[kind * levels :][:levels], axis=None).reshape(-1, values)
            for kind, values in enumerate(family.widths)
        ], (width, height)

    def _free_the_size(self) -> bool:
        """Often only the declaration fixes it. A face padded to 640x640 is 16 times the work."""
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
    """Each anchor's place and stride, in the order of the outputs."""
    grids = [
        stride * np.add.outer(1j * np.arange(height // stride), np.arange(width // stride))
        for stride in family.strides
    ]
    strides = np.repeat(family.strides, [grid.size * family.anchors for grid in grids])
    return np.concatenate(grids, axis=None).repeat(family.anchors), strides


@cache
def _quietly() -> Any:
    """A failure is raised, so onnxruntime need not print it too."""
    import onnxruntime

    options = onnxruntime.RunOptions()
    options.log_severity_level = 4
    return options


def _recognise(path: Path, session: Any) -> tuple[Any, list[str], _Family]:
    """The input, the outputs by kind and then by stride, and the family."""
    inputs, names = session.get_inputs(), [output.name for output in session.get_outputs()]
    if len(inputs) != 1 or inputs[0].type not in _TYPES or len(inputs[0].shape) != 4:
        raise _not_a_detector(path, "it does not take one float image")
    if set(names) == set(_YUNET_OUTPUTS):
        return inputs[0], _YUNET_OUTPUTS, _YUNET
    if len(names) in _SCRFD_BY_OUTPUTS:
        return inputs[0], names, _SCRFD_BY_OUTPUTS[len(names)]
    if len(names) in (6, 10):
        raise _not_a_detector(path, "it looks like an SCRFD without landmarks")
    if len(names) == 1:
        raise _not_a_detector(path, "it has one output, as a recognition model does")
    raise _not_a_detector(path, f"it has {len(names)} outputs")


def _not_a_detector(path: Path, reason: str) -> UserError:
    return UserError(
        f"{path} is neither YuNet nor SCRFD with five landmarks: {reason}. Give a detector such "
        "as face_detection_yunet_2023mar.onnx or buffalo_l's det_10g.onnx."
    )
