"""Finding the face in a photo, and aligning it.

A photo is searched from coarse to fine, until a face is large enough to be sure of the choice.
The best faces are then looked at again, upright and at the size that detectors are best at.
That gives the landmarks, and dismisses what only looked like a face.
"""

import cmath
import hashlib
import logging
import math
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property, partial
from itertools import product
from pathlib import Path

import numpy as np

from oneflow_face.data.datasets.images import Images
from oneflow_face.data.images.align import TEMPLATE, similarity
from oneflow_face.data.images.file import ImageError
from oneflow_face.data.images.photo import Photo
from oneflow_face.errors import UserError
from oneflow_face.inference.detector_network import DetectorNetwork, Face
from oneflow_face.system.resources import rank_cpus
from oneflow_face.weights.open import local_path

log = logging.getLogger(__name__)

MIN_FACE = 24
"""In the photo's pixels, as the geometric mean of a box's sides."""

_CENTRED_TEMPLATE = (TEMPLATE - TEMPLATE.mean(0)) @ (1, 1j)
_OVERVIEW, _OVERVIEW_MARGIN = 160, 16
_TILE, _TILE_OVERLAP = 640, 96
_SETTLED = 24
"""Detectors see faces of 12 pixels, so a search that finds this size has seen all its rivals."""
_CLOSE_UP, _GLANCE = 160, 96
_MOST_CLOSE_UPS = 8
_RIVAL = 0.6
"""A face with less than this share of the main one's prominence is only counted."""
_SAME_FACE = 0.5
_SMALL_PHOTO, _UPRIGHT = 256, math.radians(7)
"""In such a photo, close-ups would be most of the work. A clear, upright face is spared them."""
_TURN, _MOST_TURNS = math.radians(22), 6
_PIXELS_AT_ONCE = 100_000_000
_WORKSPACE_PIXELS = 6_000_000
"""What a run of the network counts as."""


class NoFaceError(ImageError):
    """A sound photo that has no face, or only one that is too small."""


