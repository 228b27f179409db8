"""The control plane's cost, with processes on this machine that run nothing else.

    python benchmarks/measure_control_plane.py [RANKS...]

Each rank joins as in a job, and runs a watchdog. The figures are rank 0's. All ranks share this
machine's cores, so its elapsed time includes the others' work, and its CPU time does not.
"""

import os
import socket
import sys
import time
from collections.abc import Callable
from statistics import median

from oneflow_face.config.settings import Settings
from oneflow_face.distributed import group as groups
from oneflow_face.distributed.context import RankContext
from oneflow_face.distributed.rendezvous import Rendezvous
from oneflow_face.distributed.token import new_token
from oneflow_face.launch.result import JobResult
from oneflow_face.launch.spec import require_same_settings
from oneflow_face.launch.watchdog import Watchdog
from oneflow_face.training.meter import Meter
from oneflow_face.training.news import News

REPEATS = 15
IDLE_SECONDS = 16


class Traffic:
    """Counts the bytes that rank 0's main group sends and receives."""

    def __init__(self, group: groups.Group) -> None:
        self.bytes, send, receive = 0, group.send, group.receive

        def counted_send(data: bytes, to: int) -> None:
            self.bytes += 8 + len(data)
            send(data, to)

        def counted_receive(source: int) -> bytes:
            self.bytes += 8 + len(data := receive(source))
            return data

        group.send, group.receive = counted_send, counted_receive


def run_rank(rank: int, rendezvous: Rendezvous) -> None:
    started, context, settings = time.perf_counter(), RankContext(), Settings()
    context.group, context.background, for_watchdog = rendezvous.join(rank)
    group, joined = context.group, time.perf_counter() - started
    watchdog = Watchdog(for_watchdog, context, settings, bool, lambda end: os._exit(end.status))
    traffic, news, meter = Traffic(group), News(settings, context), Meter(group, 1, float)

    def say(what: str, figure: str) -> None:
        if rank == 0:
            print(f"{group.size:5} ranks  {what:34} {figure}", flush=True)

    def measure(what: str, work: Callable[[], object], repeats: int = REPEATS) -> None:
        seconds, busy = [], []
        for _ in range(repeats):
            group.barrier()
            meter.restart()
            before, started, used = traffic.bytes, time.perf_counter(), time.thread_time()
            work()
            seconds.append(time.perf_counter() - started)
            busy.append(time.thread_time() - used)
        times = f"{1000 * median(seconds):9.2f} ms {1000 * median(busy):8.2f} ms of CPU"
        say(what, f"{times} {(traffic.bytes - before) / 1000:9.1f} kB")

    def ordinary_step() -> None:
        news.has_any()
        meter.count_step(0)
        context.beat()

    say("joining", f"{1000 * joined:9.0f} ms")
    measure("comparing the settings", lambda: require_same_settings(group, settings), 3)
    measure("an ordinary step", ordinary_step)
    measure("a step with a log line", meter.speed)
    measure("a step with news, or before a save", news.exchange)
    status = [False, 0.001, 0, [], [], None]
    measure("an all-gather of every status", lambda: group.all_gather_object(status), 3)
    group.barrier()
    used = time.process_time()
    time.sleep(IDLE_SECONDS)
    say("rank 0's watchdog", f"{(time.process_time() - used) / IDLE_SECONDS:9.1%} of a core")
    watchdog.finish(JobResult("done"))


def fork(work: Callable[..., None], *arguments: object) -> int:
    if process := os.fork():
        return process
    work(*arguments)
    os._exit(1)


def measure_on(size: int) -> None:
    with socket.create_server(("127.0.0.1", 0)) as reserved:
        port = reserved.getsockname()[1]
    names = [f"rank {rank}" for rank in range(size)]
    rendezvous = Rendezvous("ranks", "127.0.0.1", port, names, 120, new_token(), channels=3)
    processes = [fork(run_rank, rank, rendezvous) for rank in range(size)]
    if failed := sum(os.waitpid(process, 0)[1] != 0 for process in processes):
        sys.exit(f"{failed} of {size} ranks failed.")


if __name__ == "__main__":
    for ranks in sys.argv[1:] or (64, 256, 1024):
        measure_on(int(ranks))
