"""NumPy has no bfloat16, so its bits are held as uint16."""

import numpy as np


def to_float32(array: np.ndarray) -> np.ndarray:
    """Widen bfloat16 bits exactly. A float32 array is returned as it is."""
    if array.dtype == np.uint16:
        return (array.astype(np.uint32) << np.uint32(16)).view(np.float32)
    return array
