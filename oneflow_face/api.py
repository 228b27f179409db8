"""The Python interface. `oneflow_face` exports these names; mistakes raise `UserError`."""

import os
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from oneflow_face.config.load import load_settings
from oneflow_face.data.datasets.images import Images
from oneflow_face.data.datasets.open import open_images
from oneflow_face.data.formats.dataset_folder import NAME_MAP, read_name_map
from oneflow_face.inference.compare import Comparer
from oneflow_face.inference.detector import Detector, open_detector, with_detector
from oneflow_face.inference.embeddings import EmbedOptions, embed_images
from oneflow_face.inference.framing import framed_for
from oneflow_face.inference.images import AnyImage, GivenImages
from oneflow_face.inference.model import Model, open_model
from oneflow_face.system.console import recorded_messages
from oneflow_face.weights.open import choose_model, resolve_path
from oneflow_face.weights.run_files import run_of
from oneflow_face.weights.source import PYTHON_KEYWORDS, ModelSource


class FaceModel:
    """A trained backbone that turns images into embeddings. `load_model` returns one.

    Attributes:
        image_size: The side, in pixels, of the square that each image is fitted or aligned to.
        embedding_size: The number of values in an embedding.
        step: The training step of the weights, or None if the model does not record it.
    """

    def __init__(
        self,
        model: Model,
        folder: Path,
        step: int | None = None,
        detector: Detector | None = None,
        whole_images: bool = False,
    ) -> None:
        self._whole_images = whole_images
        self._model, self._folder, self._detector = model, folder, detector
        self._compare = Comparer(model, detector, whole_images=whole_images)
        self.step = model.step if step is None else step
        self.image_size = model.image_size
        self.embedding_size = model.embedding_size

    @cached_property
    def class_names(self) -> dict[int, str]:
        """The name of each training label. It is empty if the model has no `classes.csv`."""
        path = self._folder / NAME_MAP
        return (path.is_file() and read_name_map(path)) or {}

    def embed(
        self,
        images: AnyImage | Iterable[AnyImage],
        *,
        mirror: bool = False,
        normalise: bool = False,
        batch_size: int = 64,
    ) -> np.ndarray:
        """Embed one image, or several in their order.

        Args:
            images: An image, or an iterable of images. An image is a path, a file's bytes, a PIL
                image or a uint8 RGB array of shape (height, width, 3). Reverse OpenCV's BGR with
                `image[:, :, ::-1]`.
            mirror: Add the embedding of each mirror image, as `eval` does.
            normalise: Scale each embedding to length 1, so that dot products are cosines.
            batch_size: How many images the model takes at a time.

        Returns:
            A float32 array of shape (n, embedding_size) for n images, or (embedding_size,) for
            one image by itself.

        Raises:
            UserError: An image cannot be read, or the detector finds no face in it. No image is
                left out, as the rows must match the input. Whole photos are refused too, unless
                `load_model` was given `detector` or `whole_images`.
        """
        options = EmbedOptions(mirror, normalise, batch_size, leave_out_faceless=False)
        if isinstance(images, np.ndarray) and images.ndim == 4:
            return self._embed(GivenImages(images), options)[0]
        if isinstance(images, str | os.PathLike | bytes | np.ndarray | Image.Image):
            return self._embed(GivenImages([images]), options)[0][0]
        return self._embed(GivenImages(list(images)), options)[0]

    def embed_folder(
        self,
        source: str | os.PathLike[str],
        *,
        mirror: bool = False,
        normalise: bool = False,
        batch_size: int = 64,
    ) -> tuple[np.ndarray, list[str]]:
        """Embed a folder, a list or a dataset, in the order of the `embed` command.

        With a detector, a photo that shows no face is named in the log and left out.

        Args:
            source: The path of a folder of images, an image list or a dataset.
            mirror: Add the embedding of each mirror image, as `eval` does.
            normalise: Scale each embedding to length 1, so that dot products are cosines.
            batch_size: How many images the model takes at a time.

        Returns:
            A float32 array of shape (n, embedding_size), and the name of each row's image.

        Raises:
            UserError: The source or one of its images cannot be read. Whole photos are refused
                too, unless `load_model` was given `detector` or `whole_images`.
        """
        images = open_images(os.fspath(source), labelled=False)
        embeddings, rows = self._embed(images, EmbedOptions(mirror, normalise, batch_size))
        return embeddings, list(map(images.name, rows))

    def compare(self, a: AnyImage, b: AnyImage, *, far: float | None = None) -> dict[str, Any]:
        """Tell whether two images show the same person, as the `compare` command does.

        Args:
            a: An image, in any form that `embed` takes.
            b: Another image.
            far: A false accept rate for which `export --thresholds-from` stored a threshold. The
                default is the lowest that is stored.

        Returns:
            A dict of the embeddings' `cosine`, the `far` and its `threshold`, and `same`, which
            says whether the cosine is above it. All but `cosine` are None if the model stores no
            thresholds.

        Raises:
            UserError: No threshold is stored for `far`, an image cannot be read, or the detector
                finds no face in it. An image that is not a square of `image_size` or 112 pixels
                is refused too, unless `load_model` was given `detector` or `whole_images`.
        """
        return self._compare(a, b, far)

    def _embed(self, images: Images, options: EmbedOptions) -> tuple[np.ndarray, list[int]]:
        options = replace(options, whole_images=self._whole_images)
        return embed_images(self._model, with_detector(images, self._detector), options)