class Detector:
    """Any number of threads may share it. They wait while too many pixels are at work."""

    def __init__(self, path: Path, device: str = "auto", local_rank: int = 0) -> None:
        self.path, self._network = path, DetectorNetwork(path, device, local_rank)
        self._room, self._pixels = threading.Condition(), 0

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(self.path.read_bytes()).hexdigest()

    def aligned(self, image: bytes | np.ndarray, size: int) -> tuple[np.ndarray, int]:
        """The main face of a file or of uint8 RGB, on the template; and how many were seen."""
        photo = Photo(image)
        with self._room_for(photo.width * photo.height + _WORKSPACE_PIXELS):
            face, count = self.find(photo)
            return photo.view(*_onto(face, TEMPLATE * (size / 112)), size), count

    def find(self, photo: Photo) -> tuple[Face, int]:
        """The large, central face, and how many were seen."""
        prominence = partial(_prominence, photo)
        faces: list[Face] = []
        main = None
        for scale, margin in _searches(photo):
            likely = _distinct(self._search(photo, scale, margin), known=faces)
            for rank, face in enumerate(sorted(likely, key=prominence, reverse=True)):
                outdone = main and prominence(face) < _RIVAL * prominence(main)
                if outdone or rank >= _MOST_CLOSE_UPS:
                    faces += [face] if face.score >= self._network.family.sure else []
                elif seen := self._confirmed(photo, face, scale):
                    faces += _distinct([seen], known=faces)
                    main = max(main or seen, seen, key=prominence)
            if main and main.size * scale >= _SETTLED:
                break
        if main is None:
            raise NoFaceError("no face was found")
        if main.size < MIN_FACE:
            raise NoFaceError(f"the face is too small: {int(main.size)} pixels, under {MIN_FACE}")
        return main, len(faces)

    def _search(self, photo: Photo, scale: float, margin: int) -> Iterator[Face]:
        """In tiles, so that the network's memory does not grow with the photo."""
        pixels = photo.scaled(scale)
        if margin:
            height, width = pixels.shape[:2]
            inner, pixels = pixels, np.zeros((height + 2 * margin, width + 2 * margin, 3), np.uint8)
            pixels[margin:-margin, margin:-margin] = inner
        spans = map(_tiles, pixels.shape[1::-1], self._network.fixed_size or (_TILE, _TILE))
        for across, down in product(*spans):
            # Places count from the middle of a pixel, so the corner that stays is at -0.5.
            shift = complex(margin - across.start, margin - down.start) + (scale - 1) * (0.5 + 0.5j)
            for face in _distinct(self._network(pixels[down, across])):
                yield face.before(scale, shift)

    def _confirmed(self, photo: Photo, face: Face, scale: float) -> Face | None:
        """`face`, which a search at `scale` found, as an upright close-up shows it."""
        family, small = self._network.family, max(photo.width, photo.height) <= _SMALL_PHOTO
        well_seen = _CLOSE_UP / 4 < face.size * scale < _CLOSE_UP * 3 / 4
        if small and well_seen and face.score >= family.clear and abs(_tilt(face)) < _UPRIGHT:
            return face
        if (swept := self._sweep(photo, face)) is None:
            return None
        seen = self._look(photo, *swept, _CLOSE_UP)
        return seen if seen and seen.score >= family.sure else None

    def _sweep(self, photo: Photo, face: Face) -> tuple[Face, float] | None:
        """The face at its surest, and its tilt.

        YuNet's landmarks show under a third of a tilt, and none beyond 50 degrees. Its score falls
        alike on both sides, though. So the view is turned each way until the face is lost, and
        the tilts that were seen are averaged by their scores.
        """
        sure, clear = self._network.family.sure, self._network.family.clear
        fading, first = (sure + clear) / 2, self._look(photo, face, 0, _GLANCE)
        seen = [first] if first else []
        for direction in (1, -1):
            before = first.score if first else 0
            for step in range(1, _MOST_TURNS + 1):
                turned = self._look(photo, first or face, direction * step * _TURN, _GLANCE)
                seen += [turned] if turned else []
                if turned is None or turned.score < min(fading, before):
                    break
                before = turned.score
        if not (seen := [each for each in seen if each.score > sure]):
            return None
        mean = sum(cmath.rect(each.score - sure, _tilt(each)) for each in seen)
        return max(seen, key=lambda each: each.score), cmath.phase(mean)

    def _look(self, photo: Photo, face: Face, tilt: float, side: int) -> Face | None:
        """What is found in a square that undoes `tilt`, and is half filled by `face`."""
        scale, middle = cmath.rect(side / 2 / face.size, -tilt), side * (0.5 + 0.5j)
        shift = middle - scale * face.centre
        found = self._network(photo.view(scale, shift, side))
        near = [each for each in found if abs(each.centre - middle) < side / 5]
        return max(near, key=lambda each: each.score).before(scale, shift) if near else None

    @contextmanager
    def _room_for(self, pixels: int) -> Iterator[None]:
        with self._room:
            self._room.wait_for(lambda: self._pixels + pixels <= max(_PIXELS_AT_ONCE, pixels))
            self._pixels += pixels
        try:
            yield
        finally:
            with self._room:
                self._pixels -= pixels
                self._room.notify_all()


def open_detector(path: str | Path, device: str = "auto", local_rank: int = 0) -> Detector:
    """Open YuNet or SCRFD, from an ONNX file or an `hf://` name."""
    path = local_path(path)
    if not path.is_file():
        raise UserError(f"{path} is not a file. Give the detector's .onnx file, or its hf:// name.")
    return Detector(path, device, local_rank)


def _searches(photo: Photo) -> Iterator[tuple[float, int]]:
    """Each search's scale and margin. Powers of two are what a JPEG decodes to."""
    longer = max(photo.width, photo.height)
    # The margin shows a face that fills the picture as a whole one.
    scale = (_OVERVIEW - 2 * _OVERVIEW_MARGIN) / longer
    yield scale, _OVERVIEW_MARGIN
    if scale < 1:
        for halvings in range(max(0, math.ceil(math.log2(longer / _TILE))), -1, -1):
            yield 0.5**halvings, 0


