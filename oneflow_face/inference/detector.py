"""Find the main face in a photo, and align it.

The photo is searched as an image pyramid, from coarse to fine, until a face is large enough to be
sure of the choice. The detector then runs again on an upright close-up of each candidate, at the
size that it is best at. That pass gives the landmarks, and dismisses false detections.
"""

import cmath
import hashlib
import logging
import math
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from itertools import product
from pathlib import Path

import numpy as np

from oneflow_face.data.datasets.images import Images
from oneflow_face.data.datasets.view import ImagesView
from oneflow_face.data.images.align import TEMPLATE, similarity
from oneflow_face.data.images.file import ImageError
from oneflow_face.data.images.photo import Photo
from oneflow_face.errors import UserError
from oneflow_face.inference.detector_network import DetectorNetwork, Face
from oneflow_face.system.resources import rank_cpus
from oneflow_face.weights.open import resolve_path

log = logging.getLogger(__name__)

MIN_FACE = 24
"""The smallest usable face, as the geometric mean of its box's sides in the photo's pixels."""

_CENTRED_TEMPLATE = (TEMPLATE - TEMPLATE.mean(0)) @ (1, 1j)
_OVERVIEW, _OVERVIEW_MARGIN = 160, 16
_TILE, _TILE_OVERLAP = 640, 96
_SETTLED = 24
"""A search that finds a face of this size ends the pyramid, as it sees all down to half of it."""
_CLOSE_UP, _SMALL_CLOSE_UP = 160, 96
_MOST_CLOSE_UPS = 8
_CONTENDER = 0.6
"""A face with less than this share of the main one's prominence is only counted."""
_NMS_OVERLAP = 0.5
_SMALL_PHOTO, _UPRIGHT = 256, math.radians(7)
"""In a photo this small, a clear face within this tilt needs no close-up, which saves most work."""
_TURN, _MOST_TURNS = math.radians(22), 6
_PIXELS_AT_ONCE = 100_000_000
_WORKSPACE_PIXELS = 6_000_000
"""The memory of one run of the network, counted in pixels."""


class NoFaceError(ImageError):
    """A readable photo has no face, or only one that is too small."""


