"""An onnxruntime session, on a GPU where there is one."""

import logging
import os
import shlex
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import numpy as np

from oneflow_face.errors import UserError
from oneflow_face.system.gpus import visible_gpus

log = logging.getLogger(__name__)

INPUT_TYPES = {"tensor(float)": np.float32, "tensor(float16)": np.float16}
_CUDA = "CUDAExecutionProvider"


def open_session(
    model: Path | bytes,
    device: str,
    local_rank: int,
    threads: int | None = None,
    *,
    sizes_vary: bool = False,
) -> Any:
    """Open a file or its bytes on `device`, which is auto, cpu or cuda.

    `threads` is how many one run may use, and defaults to this process's share of the cores.
    `sizes_vary` says that the input's size may change from one run to the next.
    """
    import onnxruntime

    options = onnxruntime.SessionOptions()
    # Files with a free batch often declare an output batch of 1, which warns on every run.
    options.log_severity_level = 3
    # The launcher shares the cores among ranks through this variable, which onnxruntime ignores.
    share = os.environ.get("OMP_NUM_THREADS", "")
    options.intra_op_num_threads = threads or (int(share) if share.isdecimal() else 0)
    source, name = (model, "the model") if isinstance(model, bytes) else (str(model), model)
    gpus = [] if device == "cpu" else visible_gpus()
    providers: list[Any] = ["CPUExecutionProvider"]
    # onnxruntime prints its troubles with CUDA on stdout, which is for results.
    with redirect_stdout(sys.stderr):
        if gpus and _CUDA in onnxruntime.get_available_providers():
            # The CUDA libraries that pip installed are on no search path.
            onnxruntime.preload_dlls()
            # cuDNN's algorithms are chosen again at every change of size.
            search = "HEURISTIC" if sizes_vary else "EXHAUSTIVE"
            cuda = {"device_id": local_rank % len(gpus), "cudnn_conv_algo_search": search}
            providers.insert(0, (_CUDA, cuda))
        try:
            session = onnxruntime.InferenceSession(source, options, providers=providers)
        except Exception as error:
            raise UserError(
                f"onnxruntime cannot load {name} ({error}). Copy it again, or upgrade onnxruntime."
            ) from error
    if device == "cuda" and _CUDA not in session.get_providers():
        cause = _why_no_gpu() if gpus else "no GPU is visible. Check CUDA_VISIBLE_DEVICES."
        raise UserError(f"the device is cuda, but {cause}\nTo run without a GPU, choose cpu.")
    return session


def run_session(
    session: Any, outputs: list[str], feed: dict[str, np.ndarray], failure: str
) -> list[np.ndarray]:
    """Return the named outputs. If the file cannot be run, the message starts with `failure`."""
    import onnxruntime

    options = onnxruntime.RunOptions()
    options.log_severity_level = 4  # It would print the error that it also raises.
    try:
        return session.run(outputs, feed, options)
    except Exception as error:  # onnxruntime's errors share no narrower base.
        raise UserError(f"{failure} ({error}). Export it again.") from error


def warn_of_idle_gpu(session: Any, path: Path, device: str) -> None:
    """Warn if a large network stays on the CPU beside a GPU, and so holds up everything else."""
    if device != "cpu" and _CUDA not in session.get_providers() and visible_gpus():
        log.warning("%s runs on the CPU, which is far slower, because %s", path, _why_no_gpu())


def _why_no_gpu() -> str:
    import onnxruntime

    if _CUDA in onnxruntime.get_available_providers():
        return (
            "onnxruntime-gpu cannot start CUDA. Install its build for the CUDA version that torch "
            "has, as https://onnxruntime.ai/docs/install/ describes."
        )
    # Both packages fill the same folder, so neither may be left in place.
    pip = shlex.join([sys.executable, "-m", "pip"])
    return (
        "the installed onnxruntime is built without CUDA. This replaces it:\n"
        f"  {pip} uninstall -y onnxruntime onnxruntime-gpu && {pip} install onnxruntime-gpu"
    )