def load_model(
    path: str | os.PathLike[str],
    *,
    network: str | None = None,
    device: str = "auto",
    bgr: bool | None = None,
    detector: str | os.PathLike[str] | None = None,
    whole_images: bool = False,
) -> FaceModel:
    """Open a trained model, ready to embed images.

    Args:
        path: A run folder, `RUN:best`, a checkpoint, a file or folder of weights, an ONNX file, or
            `hf://OWNER/REPO/FILE`. A run folder stands for its latest weights.
        network: The network that the weights must fit. Built-in networks are recognised without
            it. Your own `module:function` is only run if you name it here.
        device: "cpu", "cuda", or "auto" to take a GPU if there is one.
        bgr: Whether the network takes BGR, for a file that does not record its colour order.
            Images are given as RGB either way.
        detector: The path or `hf://` name of YuNet's or SCRFD's ONNX file, which then finds and
            aligns the main face of each photo. If the model stores thresholds, faces are cropped
            like the set on which those were measured.
        whole_images: Shrink large photos whole instead of refusing them. A detector takes
            precedence over this.

    Returns:
        The model, as a `FaceModel`.

    Raises:
        UserError: The model or the detector is missing, damaged or of an unknown kind, it
            contradicts `network` or `bgr`, or the device is not available.
    """
    chosen = choose_model(resolve_path(os.fspath(path)).absolute())
    model = open_model(ModelSource(chosen.path, network, bgr, PYTHON_KEYWORDS), device)
    opened = None if detector is None else open_detector(os.fspath(detector), device)
    return FaceModel(
        model, run_of(chosen.path), chosen.step, framed_for(model, opened), whole_images
    )


def train(config: str | os.PathLike[str], **settings: Any) -> dict[str, Any]:
    """Run a training job, as the `train` command does, and wait for it to end.

    Args:
        config: The path of a config file, or the name of a preset.
        **settings: Config keys that override the file's, such as `batch_size=64`.

    Returns:
        The job's summary, with the fields that `train --json` prints.

    Raises:
        UserError: A setting, the config file or the data is wrong.
        JobError: The job was set up correctly but could not go on, as when a rank dies.
    """
    from oneflow_face.engines.select import check_engine
    from oneflow_face.launch.launcher import run_job
    from oneflow_face.training import job

    with recorded_messages() as notes:
        resolved = load_settings(os.fspath(config), settings)
    check_engine(resolved)
    return run_job(job.train, resolved, {"notes": notes})
