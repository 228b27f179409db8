"""What to time, and for how long."""

from dataclasses import dataclass

from oneflow_face.config.settings import LaunchT, Settings
from oneflow_face.engines.select import backend_for
from oneflow_face.errors import UserError


@dataclass(frozen=True)
class BenchOptions:
    only: str | None = None
    """`head`, `data`, or None for the whole step."""
    baseline: bool = False
    steps: int | None = None
    """How many timings to take. None means as many as fit in `seconds`."""
    seconds: float = 10.0
    warm_up: int = 2
    simulate_ranks: int | None = None

    def check(self, settings: Settings) -> None:
        """Refuse options that would have no effect."""
        on_torch = {
            "--baseline": self.baseline,
            "--only head": self.only == "head",
            "--simulate-ranks": self.simulate_ranks,
        }
        given = [option for option, used in on_torch.items() if used]
        if given and self.only == "data":
            raise UserError(f"{given[0]} does not apply to --only data. Leave one of them out.")
        if given and not backend_for(settings).loads_torch:
            raise UserError(f"{given[0]} needs engine=torch, but engine is {settings.engine}.")
        if self.simulate_ranks and (self.baseline or settings.world_size > 1):
            raise UserError(
                "--simulate-ranks runs one rank alone. Leave out --baseline, and set "
                "device_num_per_node=1 num_nodes=1."
            )
        if settings.passes > 1 and (self.baseline or self.only == "head"):
            raise UserError(
                f"{given[0]} times one pass a step. Set gradient_acc=1 global_batch_size=None."
            )
        if settings.sub_centres > 1 and self.baseline:
            raise UserError("the baseline has one centre for each class. Set sub_centres=1.")
        if settings.teacher and self.baseline and not self.only:
            raise UserError("the baseline has no teacher. Set teacher=None, or drop --baseline.")
        if settings.profile_start is not None:
            raise UserError("bench writes no profiler trace. Give profile_start to `train`.")

    def measured(self, settings: LaunchT) -> LaunchT:
        """Return the settings of the measured job, which may have more ranks than are started."""
        return settings.with_nodes(self.simulate_ranks) if self.simulate_ranks else settings
