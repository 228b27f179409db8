"""Skipped steps, the loss scale and the running figures, all kept on the device."""

import torch
from torch import Tensor

from oneflow_face.engines.interface import (
    FIRST_LOSS_SCALE,
    LARGEST_LOSS_SCALE,
    LOSS_SCALE_PERIOD,
    StepStats,
)


class LossScaler:
    def __init__(self, device: torch.device, scaled: bool, has_teacher: bool = False) -> None:
        self._scaled = scaled
        self.scale = torch.tensor(FIRST_LOSS_SCALE if scaled else 1.0, device=device)
        self._good_in_a_row = torch.zeros((), dtype=torch.int64, device=device)
        self._bad_in_a_row = torch.zeros((), dtype=torch.int64, device=device)
        self._longest = torch.zeros((), dtype=torch.int64, device=device)
        # Applied steps, skipped steps, the gradient's norm, accuracy, the loss, and any teacher's.
        self._sums = torch.zeros(5 + has_teacher, device=device)

    def scaled(self, gradient: Tensor) -> Tensor:
        return gradient * self.scale if self._scaled else gradient

    def record(
        self, losses: list[Tensor], finite: Tensor, *, grad_norm: Tensor, accuracy: Tensor
    ) -> None:
        bad = ~finite
        if self._scaled:
            # A finite loss with an overflowing gradient only says that the scale is too high.
            back_off = bad & torch.stack(losses).isfinite().all() & (self.scale > 1)
            bad = bad & ~back_off
            self._good_in_a_row.add_(1).mul_(finite)
            grow = finite & (self._good_in_a_row % LOSS_SCALE_PERIOD == 0)
            change = torch.where(back_off, 0.5, torch.where(grow, 2.0, 1.0))
            self.scale.mul_(change).clamp_max_(LARGEST_LOSS_SCALE)
        self._bad_in_a_row.add_(bad).mul_(~finite)
        self._longest.clamp_min_(self._bad_in_a_row)
        figures = (torch.where(finite, each, 0) for each in (grad_norm, accuracy, *losses))
        self._sums.add_(torch.stack([finite, ~finite, *figures]))

    def read_stats(self) -> StepStats:
        applied, skipped, *sums = self._sums.tolist()
        grad_norm, accuracy, loss, *teacher_loss = (x / applied if applied else None for x in sums)
        stats = StepStats(
            loss=loss,
            skipped=int(skipped),
            skipped_in_a_row=int(self._longest),
            teacher_loss=next(iter(teacher_loss), None),
            grad_norm=grad_norm,
            accuracy=accuracy,
        )
        self._sums.zero_()
        self._longest.zero_()
        return stats

    def tensors(self) -> list[Tensor]:
        return [self.scale, self._good_in_a_row, self._bad_in_a_row, self._longest, self._sums]

    def state(self) -> dict[str, Tensor]:
        """The tensors that a checkpoint saves and restores."""
        scaling = {"loss_scale": self.scale, "good_in_a_row": self._good_in_a_row}
        return {"bad_in_a_row": self._bad_in_a_row, **(scaling if self._scaled else {})}
