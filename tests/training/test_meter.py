from types import SimpleNamespace

import pytest

from oneflow_face.engines.interface import StepStats
from oneflow_face.training.loop import StatsReader
from oneflow_face.training.meter import Stragglers, Timing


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


def named_in(intervals, messages):
    """Each interval is 20 steps of 10 s, and gives some of 8 ranks more seconds than the usual."""
    stragglers = Stragglers([f"rank {rank}" for rank in range(8)])
    for slow in intervals:
        seconds = [slow.get(rank, (6, 0.1)) for rank in range(8)]
        stragglers.watch([Timing(*each, f"host{r // 4}") for r, each in enumerate(seconds)], 20, 10)
    return messages.messages


@pytest.mark.parametrize(("data_wait", "cause"), [(3.1, "waits for data"), (0.1, "computes")])
def test_a_steadily_slow_rank_is_named_once_with_its_host_and_cause(messages, data_wait, cause):
    (said,) = named_in([{5: (9, data_wait)}] * 9, messages)
    assert "60 steps has been rank 5, on the host host1. The others wait for it 30%" in said
    assert f"It {cause}" in said


def test_a_slow_node_among_two_is_found(messages):
    intervals = [dict.fromkeys(range(4, 8), (9, 0.1)) | {4 + k: (9.5, 0.1)} for k in (2, 1, 2)]
    (said,) = named_in(intervals, messages)
    assert "rank 6, on the host host1" in said
    assert said.endswith("3 more rank(s) lag too.")


def test_ranks_that_are_slow_in_turn_or_only_a_little_are_not_named(messages):
    assert named_in([{k // 2 % 8: (9, 0.1), 7: (7, 0.1)} for k in range(30)], messages) == []
