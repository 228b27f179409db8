import math

from oneflow_face.engines.interface import StepStats
from oneflow_face.engines.oneflow.loss_scaler import LossScaler


def test_a_run_of_skipped_steps_is_counted_across_readings():
    scaler = LossScaler(half=False)
    scaler.applied(1.0, 5, 0)
    scaler.applied(3.0, 7, 1)
    scaler.skipped(math.nan)
    assert scaler.read_stats() == StepStats(2.0, 1, 1, grad_norm=6, accuracy=0.5)
    scaler.skipped(5.0)
    assert scaler.read_stats() == StepStats(None, 1, 2)
    scaler.applied(4.0, 1, 1)
    assert scaler.read_stats() == StepStats(4.0, 0, 0, grad_norm=1, accuracy=1)


def test_an_overflow_halves_the_loss_scale_and_a_long_calm_doubles_it():
    scaler = LossScaler(half=True)
    first = scaler.scale
    scaler.skipped(5.0)
    assert (scaler.scale, scaler.read_stats()) == (first / 2, StepStats(None, 1, 0))
    for _ in range(1999):
        scaler.applied(1.0, 1, 1)
    resumed = LossScaler(half=True)
    resumed.load_state(scaler.state())
    resumed.applied(1.0, 1, 1)
    assert (scaler.scale, resumed.scale) == (first / 2, first)
