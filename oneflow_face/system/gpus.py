"""What the CUDA driver says of the visible GPUs, without a framework.

The driver itself applies CUDA_VISIBLE_DEVICES, so its indices are the frameworks' too.
"""

import ctypes
from collections.abc import Iterator
from dataclasses import dataclass

_COMPUTE_CAPABILITY_MAJOR, _COMPUTE_CAPABILITY_MINOR = 75, 76  # CUdevice_attribute
_NOTHING_AMISS = 0, 34, 100  # CUresult: success, the toolkit's stub library, no device.

Version = tuple[int, int]


@dataclass(frozen=True)
class Gpu:
    index: int
    name: str
    capability: Version

    def __str__(self) -> str:
        major, minor = self.capability
        return f"GPU {self.index} ({self.name}, compute capability {major}.{minor})"


def visible_gpus() -> list[Gpu]:
    gpus = []
    for index, (driver, device) in enumerate(_devices()):
        name, major, minor = ctypes.create_string_buffer(256), ctypes.c_int(), ctypes.c_int()
        driver.cuDeviceGetName(name, len(name), device)
        driver.cuDeviceGetAttribute(ctypes.byref(major), _COMPUTE_CAPABILITY_MAJOR, device)
        driver.cuDeviceGetAttribute(ctypes.byref(minor), _COMPUTE_CAPABILITY_MINOR, device)
        gpus.append(Gpu(index, name.value.decode(errors="replace"), (major.value, minor.value)))
    return gpus


def gpu_memory(index: int) -> int | None:
    """Return a GPU's memory in bytes, or None if there is no such GPU."""
    size = ctypes.c_size_t()
    for number, (driver, device) in enumerate(_devices()):
        if number == index and not driver.cuDeviceTotalMem_v2(ctypes.byref(size), device):
            return size.value
    return None


def gpu_generations() -> list[int]:
    """Return each GPU's major compute capability."""
    return [gpu.capability[0] for gpu in visible_gpus()]


def driver_cuda() -> Version:
    """Return the newest CUDA version that the driver supports, or (0, 0) without a driver."""
    version = ctypes.c_int()
    if driver := _driver():
        driver.cuDriverGetVersion(ctypes.byref(version))
    return version.value // 1000, version.value % 1000 // 10


def driver_failure() -> str | None:
    """Return the name of CUDA's error, if a driver is installed and does not start."""
    driver = _driver()
    if not driver or (status := driver.cuInit(0)) in _NOTHING_AMISS:
        return None
    name = ctypes.c_char_p()
    driver.cuGetErrorName(status, ctypes.byref(name))
    return name.value.decode() if name.value else f"error {status}"


def _driver() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None


def _devices() -> Iterator[tuple[ctypes.CDLL, ctypes.c_int]]:
    driver, count = _driver(), ctypes.c_int()
    if not driver or driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
        return
    for index in range(count.value):
        device = ctypes.c_int()
        driver.cuDeviceGet(ctypes.byref(device), index)
        yield driver, device
