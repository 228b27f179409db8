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
    job = [function, settings, arguments or {}, node_rank]
    return [sys.executable, "-m", __name__, json.dumps(job, default=str)]


def ranks_in(folder, count):
    """The processes of a job of `count` ranks, once all are counting."""
    paths = [folder / f"pid-{rank}" for rank in range(count)]
    if all(path.exists() for path in paths):
        return [psutil.Process(int(path.read_text())) for path in paths]
    return None


def describe(settings, context, arguments):
    print("a stray print")
    variables = {name: os.environ.get(name) for name in arguments.get("variables", ())}
    ranks = context.group.all_gather_object([context.rank, context.local_rank, context.local_size])
    return {"ranks": ranks, "variables": variables, "settings": settings.model_dump(mode="json")}


def exposure(settings, context, arguments):
    """What each rank was given, and what its job's command lines and its node's folder hold."""
    own = psutil.Process()
    lines = [" ".join(process.cmdline()) for process in [own, *own.parents()[:2]]]
    files = [path.read_text() for path in Path(sys.argv[1]).glob("*.json")]
    given = {name: os.environ.get(name) for name in arguments["variables"]}
    return {
        "given": context.group.all_gather_object(given),
        "exposed": context.group.all_gather_object(lines + files),
    }


def settings_class(settings, context, arguments):
    return {"names": context.group.all_gather_object(type(settings).__name__)}


def cpus(settings, context, arguments):
    return {
        "ranks": context.group.all_gather_object(
            [decode_threads(settings), os.environ["OMP_NUM_THREADS"]]
        )
    }


def count(settings, context, arguments):
    """Take steps until asked to stop. Each attempt meets the next of `faults` at step 5."""
    folder, faults = Path(settings.output), arguments.get("faults", [])
    attempt = context.group.broadcast_object(len(list(folder.glob("attempt-*"))))
    step, stopping = 0, False
    if context.rank == 0:
        (folder / f"attempt-{attempt}").write_text(context.launch_id)
    context.expects_slow_work, context.has_progress = False, arguments.get("has_progress", True)
    while not stopping and step != arguments.get("steps"):
        step += 1
        if step == 5 and attempt < len(faults) and faults[attempt][0] in (context.rank, "all"):
            _FAULTS[faults[attempt][1]](context)
        time.sleep(0.01)
        stopping = any(
            context.group.all_gather_object(context.stop.is_set())
        ) and not arguments.get("deaf")
        context.beat()
        if step == 1:
            (folder / f"new-{context.rank}").write_text(str(os.getpid()))
            (folder / f"new-{context.rank}").rename(folder / f"pid-{context.rank}")
    log.info("Saving step %d.", step)
    (folder / f"saved-{context.rank}").write_text(str(step))
    return {"outcome": "stopped" if stopping else "finished", "attempt": attempt}


def _mistake(context):
    raise UserError("the file is missing.")


def _slow(context):
    for _ in range(60):
        time.sleep(0.1)
        context.beat()


def _compile(context):
    context.expects_slow_work = True
    time.sleep(6)


def _deadlock(context):
    context.expects_slow_work = True
    context.group.receive(1 - context.rank)


def _blocked_route(context):
    context.expects_slow_work = True
    with context.trying("a trial all-reduce"):
        threading.Event().wait()


def _queued_collective(context):
    """As over NCCL: the call returns, and the device never finishes it."""
    context.expects_slow_work = True  # Importing torch can outlast the test's hang_timeout.
    import torch

    from oneflow_face.engines.phases import Phases
    from oneflow_face.engines.torch.collectives import join

    collectives = join(context, torch.device("cpu"), Phases())
    collectives._wait_for_device = threading.Event().wait
    collectives.all_reduce_async(torch.ones(1))
    threading.Event().wait()  # The compiler's next use of the device.


_FAULTS = {
    "route": _blocked_route,
    "queued": _queued_collective,
    "kill": lambda context: os.kill(os.getpid(), signal.SIGKILL),
    "freeze": lambda context: os.kill(os.getpid(), signal.SIGSTOP),
    "exit": lambda context: os._exit(3),
    "crash": lambda context: 1 / 0,
    "stick": lambda context: threading.Event().wait(),
    "mistake": _mistake,
    "slow": _slow,
    "compile": _compile,
    "deadlock": _deadlock,
}


def _launch(function, settings, arguments, node_rank):

    from oneflow_face.cli.app import app, main
    from oneflow_face.cli.job_options import launch
    from oneflow_face.launch.spec import JobSpec
    from tests.launch import jobs  # The ranks cannot import `__main__`.

    @app.command("job")
    def _job():
        job = JobSpec(getattr(jobs, function), Settings(**settings), arguments)
        launch(job, json.dumps, node_rank=node_rank, dry_run=False, as_json=False)

    main(["job"])


if __name__ == "__main__":
    _launch(*json.loads(sys.argv[1]))
