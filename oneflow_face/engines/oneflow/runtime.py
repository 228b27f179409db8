"""Import OneFlow, which makes this process a rank of its job."""

import math
import os
import socket
import sys
import time

from oneflow_face.config.settings import Settings
from oneflow_face.distributed.context import RankContext
from oneflow_face.errors import RankLostError, UserError

VERSION = "0.9.0"
INSTALL_ADVICE = """In a clone of oneflow-face, on every node, run
    ./run.sh setup-oneflow
and start the job with ./run.sh. Or make an environment yourself:
    python3.10 -m venv .venv-oneflow && .venv-oneflow/bin/pip install ".[oneflow]"
and add worker_python=$PWD/.venv-oneflow/bin/python to the settings."""


def start_oneflow(settings: Settings, context: RankContext) -> None:
    """All ranks call this together."""
    _prepare_rendezvous(context, settings.connect_timeout)
    # Fatal errors only: below that, OneFlow calls the absence of a GPU an error.
    os.environ.setdefault("GLOG_minloglevel", "3")
    try:
        import oneflow as flow
    except Exception as error:  # A wrong NumPy, protobuf or cuDNN each fail in their own way.
        reason = str(error).partition("\n")[0]
        raise UserError(
            f"engine=oneflow needs OneFlow {VERSION}, which {sys.executable} cannot import "
            f"({type(error).__name__}: {reason}). {INSTALL_ADVICE}"
        ) from error
    if not flow.__version__.startswith(VERSION):
        raise UserError(
            f"engine=oneflow needs OneFlow {VERSION}, and {sys.executable} has "
            f"{flow.__version__}. {INSTALL_ADVICE}"
        )
    if settings.num_threads:
        flow.set_num_threads(settings.num_threads)
    flow.boxing.nccl.set_fusion_threshold_mbytes(math.ceil(settings.nccl_fusion_threshold_mb))
    flow.boxing.nccl.set_fusion_max_ops_num(settings.nccl_fusion_max_ops)


def _prepare_rendezvous(context: RankContext, timeout: float) -> None:
    """Set OneFlow's variables. It needs its own port, as torchrun's agent holds MASTER_PORT."""
    if "oneflow" in sys.modules:
        return
    port = context.group.broadcast_object(context.engine_port or _free_port())
    address = socket.gethostbyname(context.master_address)  # OneFlow takes only IPv4 digits.
    os.environ.update(
        MASTER_ADDR=address,
        MASTER_PORT=str(port),
        WORLD_SIZE=str(context.size),
        RANK=str(context.rank),
    )
    # OneFlow tells nodes apart by address, and derives the local rank that fits its own count.
    os.environ.pop("LOCAL_RANK", None)
    if context.rank != 0:
        _await_listener(address, port, timeout)


def _await_listener(address: str, port: int, timeout: float) -> None:
    """Wait for rank 0's port. OneFlow itself would sleep for ten seconds, holding the GIL."""
    deadline = time.monotonic() + timeout
    while True:
        try:
            socket.create_connection((address, port), timeout).close()
            return
        except OSError as error:
            if time.monotonic() > deadline:
                raise RankLostError(
                    f"rank 0's OneFlow did not answer at {address}:{port} in {timeout:g} s "
                    f"({error}). Check that the nodes can reach each other on every port."
                ) from error
            time.sleep(0.05)


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("", 0))
        return probe.getsockname()[1]
