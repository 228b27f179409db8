"""Embedding with an ONNX file, ours or anyone's, through onnxruntime."""

import hashlib
import logging
import os
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from oneflow_face.errors import UserError

log = logging.getLogger(__name__)

CHECKSUM_KEY = "weights_sha256"
_TYPES = {"tensor(float)": np.float32, "tensor(float16)": np.float16}


def require_onnx(*more: str) -> None:
    missing = [name for name in ("onnx", "onnxruntime", *more) if find_spec(name) is None]
    if missing:
        raise UserError(
            f"ONNX files need {' and '.join(missing)}, which this Python does not have. "
            f"Run: pip install {' '.join(missing)}"
        )


def weights_checksum(model: Any) -> str:
    """Of a ModelProto's initializers. Only `inspect` asks, as optimisers keep a file's metadata."""
    digest = hashlib.sha256()
    for tensor in model.graph.initializer:
        digest.update(tensor.raw_data)
    return digest.hexdigest()


class OnnxEmbedder:
    """Callable like `Engine.embed`. The file's metadata says how to scale the input."""

    def __init__(self, path: Path, device: str = "auto", local_rank: int = 0) -> None:
        require_onnx()
        self._path = path
        self._session = _open_session(path, device, local_rank)
        inputs, outputs = self._session.get_inputs(), self._session.get_outputs()
        if len(inputs) != 1 or len(outputs) != 1 or not _takes_square_images(inputs[0]):
            found = ", ".join(f"{each.type} {each.shape}" for each in inputs)
            raise UserError(
                f"{path} takes {found} and has {len(outputs)} outputs. Give a recognition model, "
                "with one float input (batch, 3, size, size) of fixed size and one output."
            )
        self._input = inputs[0]
        batch, _, self.image_size, _ = self._input.shape
        self._fixed_batch = batch if isinstance(batch, int) and batch > 0 else None
        metadata = self._session.get_modelmeta().custom_metadata_map
        self._mean, self._std = _scaling(path, metadata)
        self._bgr = metadata.get("colour_order") == "BGR"
        black = np.zeros((1, self.image_size, self.image_size, 3), np.uint8)
        self.embedding_size: int = self._run(black).shape[1]

    def __call__(self, images: np.ndarray) -> np.ndarray:
        embeddings = np.empty((len(images), self.embedding_size), np.float32)
        batch = self._fixed_batch or len(images) or 1
        for start in range(0, len(images), batch):
            embeddings[start : start + batch] = self._run(images[start : start + batch])
        return embeddings

    def _run(self, images: np.ndarray) -> np.ndarray:
        batch = self._fixed_batch or len(images)
        planes = np.zeros((batch, 3, self.image_size, self.image_size), np.float32)
        planes[: len(images)] = (images[..., ::-1] if self._bgr else images).transpose(0, 3, 1, 2)
        planes -= self._mean
        planes /= self._std
        feed = {self._input.name: planes.astype(_TYPES[self._input.type], copy=False)}
        try:
            (output,) = self._session.run(None, feed)
        except Exception as error:  # onnxruntime's errors share no narrower base.
            raise UserError(
                f"{self._path} fails on a batch of {batch} ({error}). Export it again."
            ) from error
        return output.reshape(batch, -1)[: len(images)]


def _open_session(path: Path, device: str, local_rank: int) -> Any:
    import onnxruntime

    has_cuda = "CUDAExecutionProvider" in onnxruntime.get_available_providers()
    providers: list[Any] = ["CPUExecutionProvider"]
    if has_cuda and device != "cpu":
        providers.insert(0, ("CUDAExecutionProvider", {"device_id": local_rank}))
    options = onnxruntime.SessionOptions()
    # Files with a free batch often declare an output batch of 1, which warns on every run.
    options.log_severity_level = 3
    # The launcher shares the cores among ranks through this variable, which onnxruntime ignores.
    threads = os.environ.get("OMP_NUM_THREADS", "")
    options.intra_op_num_threads = int(threads) if threads.isdecimal() else 0
    try:
        session = onnxruntime.InferenceSession(str(path), options, providers=providers)
    except Exception as error:
        raise UserError(
            f"onnxruntime cannot load {path} ({error}). Copy it again, or upgrade onnxruntime."
        ) from error
    if device == "cuda" and "CUDAExecutionProvider" not in session.get_providers():
        raise UserError(
            "the device is cuda, but onnxruntime finds no GPU. Install onnxruntime-gpu, or use cpu."
        )
    return session


def _takes_square_images(declared: Any) -> bool:
    shape = declared.shape
    return (
        declared.type in _TYPES
        and len(shape) == 4
        and shape[1] == 3
        and isinstance(shape[2], int)
        and shape[2] == shape[3]
    )


def _scaling(path: Path, metadata: dict[str, str]) -> tuple[float, float]:
    """(mean, std) from the metadata, or else by the rule of the insightface package."""
    try:
        return float(metadata["input_mean"]), float(metadata["input_std"])
    except (KeyError, ValueError):
        import onnx

    names = [node.name for node in onnx.load(path, load_external_data=False).graph.node[:8]]
    subtracts = any(name.startswith(("Sub", "_minus")) for name in names)
    multiplies = any(name.startswith(("Mul", "_mul")) for name in names)
    mean, std = (0.0, 1.0) if subtracts and multiplies else (127.5, 127.5)
    log.info("%s records no input scaling, so it gets (RGB - %g) / %g.", path, mean, std)
    return mean, std
