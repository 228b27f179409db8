"""Embedding with an ONNX file, ours or anyone's, through onnxruntime."""

import hashlib
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from oneflow_face.errors import UserError
from oneflow_face.inference.onnx_session import open_session
from oneflow_face.weights.foreign.onnx_graph import Graph, recorded_scaling, require_onnx, takes_bgr

log = logging.getLogger(__name__)

CHECKSUM_KEY = "weights_sha256"
_TYPES = {"tensor(float)": np.float32, "tensor(float16)": np.float16}


def weights_checksum(model: Any) -> str:
    """Of a ModelProto's initializers. Only `inspect` asks, as optimisers keep a file's metadata."""
    digest = hashlib.sha256()
    for tensor in model.graph.initializer:
        digest.update(tensor.raw_data)
    return digest.hexdigest()


class OnnxEmbedder:
    """Callable like `Engine.embed`. The file's metadata or graph says how to scale the input."""

    def __init__(
        self, path: Path, device: str = "auto", local_rank: int = 0, *, bgr: bool = False
    ) -> None:
        require_onnx()
        self._path = path
        self._session = open_session(path, device, local_rank)
        inputs, outputs = self._session.get_inputs(), self._session.get_outputs()
        if len(inputs) != 1 or not _takes_square_images(inputs[0]):
            found = ", ".join(f"{each.type} {each.shape}" for each in inputs)
            raise UserError(
                f"{path} takes {found}. Give a recognition model, with one float input "
                "(batch, 3, size, size) of fixed size."
            )
        self._input, self._output = inputs[0], outputs[0].name
        batch, _, self.image_size, _ = self._input.shape
        self._fixed_batch = batch if isinstance(batch, int) and batch > 0 else None
        metadata = self._session.get_modelmeta().custom_metadata_map
        self.mean, self.std = recorded_scaling(metadata) or Graph(path).input_scaling()
        self.bgr = takes_bgr(path, metadata, bgr)
        black = np.zeros((self._fixed_batch or 1, self.image_size, self.image_size, 3), np.uint8)
        output = self._run(black)
        self.embedding_size: int = output.size // len(black)
        # Of several outputs the first is taken, and a detector's must not pass for an embedding.
        vector = (len(black), self.embedding_size)
        if len(outputs) > 1 and (output.shape not in (vector, (*vector, 1, 1)) or vector[1] == 1):
            raise UserError(
                f"the first of the {len(outputs)} outputs of {path} has shape {output.shape}. "
                "Give a recognition model, whose first output is the embedding."
            )
        if not (self._fixed_batch or self._takes_two(black.repeat(2, axis=0))):
            log.info("%s declares a free batch, but takes only one image at a time.", path)
            self._fixed_batch = 1

    def __call__(self, images: np.ndarray) -> np.ndarray:
        embeddings = np.empty((len(images), self.embedding_size), np.float32)
        batch = self._fixed_batch or len(images) or 1
        for start in range(0, len(images), batch):
            some = images[start : start + batch]
            embeddings[start : start + batch] = self._run(some).reshape(batch, -1)[: len(some)]
        return embeddings

    def feeds(self, images: np.ndarray, batch: int) -> Iterator[dict[str, np.ndarray]]:
        """The graph's inputs for these images, `batch` at a time if it has no size of its own."""
        batch = self._fixed_batch or batch
        return (self._feed(images[start : start + batch]) for start in range(0, len(images), batch))

    def _feed(self, images: np.ndarray) -> dict[str, np.ndarray]:
        batch = self._fixed_batch or len(images)
        planes = np.zeros((batch, 3, self.image_size, self.image_size), np.float32)
        planes[: len(images)] = (images[..., ::-1] if self.bgr else images).transpose(0, 3, 1, 2)
        planes -= self.mean
        planes /= self.std
        return {self._input.name: planes.astype(_TYPES[self._input.type], copy=False)}

    def _takes_two(self, images: np.ndarray) -> bool:
        try:
            return self._run(images).size == 2 * self.embedding_size
        except UserError:
            return False

    def _run(self, images: np.ndarray) -> np.ndarray:
        import onnxruntime

        options = onnxruntime.RunOptions()
        options.log_severity_level = 4  # It would print the error that it also raises.
        try:
            return self._session.run([self._output], self._feed(images), options)[0]
        except Exception as error:  # onnxruntime's errors share no narrower base.
            raise UserError(
                f"{self._path} fails on a batch of {len(images)} ({error}). Export it again."
            ) from error


def _takes_square_images(declared: Any) -> bool:
    shape = declared.shape
    return (
        declared.type in _TYPES
        and len(shape) == 4
        and shape[1] == 3
        and isinstance(shape[2], int)
        and shape[2] == shape[3]
    )
