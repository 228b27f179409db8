"""Whether two images show one person, by the thresholds that a model's file stores."""

from typing import Any

from oneflow_face.data.datasets.images import Images
from oneflow_face.data.datasets.options import UndecidedError
from oneflow_face.data.images.decode import image_shape
from oneflow_face.data.images.file import ImageError
from oneflow_face.errors import UserError
from oneflow_face.inference.detector import Detector, with_detector
from oneflow_face.inference.embed import unit
from oneflow_face.inference.embeddings import EmbedOptions, embed_images
from oneflow_face.inference.framing import TEMPLATE_SIDE
from oneflow_face.inference.images import AnyImage, GivenImages
from oneflow_face.inference.model import Model
from oneflow_face.weights.onnx_metadata import Threshold


class Comparer:
    """Compares pairs of images with one model, and any detector that is `framed_for` it."""

    def __init__(self, model: Model, detector: Detector | None, *, whole_images: bool) -> None:
        self._model, self._detector, self._whole_images = model, detector, whole_images

    def __call__(self, first: AnyImage, second: AnyImage, far: float | None) -> dict[str, Any]:
        """Return `cosine`, and `threshold`, `same` and `far`, which are None without thresholds."""
        point = _threshold_at(self._model, far)
        options = EmbedOptions(leave_out_faceless=False, whole_images=True)
        one, other = unit(embed_images(self._model, self._faces([first, second]), options)[0])
        cosine = min(max(float(one @ other), -1.0), 1.0)
        if point is None:
            return {"cosine": cosine, "threshold": None, "same": None, "far": None}
        same = cosine > point.threshold
        return {"cosine": cosine, "threshold": point.threshold, "same": same, "far": point.far}

    def _faces(self, given: list[AnyImage]) -> Images:
        images = GivenImages(given)
        if not (self._detector or self._whole_images):
            for row in range(len(images)):
                _require_crop(images, row, self._model.image_size)
        return with_detector(images, self._detector)


def _threshold_at(model: Model, far: float | None) -> Threshold | None:
    """Find the threshold that is stored for `far`, which defaults to the lowest."""
    points = {point.far: point for point in model.thresholds.points} if model.thresholds else {}
    if far is None:
        return points[min(points)] if points else None
    if not points:
        raise UserError(
            f"the model stores no thresholds, so it has none for FAR {far:g}. Write a file that "
            "does, with `oneflow-face export MODEL OUT.onnx --thresholds-from SET`."
        )
    if far not in points:
        stored = ", ".join(f"{each:g}" for each in sorted(points))
        raise UserError(
            f"the model stores no threshold for FAR {far:g}, only for {stored}. Choose one of "
            "those. A lower FAR needs an export with --thresholds-from a larger set."
        )
    return points[far]


def _require_crop(images: GivenImages, row: int, size: int) -> None:
    """Refuse all but an aligned face's size. Two images are too few to tell photos by shape."""
    try:
        photo = images.photo(row)
        height, width, *_ = image_shape(photo) if isinstance(photo, bytes) else photo.shape
    except (ImageError, OSError):
        return  # Embedding it gives the reason.
    if height != width or width not in (size, TEMPLATE_SIDE):
        raise UndecidedError(
            f"{images.locate(row)} is {width}x{height}, and the model takes a face that is aligned "
            f"at {size}x{size}. Add --detector FILE to find the face in a photo, or --whole-images "
            "if it is aligned already. In Python, give `load_model` detector or whole_images."
        )
