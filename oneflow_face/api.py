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
from oneflow_face.inference.detector import Detector, open_detector, with_detector
from oneflow_face.inference.embeddings import EmbedOptions, embed_images
from oneflow_face.inference.images import AnyImage, GivenImages
from oneflow_face.inference.model import Model, open_model
from oneflow_face.system.console import recorded_messages
from oneflow_face.weights.open import choose_model, local_path
from oneflow_face.weights.run_files import run_of
from oneflow_face.weights.source import PYTHON_KEYWORDS, ModelSource


class FaceModel:
    """A trained backbone, from `load_model`."""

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
        self.step = step
        """The training step of the weights, where that is known."""
        self.image_size = model.image_size
        self.embedding_size = model.embedding_size

    @cached_property
    def class_names(self) -> dict[int, str]:
        """The name of each training label, from a `classes.csv` beside the model; else empty."""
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
        """float32 (n, embedding_size) for n images, or (embedding_size,) for one by itself.

        An image is a path, a file's bytes, a PIL image or a uint8 RGB array (height, width, 3).
        `mirror` adds the mirror image's embedding, and `normalise` scales each row to length 1.
        With a detector, a photo that has no face is an error, as its row cannot be left out.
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
        """The embeddings and names of a folder or a dataset, as the `embed` command gives them."""
        images = open_images(Path(source), labelled=False)
        embeddings, rows = self._embed(images, EmbedOptions(mirror, normalise, batch_size))
        return embeddings, list(map(images.name, rows))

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
    """Open a run folder, `RUN:best`, a checkpoint, an ONNX file, or anyone's weights.

    `bgr` says whether the model takes BGR, where its file does not; images are still given as RGB.
    `detector` is YuNet's or SCRFD's ONNX file, which then finds and aligns each face. Both files
    may be `hf://` names. Without a detector, large photos need `whole_images` to be shrunk whole.
    """
    chosen = choose_model(local_path(os.fspath(path)).absolute())
    model = open_model(ModelSource(chosen.path, network, bgr, PYTHON_KEYWORDS), device)
    finder = None if detector is None else open_detector(os.fspath(detector), device)
    return FaceModel(model, run_of(chosen.path), chosen.step, finder, whole_images)


def train(config: str | os.PathLike[str], **settings: Any) -> dict[str, Any]:
    """Train from a config file or a preset, and return what `train --json` prints."""
    from oneflow_face.engines.select import check_engine
    from oneflow_face.launch.launcher import run_job
    from oneflow_face.training import job

    with recorded_messages() as notes:
        resolved = load_settings(os.fspath(config), settings)
    check_engine(resolved)
    return run_job(job.train, resolved, {"notes": notes})
