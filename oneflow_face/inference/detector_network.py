"""One run of a face detector's ONNX file, YuNet or SCRFD: pixels in, boxes and landmarks out."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from oneflow_face.errors import UserError
from oneflow_face.inference.onnx_embedder import require_onnx
from oneflow_face.inference.onnx_session import open_session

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


Level = tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, np.ndarray]
"""Of one stride's likely anchors: their numbers and scores, then the centres, extents and five
landmarks of their faces, as x + iy in strides from the anchor."""


def _yunet_levels(outputs: list[np.ndarray], threshold: float) -> Iterator[Level]:
    for level in range(3):
        classes, objects, boxes, points = outputs[level::3]
        scores = np.sqrt(classes.clip(0, 1) * objects.clip(0, 1)).ravel()
        kept = np.flatnonzero(scores >= threshold)
        boxes, points = boxes.reshape(-1, 4)[kept], points.reshape(-1, 5, 2)[kept]
        centres, extents = _complex(boxes[:, :2]), _complex(np.exp(boxes[:, 2:]))
        yield kept, scores[kept], centres, extents, _complex(points)


def _scrfd_levels(outputs: list[np.ndarray], threshold: float) -> Iterator[Level]:
    levels = len(outputs) // 3
    for level in range(levels):
        scores, boxes, points = outputs[level::levels]
        kept = np.flatnonzero(scores.ravel() >= threshold)
        # A box is the distances to its left, top, right and bottom.
        near, far = _complex(boxes.reshape(-1, 2, 2)[kept]).T
        landmarks = _complex(points.reshape(-1, 5, 2)[kept])
        yield kept, scores.ravel()[kept], (far - near) / 2, far + near, landmarks


def _complex(points: np.ndarray) -> np.ndarray:
    return points[..., 0].astype(np.float64) + 1j * points[..., 1]


@dataclass(frozen=True)
class _Family:
    levels: Callable[[list[np.ndarray], float], Iterator[Level]]
    strides: tuple[int, ...]
    anchors: int
    """For each cell."""
    widths: tuple[int, ...]
    """An anchor's values in each kind of output."""
    bgr: bool
    mean: float
    std: float
    likely: float
    """The score from which a face is worth a closer look."""
    sure: float
    """The score that it must reach there."""


_YUNET = _Family(_yunet_levels, _STRIDES[:3], 1, (1, 1, 4, 10), True, 0, 1, 0.5, 0.75)
_SCRFD_BY_OUTPUTS = {
    9: _Family(_scrfd_levels, _STRIDES[:3], 2, (1, 4, 10), False, 127.5, 128, 0.35, 0.5),
    15: _Family(_scrfd_levels, _STRIDES, 1, (1, 4, 10), False, 127.5, 128, 0.35, 0.5),
}


class DetectorNetwork:
    """Any thread may call it. A run takes one core, as photos are shared among threads."""

    def __init__(self, path: Path, device: str = "auto", local_rank: int = 0) -> None:
        require_onnx()
        self._path, self._session = path, open_session(path, device, local_rank, threads=1)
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
        if not (fixed and self._free_the_size(device, local_rank)):
            self._run(np.zeros((1, 1, 3), np.uint8))

    def __call__(self, pixels: np.ndarray) -> list[Face]:
        """The likely faces in uint8 RGB, each as often as anchors found it."""
        outputs, width = self._run(pixels)
        family, faces = self.family, []
        levels = family.levels(outputs, family.likely)
        for stride, (kept, scores, centres, extents, points) in zip(
            family.strides, levels, strict=True
        ):
            rows, columns = np.divmod(kept // family.anchors, width // stride)
            anchors = columns + 1j * rows
            centres, extents = (centres + anchors) * stride, extents * stride
            points = (points + anchors[:, None]) * stride
            numbers = (each.tolist() for each in (scores, centres, extents.real, extents.imag))
            sound = np.isfinite(points.sum(1) + centres + extents)
            faces += [
                face
                for face, finite in zip(map(Face, *numbers, points), sound, strict=True)
                if finite and min(face.width, face.height) > 0
            ]
        return faces

    def _run(self, pixels: np.ndarray) -> tuple[list[np.ndarray], int]:
        """The outputs, and the width after padding with black."""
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
        return outputs, width

    def _free_the_size(self, device: str, local_rank: int) -> bool:
        """Often only the declaration fixes it, and a face padded to 640x640 is 16 times the work."""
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
            self._session = open_session(model.SerializeToString(), device, local_rank, threads=1)
            self.fixed_size = None
            self._run(np.zeros((128, 384, 3), np.uint8))
            return True
        self._session, self.fixed_size = before
        return False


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
