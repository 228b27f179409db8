"""One rank: join the others, set the process up, and run the job under a watchdog.

torchrun starts this module with the node's folder as its argument.
"""

import ctypes
import logging
import os
import sys
import time
import traceback
from collections.abc import Callable
from concurrent.futures import wait
from contextlib import suppress
from dataclasses import replace
from ipaddress import ip_address
from pathlib import Path
from typing import NoReturn

import psutil

from oneflow_face.distributed.context import RankContext
from oneflow_face.distributed.group import Group
from oneflow_face.distributed.nccl import nccl_setting
from oneflow_face.distributed.rendezvous import Rendezvous
from oneflow_face.distributed.token import TOKEN, new_token
from oneflow_face.errors import JobError, RankLostError, UserError
from oneflow_face.launch.node_folder import NodeFolder
from oneflow_face.launch.placement import Placement
from oneflow_face.launch.result import JobResult
from oneflow_face.launch.signals import stop_requests, unless_stopped
from oneflow_face.launch.spec import JobSpec, master_address, rank_name, require_same_settings
from oneflow_face.launch.watchdog import Watchdog
from oneflow_face.system import atomic
from oneflow_face.system.background import in_thread
from oneflow_face.system.console import show_messages
from oneflow_face.system.resources import agree_on_cpus, own_allowance, rank_cpus, shares_of

# When a rank dies, its peers' collectives fail too. They wait this long for the true cause.
_ROOT_CAUSE_SECONDS = 1.5
_FAILURE_HOOK_SECONDS = 5.0
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4
_MOST_COMPILE_WORKERS = 32


class _WarningRecorder(logging.Handler):
    def __init__(self, context: RankContext) -> None:
        super().__init__(logging.WARNING)
        self._context = context

    def emit(self, record: logging.LogRecord) -> None:
        self._context.warnings.append(record.getMessage())


def run_rank(
    job: JobSpec,
    place: Placement,
    *,
    token: str,
    deliver: Callable[[JobResult], int],
    stop_asked: Callable[[], bool],
    launch_id: str = "",
) -> NoReturn:
    """Be one rank of the job. `deliver` gets the result, and returns the exit status."""
    settings = job.settings
    show_messages(logging.INFO if place.rank == 0 else logging.ERROR)
    set_up_rank_memory()
    context = RankContext(
        local_rank=place.local_rank,
        local_size=place.local_size,
        master_address=place.address,
        engine_port=place.engine_port,
        launch_id=launch_id,
    )
    logger = logging.getLogger("oneflow_face")
    logger.setLevel(logging.INFO)
    logger.addHandler(_WarningRecorder(context))

    def end(result: JobResult) -> NoReturn:
        status = result.status
        try:
            if result.kind != "done":
                # Hooks run in threads, as they may need a lock that the stuck main thread holds.
                hooks = [in_thread(hook, result.message) for hook in context.failure_hooks]
                wait(hooks, _FAILURE_HOOK_SECONDS)
                wait(list(map(in_thread, context.last_hooks)), _FAILURE_HOOK_SECONDS)
                result = replace(result, value=context.partial_result)
            status = deliver(result)
            sys.stdout.flush()
        finally:
            os._exit(status)

    with stop_requests() as signals:

        def must_stop() -> bool:
            return stop_asked() or signals.asked

        names = [rank_name(settings, rank) for rank in range(place.size)]
        timeout = settings.connect_timeout
        rendezvous = Rendezvous(
            "ranks",
            place.address,
            place.control_port,
            names,
            timeout,
            token=token,
            channels=3,
        )
        try:
            groups = unless_stopped(must_stop, lambda: rendezvous.join(place.rank))
        except (UserError, JobError) as error:
            end(JobResult.from_error(error))
        context.group, context.background, watchdog_group = groups
        watchdog = Watchdog(watchdog_group, context, settings, must_stop, end)
        watchdog.finish(_call_job(job, context))


