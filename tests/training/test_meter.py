from types import SimpleNamespace

import pytest

from oneflow_face.config.settings import Settings
from oneflow_face.distributed.context import RankContext
from oneflow_face.engines.interface import StepStats
from oneflow_face.training import meter
from oneflow_face.training.loop import StatsReader
from oneflow_face.training.meter import Meter
from tests.distributed.threads import on_ranks


def test_what_only_other_ranks_warn_of_is_logged_once_by_name(monkeypatch):
    said = []
    monkeypatch.setattr(meter.log, "warning", lambda text, *values: said.append(text % values))

    def step(context):
        context.warnings += ["everywhere", *["no cache here"] * context.rank]
        own = Meter(Settings(), context)
        return [
            own.all_gather_status(SimpleNamespace(failure=None, resized=0, problems=()))
            for _ in range(2)
        ]

    assert on_ranks(3, step) == [[False, False]] * 3
    assert said == ["rank 1: no cache here"]


def test_readings_between_log_lines_add_up_to_the_mean():
    readings = [
        StepStats(2.0, 5, 5),
        StepStats(4.0, 0, 0),
        StepStats(8.0, 1, 1),
    ]  # Of 20, 15 and 6 steps.
    step_stats = StatsReader(SimpleNamespace(failure=None, read_stats=lambda: readings.pop(0)), 0)
    assert not any(step_stats.diverged(step) for step in range(1, 42))
    stats = step_stats.take(41)
    assert stats.loss == pytest.approx((15 * 2 + 15 * 4 + 5 * 8) / 35)
    assert stats.skipped == 6


@pytest.mark.parametrize(
    ("changes", "images", "allowed"),
    [({}, 16, 3), ({}, 150, 7), ({}, 10**6, 100), ({"max_bad_images": 120}, 150, 120)],
)
def test_only_a_small_share_of_a_dataset_may_be_unreadable(changes, images, allowed):
    own = Meter(Settings(**changes), RankContext(), dataset_size=images)
    batches = (SimpleNamespace(failure=None, resized=0, problems=[str(n)]) for n in range(images))
    assert next(n for n, batch in enumerate(batches) if own.all_gather_status(batch)) == allowed
    assert f"over max_bad_images={allowed}." in own.failure
