"""A stand-in for libcuda, with the signatures of cuda.h. Its handles are not its indices."""

import ctypes
import shutil
import subprocess

import pytest

_SOURCE = """
#include <stdio.h>
#include <stdlib.h>
static const int capabilities[] = {CAPABILITIES};
int cuInit(unsigned flags) {
    const char *visible = getenv("CUDA_VISIBLE_DEVICES");
    return visible && !*visible ? 100 : STATUS;
}
int cuGetErrorName(int status, const char **name) {
    *name = status == 803 ? "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH" : NULL;
    return !*name;
}
int cuDriverGetVersion(int *version) { *version = VERSION; return 0; }
int cuDeviceGetCount(int *count) { *count = sizeof capabilities / sizeof(int); return 0; }
int cuDeviceGet(int *device, int index) { *device = 8 + index; return 0; }
int cuDeviceTotalMem_v2(size_t *size, int device) { *size = (size_t)device << 33; return 0; }
int cuDeviceGetName(char *name, int length, int device) {
    snprintf(name, length, "Card %d", capabilities[device - 8]);
    return 0;
}
int cuDeviceGetAttribute(int *value, int name, int device) {
    int capability = capabilities[device - 8];
    *value = name == 75 ? capability / 10 : name == 76 ? capability % 10 : -1;
    return 0;
}
"""


def build_driver(folder, capabilities, version=13000, status=0):
    """`capabilities` are such as 86 for 8.6, and `version` such as 12040 for CUDA 12.4."""
    if not shutil.which("gcc"):
        pytest.skip("needs gcc")
    library = folder / "libcuda.so.1"
    values = {"CAPABILITIES": ",".join(map(str, capabilities)), "VERSION": version}
    defines = [f"-D{name}={value}" for name, value in (values | {"STATUS": status}).items()]
    build = ["gcc", "-shared", "-fPIC", *defines, "-xc", "-", "-o", library]
    subprocess.run(build, input=_SOURCE, text=True, check=True)
    return library


def use_driver(monkeypatch, folder, *arguments, **options):
    """Only `engines.gpus` sees it, and only in this process."""
    driver = ctypes.CDLL(str(build_driver(folder, *arguments, **options)))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr("oneflow_face.system.gpus._driver", lambda: driver)
