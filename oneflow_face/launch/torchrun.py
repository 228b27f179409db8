"""torchrun's agent, which starts a node's ranks. It runs in a thread of the node's process.

That way the node's own signal handlers stay in force, and the ranks' parent is the node.

Each node's agent stands alone, as the nodes have joined already. torchrun's own rendezvous listens
on every interface, cannot be interrupted, and does not say who is missing.
"""

import logging
import os
import shutil
import sys
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from pathlib import Path

from oneflow_face.config.settings import EngineSettings, LaunchSettings
from oneflow_face.engines.select import backend_for
from oneflow_face.errors import UserError
from oneflow_face.system.background import in_thread
from oneflow_face.system.resources import rank_cpus


def worker_python(settings: LaunchSettings, node_python: str = sys.executable) -> str:
    variable = isinstance(settings, EngineSettings) and backend_for(settings).python_variable
    own = os.environ.get(variable) if variable else None
    return str(Path(settings.worker_python or own or node_python).expanduser())


def check_python(settings: LaunchSettings, node: int) -> None:
    if shutil.which(python := worker_python(settings)) is None:
        raise UserError(f"{python} cannot be run on node {node}. Check worker_python.")


def arguments(settings: LaunchSettings, folder: Path, python: str) -> list[str]:
    return [
        "--nnodes=1",
        f"--nproc-per-node={settings.device_num_per_node}",
        *["--rdzv-backend=c10d", f"--rdzv-endpoint={folder / 'rendezvous'}"],
        *["--rdzv-conf=store_type=file", "--local-addr=127.0.0.1"],
        f"--log-dir={folder / 'torchrun'}",
        *["--no-python", python, "-m", "oneflow_face.launch.rank", str(folder)],
    ]


@contextmanager
def agent(settings: LaunchSettings, folder: Path) -> Iterator["Future[dict[int, int]]"]:
    """Start the ranks. The future gets the exit codes of those that fail, by local rank."""
    defaults = {
        "OMP_NUM_THREADS": str(rank_cpus(settings.device_num_per_node)),
        # Huge pages spare a TLB miss for each sampled row, and most page faults.
        "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",
        "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",
        "TORCH_CPP_LOG_LEVEL": "ERROR",
    }
    added = {name: value for name, value in defaults.items() if name not in os.environ}
    os.environ.update(added)
    try:
        yield in_thread(_run, arguments(settings, folder, worker_python(settings)))
    finally:
        for name in added:
            os.environ.pop(name, None)


def _run(words: list[str]) -> dict[int, int]:
    from torch.distributed import run as torchrun
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    # Failures are reported once, in the JobResult.
    for name in list(logging.root.manager.loggerDict):
        if name.startswith(("torch.distributed.elastic", "torch.distributed.launcher")):
            logging.getLogger(name).setLevel(logging.CRITICAL)
    try:
        torchrun.run(torchrun.parse_args(words))
    except ChildFailedError as error:
        return {rank: failure.exitcode for rank, failure in error.failures.items()}
    return {}
