"""State dicts as `torch.save` writes them, such as arcface_torch's. Loading runs no code."""

import io
import pickle
import re
import warnings
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import Any

import numpy as np

from oneflow_face.errors import UserError
from oneflow_face.models.spec import Weights
from oneflow_face.weights.foreign.state_dict import StateFile, flatten

# What trainers save beside the weights: scores, options and callbacks. None of it is imported.
_IGNORED_CLASSES = re.compile(
    r"numpy(\._?core\.multiarray\.(scalar|_reconstruct)|\.dtype|\.ndarray|\.dtypes\.\w+)"
    r"|(pytorch_lightning|lightning|lightning_fabric|omegaconf|easydict|pathlib|datetime)\.[\w.]+"
    r"|argparse\.Namespace|collections\.defaultdict|typing\.Any"
    r"|builtins\.(dict|list|int|float|str|bool)"
)
_SAVE_AGAIN = "Where it loads, save only the weights: torch.save(backbone.state_dict(), path)."


class _Ignored:
    """Stands in for an ignored class, and keeps nothing of the object."""

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, _: object) -> None:
        pass


class _PlainDict:
    """Turns a dict subclass, which may hold the weights, into one that torch can fill."""

    def __new__(cls, *_: object) -> Any:
        return OrderedDict()


def read_torch_file(path: Path) -> StateFile:
    try:
        # Under OneFlow, `torch` is absent or is OneFlow itself, which has no such module.
        from torch.serialization import load, safe_globals
    except (ImportError, NotImplementedError) as error:
        raise UserError(
            f"{path} needs PyTorch, which this process does not have. Where it is installed, "
            "run `oneflow-face export` on it with an OUT that ends in .safetensors, and use that."
        ) from error
    import torch

    stand_ins: dict[str, Any] = {}
    while True:
        try:
            allowed: list[Any] = [(kind, name) for name, kind in stand_ins.items()]
            with warnings.catch_warnings(), safe_globals(allowed):
                warnings.simplefilter("ignore")
                # Mapping leaves a checkpoint's head and optimiser on the disk.
                saved = load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
            break
        except Exception as error:  # A damaged file makes torch raise almost any type.
            name = _refused_global(error)
            if name in stand_ins or not _IGNORED_CLASSES.fullmatch(name):
                raise UserError(_why_unreadable(path, error)) from error
            stand_ins[name] = _PlainDict if name.lower().endswith("dict") else _Ignored
    arrays = {
        key: _array(tensor)
        for key, tensor in flatten(saved, torch.Tensor)
        if tensor.layout == torch.strided and not (tensor.is_quantized or tensor.is_meta)
    }
    return StateFile(path, arrays, isinstance(saved, dict) and "arch" in saved)


def _array(tensor: Any) -> np.ndarray:
    import torch

    if tensor.dtype == torch.bfloat16:
        return tensor.detach().view(torch.int16).numpy().view(np.uint16)
    is_float8 = tensor.is_floating_point() and tensor.element_size() == 1
    return (tensor.float() if is_float8 else tensor).numpy(force=True)


def _refused_global(error: Exception) -> str:
    """Return the name of the Python object that torch refused to load, or else nothing."""
    found = re.search(r"GLOBAL (\S+)", str(error))
    if not (found and isinstance(error, pickle.UnpicklingError)):
        return ""
    return found[1] if "." in found[1] else f"builtins.{found[1]}"


def _why_unreadable(path: Path, error: Exception) -> str:
    if isinstance(error, PermissionError):
        return f"{path} cannot be read ({error.strerror}). Check its permissions."
    if wanted := _refused_global(error):
        return (
            f"{path} asks for the Python object {wanted}. That could run code, so the file is "
            f"not loaded. {_SAVE_AGAIN}"
        )
    if "TorchScript" in str(error):
        return f"{path} is a TorchScript program, which could run code. {_SAVE_AGAIN}"
    if "Unsupported operand 149" in str(error):  # FRAME, with which those protocols start.
        return (
            f"{path} is pickled with protocol 4 or later, which PyTorch cannot load safely. "
            f"{_SAVE_AGAIN}"
        )
    if found := re.search(r"(Can only|Only|Trying to) (\w+ ){2,}.*", str(error)):
        return f"{path} holds an object that PyTorch cannot load safely ({found[0]}). {_SAVE_AGAIN}"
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
