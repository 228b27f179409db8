"""An onnxruntime session, on a GPU where there is one."""

import os
from pathlib import Path
from typing import Any

from oneflow_face.errors import UserError


def open_session(
    model: Path | bytes, device: str, local_rank: int, threads: int | None = None
) -> Any:
    """`threads` is how many one run may use. Unset, it has this process's share of the cores."""
    import onnxruntime

    has_cuda = "CUDAExecutionProvider" in onnxruntime.get_available_providers()
    providers: list[Any] = ["CPUExecutionProvider"]
    if has_cuda and device != "cpu":
        providers.insert(0, ("CUDAExecutionProvider", {"device_id": local_rank}))
    options = onnxruntime.SessionOptions()
    # Files with a free batch often declare an output batch of 1, which warns on every run.
    options.log_severity_level = 3
    # The launcher shares the cores among ranks through this variable, which onnxruntime ignores.
    share = os.environ.get("OMP_NUM_THREADS", "")
    options.intra_op_num_threads = threads or (int(share) if share.isdecimal() else 0)
    source, name = (model, "the model") if isinstance(model, bytes) else (str(model), model)
    try:
        session = onnxruntime.InferenceSession(source, options, providers=providers)
    except Exception as error:
        raise UserError(
            f"onnxruntime cannot load {name} ({error}). Copy it again, or upgrade onnxruntime."
        ) from error
    if device == "cuda" and "CUDAExecutionProvider" not in session.get_providers():
        raise UserError(
            "the device is cuda, but onnxruntime finds no GPU. Install onnxruntime-gpu, or use cpu."
        )
    return session