def _tiles(length: int, most: int) -> list[slice]:
    """Equal spans that overlap by more than any face that a coarser search would have missed."""
    count = max(1, math.ceil((length - _TILE_OVERLAP) / (most - _TILE_OVERLAP)))
    step = math.ceil((length - _TILE_OVERLAP) / count)
    return [slice(n * step, (n + 1) * step + _TILE_OVERLAP) for n in range(count)]


def _distinct(faces: Iterable[Face], known: Iterable[Face] = ()) -> list[Face]:
    """The surest of those that overlap, without any that is `known`."""
    kept = list(known)
    start = len(kept)
    for face in sorted(faces, key=lambda face: -face.score):
        if all(_overlap(face, other) < _SAME_FACE for other in kept):
            kept.append(face)
    return kept[start:]


def _overlap(a: Face, b: Face) -> float:
    """As a share of the smaller box, since a tile's edge may show only part of a face."""
    apart = a.centre - b.centre
    width = min((a.width + b.width) / 2 - abs(apart.real), a.width, b.width)
    height = min((a.height + b.height) / 2 - abs(apart.imag), a.height, b.height)
    return max(width, 0) * max(height, 0) / min(a.size, b.size) ** 2


def _prominence(photo: Photo, face: Face) -> float:
    """A face at the middle of an edge must be twice as wide as a central one to be taken."""
    across = 2 * face.centre.real / photo.width - 1
    down = 2 * face.centre.imag / photo.height - 1
    return face.size * face.score / (1 + across**2 + down**2)


def _tilt(face: Face) -> float:
    """Clockwise, of the template as it fits the landmarks best."""
    return cmath.phase(np.vdot(_CENTRED_TEMPLATE, face.landmarks))


def _onto(face: Face, template: np.ndarray) -> tuple[complex, complex]:
    return similarity(np.column_stack([face.landmarks.real, face.landmarks.imag]), template)


class DetectedImages(Images):
    """The same rows, which `load` as aligned faces. Landmarks that came with an image are used."""

    def __init__(self, images: Images, detector: Detector) -> None:
        self._images, self.detector = images, detector
        self.no_face: set[int] = set()
        self.several_faces: set[int] = set()
        self.load_threads, self.knows_people = min(16, rank_cpus()), images.knows_people
        for name in ("kind", "path", "labels", "numbered", "lengths", "skipped", "packed"):
            if hasattr(images, name):  # Images that a caller hands over have only labels.
                setattr(self, name, getattr(images, name))

    def load(self, row: int, out: np.ndarray) -> bool:
        if self._images.landmarks_of(row) is not None:
            return self._images.load(row, out)
        try:
            out[...], count = self.detector.aligned(self._images.photo(row), len(out))
        except NoFaceError:
            self.no_face.add(row)
            raise
        if count > 1:
            self.several_faces.add(row)
        return False

    def report(self) -> dict[str, int]:
        """Of the rows that were loaded so far."""
        return report_faces(len(self.no_face), len(self.several_faces))

    def __len__(self) -> int:
        return len(self._images)

    def image(self, row: int) -> bytes:
        return self._images.image(row)

    def locate(self, row: int) -> str:
        return self._images.locate(row)

    def name(self, row: int) -> str:
        return self._images.name(row)

    def source_path(self, row: int) -> str:
        return self._images.source_path(row)

    @property
    def has_paths(self) -> bool:
        return self._images.has_paths

    @cached_property
    def names(self) -> Mapping[int, str]:
        return self._images.names

    @property
    def root(self) -> Path:
        return self._images.root

    @property
    def pair_sets(self) -> list[Path]:
        return self._images.pair_sets


def with_detector(images: Images, detector: Detector | None) -> Images:
    return DetectedImages(images, detector) if detector else images


def detection_counts(images: Images) -> dict[str, int]:
    return images.report() if isinstance(images, DetectedImages) else {}


def report_faces(no_face: int, several_faces: int) -> dict[str, int]:
    """Log the choices that were made, and return the fields for a command's result."""
    if several_faces:
        log.info(f"Photos with several faces: {several_faces:,}. The large, central one is used.")
    return {"no_face": no_face, "several_faces": several_faces}
