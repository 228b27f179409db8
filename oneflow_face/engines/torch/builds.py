"""Whether the installed torch can use the GPUs that the driver shows, and which build can.

run.sh runs this module before anything is installed, so it loads with the standard library alone.
"""

import logging
import platform
import re
import shlex
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

from oneflow_face.errors import UserError
from oneflow_face.system.gpus import Gpu, Version, driver_cuda, driver_failure, visible_gpus

log = logging.getLogger(__name__)

TESTED_RELEASE = "2.13.0"
# A build runs on any driver of its major CUDA version: NVIDIA's "minor version compatibility".
_LEAST_DRIVER = {12: 525, 13: 580}


@dataclass(frozen=True)
class Build:
    cuda: Version
    architectures: Sequence[str]
    """The GPU architectures, as `torch.cuda.get_arch_list()` names them."""
    releases: Sequence[str] = ()
    """The releases of torch that are published in this build."""

    def has_code_for(self, gpu: Gpu, driver: Version) -> bool:
        for kind, major, minor, suffix in re.findall(
            r"(sm|compute)_(\d+)(\d)([af]?)", " ".join(self.architectures)
        ):
            target = int(major), int(minor)
            # The driver compiles PTX itself, and cannot read that of a later CUDA than its own.
            if target > gpu.capability or (kind == "compute" and driver < self.cuda):
                continue
            if suffix == "a" and target != gpu.capability:
                continue
            if target[0] == gpu.capability[0] or (kind == "compute" and not suffix):
                return True
        return False

    def runs_on(self, gpu: Gpu, driver: Version) -> bool:
        return driver[0] >= self.cuda[0] and self.has_code_for(gpu, driver)

    def pip_arguments(self, release: str = TESTED_RELEASE) -> list[str]:
        tag = f"cu{self.cuda[0]}{self.cuda[1]}"
        release = release if release in self.releases else TESTED_RELEASE
        # Without the local version, pip would take the installed build as good enough. The index
        # is an extra one so that torch's own requirements still come from the user's.
        index = f"https://download.pytorch.org/whl/{tag}"
        return [f"torch=={release}+{tag}", "--extra-index-url", index]


@dataclass(frozen=True)
class Mismatch:
    message: str
    """The cause and the remedy."""
    crashes: bool = False
    """Whether torch would take the GPU and fail at its first kernel, rather than see none."""


def published_builds(machine: str = platform.machine()) -> list[Build]:
    """List torch's builds, PyPI's first. The source is `PYTORCH_RELEASES_CODE_CC` in torch.cuda."""
    releases = "2.11.0", "2.12.0", "2.12.1", "2.13.0", "2.14.0", "2.14.1"
    table = [  # CUDA, architectures on x86_64 and on aarch64, releases
        ((13, 0), "75 80 86 90 100 120", "80 90 100 110 120", releases),
        ((12, 6), "50 60 70 75 80 86 90", "80 90", releases),
        ((12, 9), "75 80 86 90 100 120", "80 90 100 120", ("2.11.0", "2.12.1", "2.13.0")),
    ]
    return [
        Build(cuda, [f"sm_{sm}" for sm in (arm if machine == "aarch64" else x86).split()], found_in)
        for cuda, x86, arm, found_in in table
    ]


def best_build(gpus: Sequence[Gpu], driver: Version) -> Build:
    """Choose the build that runs on the most of these GPUs, and the earliest of equals."""
    return max(published_builds(), key=lambda build: sum(build.runs_on(g, driver) for g in gpus))


def find_mismatch(count: int | None = None) -> Mismatch | None:
    """Say why torch cannot use the first `count` visible GPUs. None means no obstacle."""
    import torch

    if failure := driver_failure():
        return Mismatch(
            f"the NVIDIA driver is installed but does not start ({failure}). Check nvidia-smi and "
            "CUDA_VISIBLE_DEVICES. After an update of the driver, reboot."
        )
    gpus, driver = visible_gpus()[:count], driver_cuda()
    if not gpus:
        return None
    name, available = f"torch {torch.__version__}", torch.cuda.is_available()
    remedy = _remedy(gpus, driver, torch.__version__.partition("+")[0])
    if torch.version.cuda is None:
        cause = f"the driver shows {gpus[0]}, but {name} is built without CUDA."
        return None if available else Mismatch(f"{cause} {remedy}")
    major, minor = map(int, torch.version.cuda.split(".")[:2])
    if not available and driver[0] < major:
        return Mismatch(
            f"the driver of {gpus[0]} is too old for {name}: it supports CUDA "
            f"{driver[0]}.{driver[1]}, and torch needs {_driver_for(major)}. {remedy}"
        )
    if not available:
        return Mismatch(
            f"the driver shows {gpus[0]}, but {name} cannot start CUDA. This prints its reason:\n"
            f"  {shlex.join([sys.executable, '-c', 'import torch; torch.cuda.init()'])}"
        )
    installed = Build((major, minor), torch.cuda.get_arch_list())
    for gpu in gpus:
        if installed.architectures and not installed.has_code_for(gpu, driver):
            built_for = ", ".join(installed.architectures)
            cause = f"{name} has no code for {gpu}: it is built for {built_for}."
            return Mismatch(f"{cause} {remedy}", crashes=True)
    return None


def check_build(wanted: str, count: int) -> None:
    """Refuse, or warn of the CPU, if `device=wanted` cannot have the first `count` GPUs."""
    if wanted == "cpu" or not (mismatch := find_mismatch(count)):
        return
    if wanted == "cuda" or mismatch.crashes:
        raise UserError(f"{mismatch.message}\nTo run without a GPU, use device=cpu.")
    _warn_once(mismatch.message)


@cache
def _warn_once(message: str) -> None:
    log.warning(
        "RUNNING ON THE CPU, WHICH IS FAR SLOWER\n%s\nNo GPU is used, because %s\n"
        "If the CPU is what you want, say device=cpu.\n%s",
        "!" * 79,
        message,
        "!" * 79,
    )


def _remedy(gpus: Sequence[Gpu], driver: Version, release: str) -> str:
    build = best_build(gpus, driver)
    if all(build.runs_on(gpu, driver) for gpu in gpus):
        command = [sys.executable, "-m", "pip", "install", *build.pip_arguments(release)]
        return f"This installs a build that fits:\n  {shlex.join(command)}"
    for build in published_builds():
        if all(build.has_code_for(gpu, build.cuda) for gpu in gpus):
            return f"No build fits this driver. Update it to {_driver_for(build.cuda[0])}."
    return (
        f"No build of torch {TESTED_RELEASE} has code for {' and '.join(map(str, gpus))}. Choose "
        "other GPUs with CUDA_VISIBLE_DEVICES, or see https://pytorch.org/get-started/locally/."
    )


def _driver_for(cuda: int) -> str:
    least = f" (version {_LEAST_DRIVER[cuda]} or newer)" if cuda in _LEAST_DRIVER else ""
    return f"one for CUDA {cuda}{least}"


if __name__ == "__main__":
    # For run.sh: what to give pip, or nothing where PyPI's build is as good as any.
    if (best := best_build(visible_gpus(), driver_cuda())) != published_builds()[0]:
        print(*best.pip_arguments())
