"""The data plane: collectives on tensors, over NCCL on GPUs and gloo on CPUs."""

import logging
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from typing import Any, Literal

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from oneflow_face.distributed import nccl
from oneflow_face.distributed.context import RankContext
from oneflow_face.distributed.group import require_same
from oneflow_face.distributed.rendezvous import listen
from oneflow_face.engines.collective_check import check_collectives
from oneflow_face.engines.phases import Phases
from oneflow_face.engines.stopwatch import Stopwatch
from oneflow_face.engines.torch.behind_host import GpuStopwatch

log = logging.getLogger(__name__)

# The watchdog notices a lost or hung rank long before this, and can name it.
_TIMEOUT = timedelta(hours=12)

# torch 2.13 renames these two.
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


class Collectives:
    """The ranks of a process group.

    Without a group, each of the other `size - 1` ranks seems to send what this one does. Shapes,
    memory and arithmetic are then those of the real job, and the loss means nothing.
    """

    def __init__(
        self,
        group: dist.ProcessGroup | None = None,
        phases: Phases | None = None,
        size: int = 1,
        context: RankContext | None = None,
        wait_for_device: Callable[[], None] = lambda: None,
    ) -> None:
        self._group = group
        self._phases = phases or Phases()
        self._context, self._wait_for_device = context or RankContext(), wait_for_device
        self.rank = 0 if group is None else dist.get_rank(group)
        self.size = size if group is None else dist.get_world_size(group)
        self.defer: Callable[[Callable[[], None]], None] | None = None
        """While a step is recorded, each collective is passed to this function and is not run."""
        self.transport = ""
        """NCCL's version and the transports that it chose, for the log."""
        self.slow_transport: str | None = None
        """Set if NCCL has fallen back to TCP. It gives the remedy."""
        self.stopwatch = Stopwatch()
        """The time in collectives, most of which is the wait for the slowest rank."""
        self._all_reduces: list[Any] = []

    @contextmanager
    def alone(self) -> Iterator[None]:
        """Simulate the other ranks inside the block, so that a failure leaves none waiting."""
        group, self._group = self._group, None
        try:
            yield
        finally:
            self._group = group

    def all_gather(self, tensor: Tensor) -> Tensor:
        """Concatenate every rank's tensor, in rank order: (n, ...) -> (ranks * n, ...)."""
        if self.size == 1:
            return tensor
        if self._group is None:
            return torch.cat([tensor] * self.size)
        out = tensor.new_empty(self.size * len(tensor), *tensor.shape[1:])
        self._run(partial(_all_gather, out, tensor.contiguous(), group=self._group))
        return out

    def all_gather_stacked(self, tensor: Tensor) -> Tensor:
        """Stack every rank's tensor, in rank order: (...) -> (ranks, ...)."""
        return self.all_gather(tensor[None])

    def all_gather_with_gradient(self, tensor: Tensor) -> Tensor:
        """Do `all_gather_stacked` under autograd. Its backward is a reduce-scatter."""
        return _AllGather.apply(tensor, self)

    def reduce_scatter(self, tensor: Tensor) -> Tensor:
        """Sum over the ranks, and keep this rank's rows: (ranks * n, ...) -> (n, ...)."""
        if self.size == 1:
            return tensor
        if self._group is None:
            return tensor.chunk(self.size)[self.rank].clone()
        out = tensor.new_empty(len(tensor) // self.size, *tensor.shape[1:])
        self._run(partial(_reduce_scatter, out, tensor, group=self._group))
        return out

    def all_reduce(self, tensor: Tensor, operation: Literal["sum", "max"] = "sum") -> Tensor:
        """Return the sum or the maximum over the ranks. `tensor` may be overwritten with it."""
        if self.size == 1:
            return tensor
        if self._group is None:
            return tensor * self.size if operation == "sum" else tensor
        op = dist.ReduceOp.SUM if operation == "sum" else dist.ReduceOp.MAX
        self._run(partial(dist.all_reduce, tensor, op, group=self._group))
        return tensor

    def all_reduce_async(self, tensor: Tensor) -> None:
        """Start to sum in place over the ranks. `wait_for_all_reduces` finishes it."""

        def start() -> None:
            self._all_reduces.append(dist.all_reduce(tensor, group=self._group, async_op=True))

        if self._group is not None:
            self._run(start)

    def wait_for_all_reduces(self) -> None:
        def wait() -> None:
            while self._all_reduces:
                self._all_reduces.pop(0).wait()

        if self._group is not None:
            self._run(wait)

    def broadcast(self, tensor: Tensor) -> None:
        if self._group is not None:
            self._run(partial(dist.broadcast, tensor, group=self._group, group_src=0))

    def wait(self) -> None:
        """Call this before reading from the device, whose queue another rank may hold up."""
        with self._context.group.waiting("a collective"):
            self._wait_for_device()

    def _run(self, collective: Callable[[], object]) -> None:
        """Run a collective, and let the watchdog see that this rank waits for others.

        NCCL only queues a collective, and the host blocks at some later use of the device. During
        start-up the watchdog would take that for compiling, which has no time limit. The rank then
        waits for the device here instead.
        """

        def run() -> None:
            context = self._context
            unwatched = context.expects_slow_work and not context.group.waits_for
            with context.group.waiting("a collective"), self._phases("communication"):
                with self.stopwatch.running():
                    collective()
                if unwatched:
                    self._wait_for_device()

        if self.defer:
            self.defer(run)
        else:
            run()

    def close(self) -> None:
        if self._group is not None:
            dist.destroy_process_group(self._group)


class _AllGather(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, tensor: Tensor, collectives: Collectives) -> Tensor:
        context.collectives = collectives
        return collectives.all_gather_stacked(tensor).clone()

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return context.collectives.reduce_scatter(gradients[0].contiguous())[0], None


def join(context: RankContext, device: torch.device, phases: Phases) -> Collectives:
    """Form the job's process group, try each collective, and learn which way NCCL sends them."""
    if context.size == 1:
        return Collectives(phases=phases)
    advice = "Check `nvidia-smi` and CUDA_VISIBLE_DEVICES on both, or set device=cpu."
    require_same(context.group, {"the device": device.type}, advice)
    if device.type != "cuda":
        return _connect(context, device, phases)
    with nccl.watching_transports() as own:
        collectives = _connect(context, device, phases)
    transports = context.group.all_reduce_object(list(own), lambda said: list(set().union(*said)))
    version = ".".join(map(str, torch.cuda.nccl.version()))
    collectives.transport = f"NCCL {version} over {nccl.transports_text(transports)}"
    if found := context.group.first_found(nccl.fallback_to_tcp(own)):
        name, fallback = found
        collectives.slow_transport = f"For {name}, {fallback}"
        log.warning("%s", collectives.slow_transport)
    return collectives


def _connect(context: RankContext, device: torch.device, phases: Phases) -> Collectives:
    """Form the process group at a TCPStore of our own.

    torchrun's store would listen on every interface, and keeps the keys of an attempt that failed.
    """
    host, first = context.master_address, context.rank == 0
    listener: socket.socket | None = listen(host, context.engine_port) if first else None
    port = context.group.broadcast_object(listener.getsockname()[1] if listener else None)
    cuda = device.type == "cuda"
    with context.trying("joining the process group"):
        store = dist.TCPStore(
            host,
            port,
            context.size,
            is_master=first,
            timeout=_TIMEOUT,
            master_listen_fd=listener.detach() if listener else None,
        )
        dist.init_process_group(
            "nccl" if cuda else "gloo",
            store=store,
            rank=context.rank,
            world_size=context.size,
            timeout=_TIMEOUT,
            device_id=device if cuda else None,
        )
    wait = partial(torch.cuda.synchronize, device) if cuda else lambda: None
    collectives = Collectives(dist.group.WORLD, phases, context=context, wait_for_device=wait)
    if cuda:
        collectives.stopwatch = GpuStopwatch()
    check_collectives(context, partial(run_collective, collectives, device))
    return collectives


def run_collective(
    collectives: Collectives, device: torch.device, name: str, own: np.ndarray
) -> tuple[np.ndarray, float]:
    """Run the named collective for `collective_check`. Returns its result and its seconds."""
    tensor = torch.from_numpy(own).to(device)
    collectives.wait()
    started = time.perf_counter()
    if name == "all-gather":
        tensor = collectives.all_gather(tensor)
    elif name == "reduce-scatter":
        tensor = collectives.reduce_scatter(tensor)
    elif name == "broadcast":
        collectives.broadcast(tensor)
    else:
        collectives.all_reduce_async(tensor)
        collectives.wait_for_all_reduces()
    collectives.wait()
    seconds = time.perf_counter() - started
    return tensor.cpu().numpy(), seconds
