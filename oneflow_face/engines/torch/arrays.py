"""Tensors across the engine interface, where bf16 is uint16."""

import numpy as np
import torch
from torch import Tensor


def to_array(tensor: Tensor) -> np.ndarray:
    """Return a C-ordered copy on the host."""
    copy = tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
    return (copy.view(torch.uint16) if copy.dtype == torch.bfloat16 else copy).numpy()


def to_tensor(array: np.ndarray) -> Tensor:
    tensor = torch.from_numpy(array if array.flags.writeable else array.copy())
    return tensor.view(torch.bfloat16) if tensor.dtype == torch.uint16 else tensor
