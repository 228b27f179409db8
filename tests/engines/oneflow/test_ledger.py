import math

from oneflow_face.engines.interface import Tally
from oneflow_face.engines.oneflow.ledger import Ledger


def test_a_run_of_skipped_steps_is_counted_across_readings():
    ledger = Ledger(half=False)
    ledger.applied(1.0)
    ledger.applied(3.0)
    ledger.skipped(math.nan)
    assert ledger.tally() == Tally(2.0, 1, 1)
    ledger.skipped(5.0)
    assert ledger.tally() == Tally(None, 1, 2)
    ledger.applied(4.0)
    assert ledger.tally() == Tally(4.0, 0, 0)


def test_an_overflow_halves_the_loss_scale_and_a_long_calm_doubles_it():
    ledger = Ledger(half=True)
    first = ledger.scale
    ledger.skipped(5.0)
    assert (ledger.scale, ledger.tally()) == (first / 2, Tally(None, 1, 0))
    for _ in range(1999):
        ledger.applied(1.0)
    resumed = Ledger(half=True)
    resumed.load_state(ledger.state())
    resumed.applied(1.0)
    assert (ledger.scale, resumed.scale) == (first / 2, first)
