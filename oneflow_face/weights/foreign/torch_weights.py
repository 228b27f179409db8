"""State dicts as `torch.save` writes them, such as arcface_torch's. Loading runs no code."""

import io
import pickle
import re
import warnings
import zipfile
from pathlib import Path

from oneflow_face.errors import UserError
from oneflow_face.models.spec import Weights
from oneflow_face.weights.foreign.state_dict import find_backbone


def read_torch_weights(path: Path) -> Weights:
    try:
        # Under OneFlow, `torch` is absent or is OneFlow itself, which has no such module.
        from torch.serialization import load
    except (ImportError, NotImplementedError) as error:
        raise UserError(
            f"{path} needs PyTorch, which this process does not have. Where it is installed, "
            "run `oneflow-face export` on it with an OUT that ends in .safetensors, and use that."
        ) from error
    import torch

    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Detected pickle protocol")
            # Mapping leaves a checkpoint's head and optimiser on the disk.
            saved = load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except Exception as error:  # A damaged file makes torch raise almost any type.
        raise UserError(_why_unreadable(path, error)) from error
    tensors = find_backbone(saved, torch.Tensor, path)
    return {
        key: (tensor.float() if tensor.is_floating_point() else tensor).numpy(force=True).copy()
        for key, tensor in tensors.items()
    }


def _why_unreadable(path: Path, error: Exception) -> str:
    wanted = re.search(r"GLOBAL (\S+)", str(error))
    if isinstance(error, pickle.UnpicklingError) and wanted:
        return (
            f"{path} asks for the Python object {wanted[1]}. That could run code, so the file is "
            "not loaded. Save only the weights: torch.save(backbone.state_dict(), path)."
        )
    return (
        f"{path} is not a whole PyTorch state dict ({type(error).__name__}). "
        "Check the path, or copy the file again."
    )


def write_torch_weights(path: Path, weights: Weights) -> None:
    import torch

    # In memory, the archive does not take the temporary file's name, and a full disk is an OSError.
    archive = io.BytesIO()
    torch.save({key: torch.tensor(array) for key, array in weights.items()}, archive)
    path.write_bytes(archive.getbuffer())
