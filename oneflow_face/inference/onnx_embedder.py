"""Embedding with an ONNX file, ours or anyone's, through onnxruntime."""

import logging
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from oneflow_face.errors import UserError
from oneflow_face.inference.embed import unit
from oneflow_face.inference.onnx_session import open_session, run_session, warn_of_idle_gpu
from oneflow_face.weights.foreign.onnx_graph import Graph, require_onnx
from oneflow_face.weights.foreign.onnx_input import image_input, input_scaling, takes_bgr
from oneflow_face.weights.onnx_metadata import stated_step, valid_thresholds
from oneflow_face.weights.source import ModelSource

log = logging.getLogger(__name__)

_NAMED_AS_EMBEDDING = re.compile("emb|feat", re.IGNORECASE)
_MOST_CROSSTALK = 0.01
"""How far one image may move another's embedding, as a share of how far it moves its own."""


class OnnxEmbedder:
    """An `Embed` function. The file's metadata or graph says how to scale the input."""

    def __init__(
        self,
        source: ModelSource,
        device: str = "auto",
        local_rank: int = 0,
        *,
        image_size: int | None = None,
        scaling: tuple[np.ndarray, np.ndarray] | None = None,
    ) -> None:
        """`image_size` fills in a free size, and `scaling` overrides the file's mean and std."""
        require_onnx()
        self._path = path = source.path
        self._session = open_session(path, device, local_rank)
        outputs, graph = self._session.get_outputs(), Graph(path)
        self.step = stated_step(graph.own_metadata)
        self.input, self._output = image_input(graph, image_size), outputs[0].name
        self.image_size, self._fixed_batch = self.input.size, self.input.batch
        self.mean: float | np.ndarray
        self.std: float | np.ndarray
        self.mean, self.std = scaling or input_scaling(graph)
        self.bgr = takes_bgr(source, graph.metadata)
        self._by_columns = False
        self.embedding_size = self._find_embedding([each.name for each in outputs])
        # Dynamic quantisation takes its ranges from the whole batch, so images affect each other.
        dynamic = any(node.op_type.startswith("DynamicQuantize") for node in graph.model.graph.node)
        if not self._fixed_batch and (dynamic or not self._takes_two()):
            log.info("%s declares a free batch, but must take one image at a time.", path)
            self._fixed_batch = 1
        self._find_layout()
        self.thresholds = valid_thresholds(graph.model, path)
        warn_of_idle_gpu(self._session, path, device)

    def __call__(self, images: np.ndarray) -> np.ndarray:
        embeddings = np.empty((len(images), self.embedding_size), np.float32)
        batch = self._fixed_batch or len(images) or 1
        for start in range(0, len(images), batch):
            some = images[start : start + batch]
            (output,) = self._run(some)
            embeddings[start : start + batch] = self._rows(output)[: len(some)]
        return embeddings

    def feeds(self, images: np.ndarray, batch: int) -> Iterator[dict[str, np.ndarray]]:
        """Yield the graph's inputs for these images, `batch` at a time unless its own is fixed."""
        batch = self._fixed_batch or batch
        return (self._feed(images[start : start + batch]) for start in range(0, len(images), batch))

    def _feed(self, images: np.ndarray) -> dict[str, np.ndarray]:
        batch = self._fixed_batch or len(images)
        pixels = np.zeros((batch, self.image_size, self.image_size, 3), np.float32)
        pixels[: len(images)] = images
        pixels -= self.mean
        pixels /= self.std
        pixels = pixels[..., ::-1] if self.bgr else pixels
        pixels = pixels if self.input.channels_last else pixels.transpose(0, 3, 1, 2)
        return {self.input.name: np.ascontiguousarray(pixels, self.input.dtype)}

    def _rows(self, output: np.ndarray) -> np.ndarray:
        width = self.embedding_size
        return output.reshape(width, -1).T if self._by_columns else output.reshape(-1, width)

    def _find_embedding(self, names: list[str]) -> int:
        """Check that the first output is the embedding, and return its width."""
        batch = self._fixed_batch or 1
        first, *others = self._run(_probe_images(batch, self.image_size), names)
        if not first.size or first.size % batch or (others and not _is_vectors(first, batch)):
            raise UserError(
                f"the first of the {len(names)} outputs of {self._path} has shape {first.shape}. "
                "Give a recognition model, whose first output is the embedding."
            )
        for name, other in zip(names[1:], others, strict=True):
            another = _is_vectors(other, batch) and not _same_direction(first, other, batch)
            if another and not _NAMED_AS_EMBEDDING.search(names[0]):
                raise UserError(
                    f"the outputs {names[0]!r} and {name!r} of {self._path} could each be the "
                    "embedding. Keep only the right one, with onnx.utils.extract_model."
                )
        return first.size // batch

    def _takes_two(self) -> bool:
        try:
            return self._run(_probe_images(2, self.image_size))[0].size == 2 * self.embedding_size
        except UserError:
            return False

    def _find_layout(self) -> None:
        """Find whether embeddings are rows or columns, by changing one image of a batch."""
        images = _probe_images((self._fixed_batch or 2) + 1, self.image_size)
        (before,), (after,) = self._run(images[1:]), self._run(np.delete(images, 1, axis=0))
        if not (np.isfinite(before).all() and np.isfinite(after).all()):
            raise UserError(f"{self._path} gives embeddings that are not finite. Export it again.")
        change = after.astype(np.float64) - before
        if not change.any():
            found = "the same embedding" if before.any() else "only zeros"
            raise UserError(
                f"{self._path} gives {found} for different images. Check its weights, and export "
                "it again."
            )
        for by_columns in (False, True):
            self._by_columns = by_columns
            own, *others = np.linalg.norm(self._rows(change), axis=1)
            if max(others, default=0) <= _MOST_CROSSTALK * own:
                return
        raise UserError(
            f"in the output {before.shape} of {self._path}, an image's embedding depends on the "
            "other images of its batch. Export it in evaluation mode, as (batch, width)."
        )

    def _run(self, images: np.ndarray, outputs: list[str] | None = None) -> list[np.ndarray]:
        failure = f"{self._path} fails on a batch of {len(images)}"
        return run_session(self._session, outputs or [self._output], self._feed(images), failure)


def _probe_images(count: int, size: int) -> np.ndarray:
    """Draw seeded patchworks, which differ in their mean colour too."""
    random, side = np.random.default_rng(0), -(-size // 8)
    colours = random.integers(32, 128, (count, 1, 1, 3), np.uint8)
    patches = colours + random.integers(96, size=(count, side, side, 3), dtype=np.uint8)
    return patches.repeat(8, axis=1).repeat(8, axis=2)[:, :size, :size]


def _is_vectors(output: Any, batch: int) -> bool:
    """Tell whether an output has a vector for each image, unlike a detector's or a norm."""
    if not isinstance(output, np.ndarray) or output.size <= batch:
        return False
    width = output.size // batch
    return output.shape in ((batch, width), (width, batch), (batch, width, 1, 1))


def _same_direction(first: np.ndarray, second: np.ndarray, batch: int) -> bool:
    """Tell whether two outputs differ only in length, as an embedding and its unit vector do."""
    one, other = (unit(each.reshape(batch, -1)) for each in (first, second))
    return one.shape == other.shape and np.allclose(one, other, atol=1e-2 / one.shape[1] ** 0.5)
