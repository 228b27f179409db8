"""Jobs that load no framework. As a program, this launches one as a command would."""

import json
import logging
import os
import signal
import sys
import threading
import time
from pathlib import Path

import psutil

from oneflow_face.config.settings import Settings
from oneflow_face.data.loader.loader import decode_threads
from oneflow_face.errors import UserError

log = logging.getLogger("oneflow_face.test")


def command(function, settings, arguments=None, node_rank=None):
    order = [f"{__name__}:{function}", settings, arguments or {}, node_rank]
    return [sys.executable, "-m", __name__, json.dumps(order, default=str)]


def ranks_in(folder, count):
    """The processes of a job of `count` ranks, once all are counting."""
    paths = [folder / f"pid-{rank}" for rank in range(count)]
    if all(path.exists() for path in paths):
        return [psutil.Process(int(path.read_text())) for path in paths]
    return None


def describe(settings, member, arguments):
    print("a stray print")
    variables = {name: os.environ.get(name) for name in arguments.get("variables", ())}
    ranks = member.group.share([member.rank, member.local_rank, member.local_size])
    return {"ranks": ranks, "variables": variables, "settings": settings.model_dump(mode="json")}


def cpus(settings, member, arguments):
    return {"ranks": member.group.share([decode_threads(settings), os.environ["OMP_NUM_THREADS"]])}


def count(settings, member, arguments):
    """Take steps until asked to stop. Each attempt meets the next of `faults` at step 5."""
    folder, faults = Path(settings.output), arguments.get("faults", [])
    attempt = member.group.announce(len(list(folder.glob("attempt-*"))))
    step, stopping = 0, False
    if member.rank == 0:
        (folder / f"attempt-{attempt}").write_text(member.launch_id)
    member.patient, member.has_progress = False, arguments.get("has_progress", True)
    while not stopping and step != arguments.get("steps"):
        step += 1
        if step == 5 and attempt < len(faults) and faults[attempt][0] in (member.rank, "all"):
            _FAULTS[faults[attempt][1]](member)
        time.sleep(0.01)
        stopping = any(member.group.share(member.stop.is_set())) and not arguments.get("deaf")
        member.beat()
        if step == 1:
            (folder / f"new-{member.rank}").write_text(str(os.getpid()))
            (folder / f"new-{member.rank}").rename(folder / f"pid-{member.rank}")
    log.info("Saving step %d.", step)
    (folder / f"saved-{member.rank}").write_text(str(step))
    return {"outcome": "stopped" if stopping else "finished", "attempt": attempt}


def _mistake(member):
    raise UserError("the file is missing.")


def _slow(member):
    for _ in range(60):
        time.sleep(0.1)
        member.beat()


def _compile(member):
    member.patient = True
    time.sleep(6)


def _deadlock(member):
    member.patient = True
    member.group.receive(1 - member.rank)


def _blocked_route(member):
    member.patient = True
    with member.trying("a trial all-reduce"):
        threading.Event().wait()


def _queued_collective(member):
    """As over NCCL: the call returns, and the device never finishes it."""
    import torch

    from oneflow_face.engines.phases import Phases
    from oneflow_face.engines.torch.collectives import join

    member.patient = True
    peers = join(member, torch.device("cpu"), Phases())
    peers._wait_for_device = threading.Event().wait
    peers.start_sum(torch.ones(1))
    threading.Event().wait()  # The compiler's next use of the device.


_FAULTS = {
    "route": _blocked_route,
    "queued": _queued_collective,
    "kill": lambda member: os.kill(os.getpid(), signal.SIGKILL),
    "freeze": lambda member: os.kill(os.getpid(), signal.SIGSTOP),
    "exit": lambda member: os._exit(3),
    "crash": lambda member: 1 / 0,
    "stick": lambda member: threading.Event().wait(),
    "mistake": _mistake,
    "slow": _slow,
    "compile": _compile,
    "deadlock": _deadlock,
}


def _launch(function, settings, arguments, node_rank):

    from oneflow_face.cli.app import app, main
    from oneflow_face.cli.job_options import launch
    from oneflow_face.launch.orders import Order

    @app.command("job")
    def _job():
        order = Order(function, Settings(**settings), arguments)
        launch(order, json.dumps, node_rank=node_rank, dry_run=False, as_json=False)

    main(["job"])


if __name__ == "__main__":
    _launch(*json.loads(sys.argv[1]))
