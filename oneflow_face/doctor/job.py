"""Run the checks on every rank, merge their findings, and hide any secret in them.

If a check of one rank fails, the other checks go on. A check that involves all ranks may leave some
of them stuck, so those come last, and a failure there ends the job. The finished checks are still
reported then, and also if a rank dies.
"""

import logging
import os
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np

from oneflow_face.config.settings import Settings
from oneflow_face.distributed.context import RankContext
from oneflow_face.doctor import host
from oneflow_face.engines.backend import Finding
from oneflow_face.engines.collective_check import COLLECTIVES, RunCollective, time_collective
from oneflow_face.engines.select import backend_for
from oneflow_face.errors import UserError
from oneflow_face.launch.result import JobResult

log = logging.getLogger(__name__)

_TIMED_MIB, _TIMINGS = 16, 3
# Whatever precedes the host in a URL, and `user:password@` with no scheme.
_LOGIN = re.compile(r"(?<=://)[^/\s]+@|[\w.%+-]+:(?!//)\S+@")
_SECRET_NAME = re.compile(r"TOKEN|SECRET|PASSW|CREDENTIAL|KEY", re.IGNORECASE)
_SHORTEST_SECRET = 8


def doctor(
    settings: Settings, context: RankContext, arguments: Mapping[str, Any]
) -> dict[str, Any]:
    checks: list[dict[str, Any]] = []
    context.expects_slow_work = False  # A check that hangs is named after hang_timeout.

    def check(name: str, find: Callable[[], Finding], *, catch: bool = True) -> bool:
        log.info("Checking: %s.", name)
        context.partial_result = {"checks": checks, "unfinished": name}
        context.beat()
        ok, detail = _caught(find) if catch else find()
        checks.append(merged(name, context.group.all_gather_object((ok, without_secrets(detail)))))
        return checks[-1]["ok"]

    check("versions", host.versions)
    check("driver", partial(host.driver, settings))
    context.partial_result["unfinished"] = "build"  # Importing the framework may end the rank.
    engine = backend_for(settings).open_checks(settings, context)
    built, has_device = check("build", engine.build), check("device", engine.device)
    check("cpus", partial(host.cpus, settings, engine.on_gpu))
    check("shared memory", partial(host.shared_memory, context, engine.on_gpu))
    if not (built and has_device):
        rest = "Mend the above. Memory, compilers, a step and the collectives are not checked."
        return {"checks": [*checks, {"name": "the rest", "ok": False, "detail": rest}]}
    check("memory", partial(host.memory, settings, context, engine.on_gpu))
    check("compilers", engine.compilers)
    if not engine.step_needs_all_ranks:
        check("step", engine.step)

    def connection() -> Finding:
        ok, library = engine.connect()
        found = f"{context.size} ranks on {settings.num_nodes} node(s), with {library}"
        return ok, found if context.size > 1 else "One rank needs no collectives."

    check("connection", connection, catch=False)
    for name in COLLECTIVES if context.size > 1 else ():
        check(name, partial(_bandwidth, context, engine.run_collective, name), catch=False)
    if engine.step_needs_all_ranks:
        check("step", engine.step, catch=False)
    return {"checks": checks}


def review(result: JobResult) -> JobResult:
    """Report a failed job as the checks that it finished, and one more that failed."""
    if result.kind in ("done", "stopped"):
        return result
    name, detail = result.value.get("unfinished", "launch"), without_secrets(result.message)
    checks = [*result.value.get("checks", ()), {"name": name, "ok": False, "detail": detail}]
    return JobResult("done", value={"checks": checks})


def _caught(find: Callable[[], Finding]) -> Finding:
    try:
        return find()
    except UserError as error:
        return False, str(error)
    except Exception as error:
        return False, (
            f"{type(error).__name__}: {str(error).rstrip('.')}. Mend any failure above; if there "
            "is none, report this output as a bug."
        )


def _bandwidth(context: RankContext, run_collective: RunCollective, name: str) -> Finding:
    """Divide the vector's size by the slowest rank's time. nccl-tests calls this algbw."""
    size = _TIMED_MIB << 20
    own = [time_collective(context, run_collective, name, size) for _ in range(1 + _TIMINGS)][1:]
    seconds = np.median(np.max(context.group.all_gather_object(own), axis=0))
    return True, f"{size / seconds / 1e9:.3g} GB/s: {_TIMED_MIB} MiB in {1000 * seconds:.3g} ms."


def merged(name: str, findings: Sequence[Finding]) -> dict[str, Any]:
    """Merge the ranks' findings into one check, and name together the ranks that agree."""
    ranks = defaultdict(list)
    for rank, (_, detail) in enumerate(findings):
        ranks[detail].append(rank)
    lines = [
        f"{_rank_list(some)}: {text}" if len(ranks) > 1 else text for text, some in ranks.items()
    ]
    return {"name": name, "ok": all(ok for ok, _ in findings), "detail": "\n".join(lines)}


def _rank_list(ranks: Sequence[int]) -> str:
    runs = [
        [rank for _, rank in run] for _, run in groupby(enumerate(ranks), lambda p: p[1] - p[0])
    ]
    spans = ", ".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs)
    return f"{'ranks' if ranks[1:] else 'rank'} {spans}"


def without_secrets(text: str) -> str:
    """Hide logins and secret variables. No check prints one, but an error may quote one."""
    for name, value in os.environ.items():
        if _SECRET_NAME.search(name) and len(value) >= _SHORTEST_SECRET:
            text = text.replace(value, "(hidden)")
    return _LOGIN.sub("(hidden)@", text)
