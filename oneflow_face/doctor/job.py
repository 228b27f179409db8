"""The checks on one rank, in order.

A check of one rank's own is caught if it fails, and the rest go on. One that involves all ranks
may leave some of them stuck, so it comes last, and its failure ends the job. The checks so far
then travel with the verdict, as they do if a rank dies.
"""

import logging
from collections.abc import Callable, Mapping
from functools import partial
from statistics import median
from typing import Any, Protocol

from oneflow_face.config.settings import Settings
from oneflow_face.doctor import host
from oneflow_face.doctor.host import Finding
from oneflow_face.doctor.report import merged, without_secrets
from oneflow_face.engines.collective_trial import COLLECTIVES, Exchange, try_collective
from oneflow_face.errors import UserError
from oneflow_face.ranks.context import RankContext

log = logging.getLogger(__name__)

_TIMED_MIB, _TIMINGS = 16, 3


class EngineChecks(Protocol):
    on_gpu: bool
    """Known after `device`, which `compilers`, `step` and `connect` also need."""
    step_needs_all_ranks: bool

    def build(self) -> Finding: ...

    def device(self) -> Finding: ...

    def compilers(self) -> Finding: ...

    def step(self) -> Finding: ...

    def connect(self) -> tuple[str, Exchange]:
        """Join the other ranks. Returns the library's name, and how to run a collective."""


def doctor(
    settings: Settings, context: RankContext, arguments: Mapping[str, Any]
) -> dict[str, Any]:
    checks: list[dict[str, Any]] = []
    context.expects_slow_work = False  # A check that hangs is named after hang_timeout.

    def begin(name: str) -> None:
        log.info("Checking: %s.", name)
        context.partial_result = {"checks": checks, "unfinished": name}
        context.beat()

    def record(name: str, finding: Finding) -> bool:
        ok, detail = finding
        checks.append(merged(name, context.group.share((ok, without_secrets(detail)))))
        return checks[-1]["ok"]

    def alone(name: str, check: Callable[[], Finding]) -> bool:
        begin(name)
        return record(name, _caught(check))

    alone("versions", host.versions)
    alone("driver", partial(host.driver, settings))
    begin("build")
    engine = _engine_checks(settings, context)
    built = record("build", _caught(engine.build))
    has_device = alone("device", engine.device)
    alone("cpus", partial(host.cpus, settings, engine.on_gpu))
    alone("shared memory", partial(host.shared_memory, context, engine.on_gpu))
    if not (built and has_device):
        rest = "Mend the above. Memory, compilers, a step and the collectives are not checked."
        checks.append({"name": "the rest", "ok": False, "detail": rest})
        return {"checks": checks}
    alone("memory", partial(host.memory, settings, context, engine.on_gpu))
    alone("compilers", engine.compilers)
    if not engine.step_needs_all_ranks:
        alone("step", engine.step)

    begin("connection")
    library, exchange = engine.connect()
    found = f"{context.size} ranks on {settings.num_nodes} node(s), over {library}."
    record("connection", (True, found if context.size > 1 else "One rank needs no collectives."))
    for name in COLLECTIVES if context.size > 1 else ():
        begin(name)
        record(name, _bandwidth(context, exchange, name))
    if engine.step_needs_all_ranks:
        begin("step")
        record("step", engine.step())
    return {"checks": checks}


def _engine_checks(settings: Settings, context: RankContext) -> EngineChecks:
    if settings.engine == "oneflow":
        from oneflow_face.doctor.on_oneflow import OneFlowChecks

        return OneFlowChecks(settings, context)
    try:
        from oneflow_face.doctor.on_torch import TorchChecks
    except ImportError as error:
        raise UserError(
            f"the ranks cannot import torch ({error}). Install it again, or check worker_python."
        ) from error
    return TorchChecks(settings, context)


def _caught(check: Callable[[], Finding]) -> Finding:
    try:
        return check()
    except UserError as error:
        return False, str(error)
    except Exception as error:
        return False, (
            f"{type(error).__name__}: {str(error).rstrip('.')}. Mend any failure above; if there "
            "is none, report this output as a bug."
        )


def _bandwidth(context: RankContext, exchange: Exchange, name: str) -> Finding:
    """The vector's size over the slowest rank's time, which nccl-tests calls algbw."""
    size = _TIMED_MIB << 20
    own = [try_collective(context, exchange, name, size) for _ in range(1 + _TIMINGS)][1:]
    seconds = median(max(each) for each in zip(*context.group.share(own), strict=True))
    return True, f"{size / seconds / 1e9:.3g} GB/s: {_TIMED_MIB} MiB in {1000 * seconds:.3g} ms."