def _call_job(job: JobSpec, context: RankContext) -> JobResult:
    settings, name = job.settings, context.group.names[context.rank]
    try:
        require_same_settings(context.group, settings)
        _share_cpus(context.group)
        if links := list(context.group.links.values()):
            # Rank 0's last link is to the last node, so this is where other nodes reach it.
            own = links[-1].getsockname()[0]
            context.master_address = context.group.broadcast_object(own)
            listed = settings.node_ips[context.rank // context.local_size]
            # A single node's address is not used, and so says nothing about its interface.
            choose_interface(listed if settings.num_nodes > 1 else own, own, context.master_address)
        value = job.function(settings, context, job.arguments)
        # A value that JSON cannot carry fails here, where it is reported as a crash.
        return JobResult.from_json(JobResult("done", value=value or {}).to_json())
    except JobError as error:
        time.sleep(_ROOT_CAUSE_SECONDS if isinstance(error, RankLostError) else 0)
        return JobResult.from_error(error)
    except (UserError, OSError) as error:
        if context.rank == 0:
            return JobResult("mistake", str(error))
        time.sleep(_ROOT_CAUSE_SECONDS)  # If all ranks make the mistake, rank 0 tells it.
        return JobResult("mistake", f"{name}: {error}")
    except Exception as error:
        time.sleep(_ROOT_CAUSE_SECONDS if context.size > 1 else 0)
        return JobResult("lost", f"{name} crashed: {error}\n{traceback.format_exc()}")


def set_up_rank_memory() -> None:
    """Tune the allocator. Call this before the first tensor: PyTorch reads its variable once."""
    keep_freed_memory()
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # Sampled rows miss the TLB on small pages.


def keep_freed_memory() -> None:
    """Have glibc reuse large blocks. Mapping them afresh each step can cost more than the maths.

    A user's own MALLOC_ variables win.
    """
    if not any(name.startswith("MALLOC_") for name in os.environ):
        with suppress(OSError, AttributeError):
            libc = ctypes.CDLL("libc.so.6")
            libc.mallopt(_M_MMAP_MAX, 0)
            libc.mallopt(_M_TRIM_THRESHOLD, -1)


def _share_cpus(group: Group) -> None:
    """Divide the CPUs among the ranks, and size their thread pools. The user's variables win."""
    agree_on_cpus(group.scatter_object(shares_of(group.gather_object(own_allowance()))))
    os.environ.setdefault("OMP_NUM_THREADS", str(rank_cpus()))
    # Inductor would give every rank a compile worker for each of the node's CPUs.
    workers = min(rank_cpus(), _MOST_COMPILE_WORKERS)
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", str(workers))


def choose_interface(*addresses: str) -> None:
    """Point gloo and NCCL at the interface of the first of these addresses that is this node's.

    Loopback comes last. The user's variables win, and so do NCCL's own files.
    """
    interfaces = {
        entry.address: name for name, entries in psutil.net_if_addrs().items() for entry in entries
    }
    own = [address for address in addresses if address in interfaces]
    if own:
        name = interfaces[min(own, key=lambda address: ip_address(address).is_loopback)]
        os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
        # NCCL lets any variable beat its files.
        if nccl_setting("NCCL_SOCKET_IFNAME") is None:
            os.environ["NCCL_SOCKET_IFNAME"] = f"={name}"


def main(folder: NodeFolder) -> NoReturn:
    os.dup2(2, 1)  # stdout belongs to the launcher's result.
    job, node_info = folder.read_job()
    settings, local_rank = job.settings, int(os.environ["LOCAL_RANK"])
    rank = node_info.node * settings.device_num_per_node + local_rank
    secrets = folder.take_secrets(local_rank)
    token = secrets.get(TOKEN) or new_token()  # If its node has died, the rank admits nobody.
    os.environ.update(secrets)
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(settings.world_size))
    place = Placement(
        rank=rank,
        size=settings.world_size,
        local_rank=local_rank,
        local_size=settings.device_num_per_node,
        address=master_address(settings),
        control_port=node_info.control_port,
        engine_port=node_info.engine_port,
    )

    def orphaned() -> bool:
        with suppress(psutil.Error):
            # `worker_python` may be a script that stays between the node and the rank.
            return node_info.node_pid not in (os.getppid(), psutil.Process(os.getppid()).ppid())
        return True

    def deliver(result: JobResult) -> int:
        if orphaned():
            atomic.remove(folder.path)
        with suppress(OSError):
            folder.write_result(rank, result)
        return result.status

    def stop_asked() -> bool:
        folder.heartbeat(rank)
        return folder.stop_asked() or orphaned()

    run_rank(
        job,
        place,
        token=token,
        deliver=deliver,
        stop_asked=stop_asked,
        launch_id=node_info.launch_id,
    )


if __name__ == "__main__":
    main(NodeFolder(Path(sys.argv[1])))