class Detector:
    """Threads may share a detector. They wait while too many pixels are decoded at once."""

    def __init__(self, path: Path, device: str = "auto", local_rank: int = 0) -> None:
        self.path, self._network = path, DetectorNetwork(path, device, local_rank)
        self._room, self._pixels = threading.Condition(), 0

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(self.path.read_bytes()).hexdigest()

    def aligned(
        self,
        image: bytes | np.ndarray,
        size: int,
        find: Callable[[Photo], tuple[Face, int]] | None = None,
    ) -> tuple[np.ndarray, int]:
        """Return the main face of a file or uint8 RGB, aligned, and the number of faces seen.

        A caller that may know the face already gives its own `find`.
        """
        photo = Photo(image)
        with self._room_for(photo.width * photo.height + _WORKSPACE_PIXELS):
            face, count = (find or self.find)(photo)
            points = np.column_stack([face.landmarks.real, face.landmarks.imag])
            scale, shift = similarity(points, TEMPLATE * (size / 112))
            return photo.view(scale, shift, size), count

    def find(self, photo: Photo) -> tuple[Face, int]:
        """Return the large, central face, and the number of faces seen."""
        prominence = partial(_prominence, photo)
        faces: list[Face] = []
        main = None
        for scale, margin in _pyramid(photo):
            likely = _suppress(self._search(photo, scale, margin), known=faces)
            for rank, face in enumerate(sorted(likely, key=prominence, reverse=True)):
                outdone = main and prominence(face) < _CONTENDER * prominence(main)
                if outdone or rank >= _MOST_CLOSE_UPS:
                    faces += [face] if face.score >= self._network.family.sure else []
                elif seen := self._confirmed(photo, face, scale):
                    faces += _suppress([seen], known=faces)
                    main = max(main or seen, seen, key=prominence)
            if main and main.size * scale >= _SETTLED:
                break
        if main is None:
            raise NoFaceError("no face was found")
        if main.size < MIN_FACE:
            raise NoFaceError(f"the face is too small: {int(main.size)} pixels, under {MIN_FACE}")
        return main, len(faces)

    def _search(self, photo: Photo, scale: float, margin: int) -> Iterator[Face]:
        """Detect faces at one scale, in tiles, so that memory does not grow with the photo."""
        pixels = photo.scaled(scale)
        if margin:
            pixels = np.pad(pixels, ((margin, margin), (margin, margin), (0, 0)))
        width, height = self._network.fixed_size or (_TILE, _TILE)
        for across, down in product(
            _tiles(pixels.shape[1], width), _tiles(pixels.shape[0], height)
        ):
            # Coordinates count from the middle of a pixel, so the corner that stays is at -0.5.
            shift = complex(margin - across.start, margin - down.start) + (scale - 1) * (0.5 + 0.5j)
            for face in _suppress(self._network(pixels[down, across])):
                yield face.in_photo(scale, shift)

    def _confirmed(self, photo: Photo, face: Face, scale: float) -> Face | None:
        """Detect a candidate again in an upright close-up, or return None if it is no face."""
        family, small = self._network.family, max(photo.width, photo.height) <= _SMALL_PHOTO
        well_seen = _CLOSE_UP / 4 < face.size * scale < _CLOSE_UP * 3 / 4
        if small and well_seen and face.score >= family.clear and abs(_tilt(face)) < _UPRIGHT:
            return face
        if (rotated := self._best_rotation(photo, face)) is None:
            return None
        best, tilt = rotated
        seen = self._close_up(photo, best, tilt, _CLOSE_UP)
        return seen if seen and seen.score >= family.sure else None

    def _best_rotation(self, photo: Photo, face: Face) -> tuple[Face, float] | None:
        """Return the face's best detection among rotated views, and its tilt.

        YuNet's landmarks show under a third of a tilt, and none beyond 50 degrees, but its score
        falls alike on both sides. So the view is rotated each way until the face is lost, and the
        tilts that were seen are averaged by their scores.
        """
        sure, clear = self._network.family.sure, self._network.family.clear
        fading, first = (sure + clear) / 2, self._close_up(photo, face, 0, _SMALL_CLOSE_UP)
        seen = [first] if first else []
        for direction in (1, -1):
            before = first.score if first else 0
            for step in range(1, _MOST_TURNS + 1):
                turned = self._close_up(
                    photo, first or face, direction * step * _TURN, _SMALL_CLOSE_UP
                )
                seen += [turned] if turned else []
                if turned is None or turned.score < min(fading, before):
                    break
                before = turned.score
        if not (seen := [each for each in seen if each.score > sure]):
            return None
        mean = sum(cmath.rect(each.score - sure, _tilt(each)) for each in seen)
        return max(seen, key=lambda each: each.score), cmath.phase(mean)

    def _close_up(self, photo: Photo, face: Face, tilt: float, side: int) -> Face | None:
        """Detect `face` again in a square view that undoes `tilt`, and that it half fills."""
        scale, middle = cmath.rect(side / 2 / face.size, -tilt), side * (0.5 + 0.5j)
        shift = middle - scale * face.centre
        found = self._network(photo.view(scale, shift, side))
        near = [each for each in found if abs(each.centre - middle) < side / 5]
        return max(near, key=lambda each: each.score).in_photo(scale, shift) if near else None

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
    path = resolve_path(path)
    if not path.is_file():
        raise UserError(f"{path} is not a file. Give the detector's .onnx file, or its hf:// name.")
    return Detector(path, device, local_rank)


def _pyramid(photo: Photo) -> Iterator[tuple[float, int]]:
    """Yield each search's scale and margin. A JPEG decodes cheaply to powers of two."""
    longer = max(photo.width, photo.height)
    # The margin shows a face that fills the picture as a whole one.
    scale = (_OVERVIEW - 2 * _OVERVIEW_MARGIN) / longer
    yield scale, _OVERVIEW_MARGIN
    if scale < 1:
        for halvings in range(max(0, math.ceil(math.log2(longer / _TILE))), -1, -1):
            yield 0.5**halvings, 0


