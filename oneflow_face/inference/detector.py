"""Find the main face in a photo, and align it."""

import copy
import hashlib
import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from pathlib import Path

import numpy as np

from oneflow_face.data.datasets.images import Images
from oneflow_face.data.datasets.view import ImagesView
from oneflow_face.data.images.align import TEMPLATE, similarity
from oneflow_face.data.images.file import ImageError
from oneflow_face.data.images.photo import Photo
from oneflow_face.errors import UserError
from oneflow_face.inference.detector_network import DetectorNetwork, Face
from oneflow_face.inference.detector_search import VERSION, FaceSearch
from oneflow_face.system.resources import rank_cpus
from oneflow_face.weights.open import resolve_path

log = logging.getLogger(__name__)

MIN_FACE = 24
"""The smallest usable face, as the geometric mean of its box's sides in the photo's pixels."""

_PIXELS_AT_ONCE = 100_000_000
_WORKSPACE_PIXELS = 6_000_000
"""The memory of one run of the network, counted in pixels."""


class NoFaceError(ImageError):
    """A readable photo has no face, or only one that is too small."""


class Detector:
    """Threads may share a detector. They wait while too many pixels are decoded at once."""

    def __init__(self, path: Path, device: str = "auto", local_rank: int = 0) -> None:
        self.path, self._search = path, FaceSearch(DetectorNetwork(path, device, local_rank))
        self._room, self._pixels = threading.Condition(), 0
        self.template = TEMPLATE
        """Where the five landmarks go, in a face of 112 pixels."""

    def aligning_to(self, template: np.ndarray) -> "Detector":
        other = copy.copy(self)
        other.template = template
        return other

    @cached_property
    def digest(self) -> str:
        """Identify the file and the way that it is used, for caches of the faces found."""
        return hashlib.sha256(b"%d " % VERSION + self.path.read_bytes()).hexdigest()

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
            scale, shift = similarity(points, self.template * (size / 112))
            return photo.view(scale, shift, size), count

    def find(self, photo: Photo) -> tuple[Face, int]:
        """Return the large, central face, and the number of faces seen."""
        if (seen := self._search(photo)) is None:
            raise NoFaceError("no face was found")
        if (size := seen.face.size) < MIN_FACE:
            raise NoFaceError(f"the face is too small: {int(size)} pixels, under {MIN_FACE}")
        return seen.as_stored(), seen.faces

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