def _tiles(length: int, most: int) -> list[slice]:
    """Cut a side into equal spans, which overlap by any face that a coarser search would miss."""
    count = max(1, math.ceil((length - _TILE_OVERLAP) / (most - _TILE_OVERLAP)))
    step = math.ceil((length - _TILE_OVERLAP) / count)
    return [slice(n * step, (n + 1) * step + _TILE_OVERLAP) for n in range(count)]


def _suppress(faces: Iterable[Face], known: Iterable[Face] = ()) -> list[Face]:
    """Apply non-maximum suppression, and also drop the faces that overlap a `known` one."""
    kept = list(known)
    start = len(kept)
    for face in sorted(faces, key=lambda face: -face.score):
        if all(_overlap(face, other) < _NMS_OVERLAP for other in kept):
            kept.append(face)
    return kept[start:]


def _overlap(a: Face, b: Face) -> float:
    """Divide the intersection by the smaller box, since a tile may show only part of a face."""
    apart = a.centre - b.centre
    width = min((a.width + b.width) / 2 - abs(apart.real), a.width, b.width)
    height = min((a.height + b.height) / 2 - abs(apart.imag), a.height, b.height)
    return max(width, 0) * max(height, 0) / min(a.size, b.size) ** 2


def _prominence(photo: Photo, face: Face) -> float:
    """Rank faces so that one at the middle of an edge must be twice as wide as a central one."""
    across = 2 * face.centre.real / photo.width - 1
    down = 2 * face.centre.imag / photo.height - 1
    return face.size * face.score / (1 + across**2 + down**2)


def _tilt(face: Face) -> float:
    """Return the clockwise angle at which the template fits the landmarks best."""
    return cmath.phase(np.vdot(_CENTRED_TEMPLATE, face.landmarks))


class DetectedImages(ImagesView):
    """A view whose `load` gives aligned faces. An image's own landmarks spare it the detector.

    With `remember`, each photo is searched only once, and later loads of any size only align it.
    """

    def __init__(self, images: Images, detector: Detector, *, remember: bool = False) -> None:
        super().__init__(images)
        self.detector, self.load_threads, self._remember = detector, min(16, rank_cpus()), remember
        self._found: dict[int, tuple[Face, int, int] | str] = {}
        """Each row's face, count of faces and `Photo.divisor`, or else why it has no face."""
        self.no_face: set[int] = set()
        self.several_faces: set[int] = set()

    def load(self, row: int, out: np.ndarray) -> bool:
        if self.landmarks_of(row) is not None:
            return super().load(row, out)
        try:
            find = partial(self._find_once, row) if self._remember else None
            out[...], count = self.detector.aligned(self.photo(row), len(out), find)
        except NoFaceError:
            self.no_face.add(row)
            raise
        if count > 1:
            self.several_faces.add(row)
        return False

    def _find_once(self, row: int, photo: Photo) -> tuple[Face, int]:
        if row not in self._found:
            try:
                self._found[row] = *self.detector.find(photo), photo.divisor
            except NoFaceError as error:
                self._found[row] = str(error)
        if isinstance(found := self._found[row], str):
            raise NoFaceError(found)
        face, count, divisor = found
        photo.decode_at(1 / divisor)  # As finely as the search did, so that the pixels are equal.
        return face, count


def with_detector(images: Images, detector: Detector | None) -> Images:
    return DetectedImages(images, detector) if detector else images


def detection_counts(images: Images) -> dict[str, int]:
    """Report the faces of the rows that were loaded so far, if a detector loaded them."""
    if not isinstance(images, DetectedImages):
        return {}
    return report_faces(len(images.no_face), len(images.several_faces))


def report_faces(no_face: int, several_faces: int) -> dict[str, int]:
    """Log the choices that were made, and return the fields for a command's result."""
    if several_faces:
        log.info(f"Photos with several faces: {several_faces:,}. The large, central one is used.")
    return {"no_face": no_face, "several_faces": several_faces}
