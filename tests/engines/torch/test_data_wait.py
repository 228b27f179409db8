"""A GPU that runs behind the host, imitated on a clock that only the test moves."""

from types import SimpleNamespace

import pytest
import torch

from oneflow_face.config.settings import Settings
from oneflow_face.distributed.context import RankContext
from oneflow_face.engines import data_wait
from oneflow_face.engines.data_wait import QUEUED_UPLOADS, DataWait
from oneflow_face.engines.phases import Phases
from oneflow_face.engines.torch.behind_host import GpuStopwatch, LateReader
from oneflow_face.engines.torch.data_wait import GpuDataWait
from oneflow_face.training import meter
from oneflow_face.training.loop import Loop
from oneflow_face.training.meter import Meter
from oneflow_face.training.news import News

STEP, STEPS = 0.1, 40


class Machine:
    """The host's clock is `now`. The GPU does what is queued, in order."""

    def __init__(self):
        self.now, self.ends, self.most_queued = 0.0, [0.0], 0

    def step(self, _batch, _rates, vote=False):
        self.ends.append(self.reached() + STEP)
        self.most_queued = max(self.most_queued, sum(end > self.now for end in self.ends))

    def reached(self):
        """When the GPU gets to what is queued now."""
        return max(self.now, self.ends[-1])


class Event:
    def __init__(self, machine):
        self._machine = machine

    def record(self):
        self.time = self._machine.reached()

    def query(self):
        return self.time <= self._machine.now

    def synchronize(self):
        self._machine.now = max(self._machine.now, self.time)

    def elapsed_time(self, later):
        assert later.time <= self._machine.now, "CUDA refuses an event that is still queued"
        return (later.time - self.time) * 1000


@pytest.fixture
def machine(monkeypatch):
    made = Machine()
    monkeypatch.setattr(torch.cuda, "Event", lambda **_: Event(made))
    for module in (meter, data_wait):
        monkeypatch.setattr(module, "time", SimpleNamespace(perf_counter=lambda: made.now))
    return made


def reported_share(machine, wait, load_seconds):
    """Take the loop's steps, with a loader that prefetches nothing."""

    def batches():
        while True:
            machine.now += load_seconds
            yield SimpleNamespace(failure=None, resized=0, problems=())

    settings, context, source = Settings(), RankContext(), batches()
    loop = Loop(
        settings=settings,
        context=context,
        schedule=SimpleNamespace(profiled_steps=tuple, changes_graph=bool, rates=float),
        engine=SimpleNamespace(step=machine.step, phases=Phases(), data_wait=wait),
        meter=Meter(context.group, 1, held_up=float),
        news=News(settings, context),
        saver=SimpleNamespace(store=None),
        reporter=None,
        score_sets=None,
        start=SimpleNamespace(step=0),
    )
    for step in range(1, STEPS + 1):
        loop._take_step(step, source)
    machine.now = machine.reached()
    return loop.meter.speed()[1]


@pytest.mark.parametrize("load_seconds", [0, 0.05, 0.099, 0.15, 0.4])
def test_the_reported_wait_is_the_time_that_the_gpu_stood_idle(machine, load_seconds):
    share = reported_share(machine, GpuDataWait(RankContext().group), load_seconds)
    assert share == pytest.approx(1 - STEPS * STEP / machine.now, abs=1e-9)
    # Holding the host back costs the GPU nothing.
    assert machine.now == pytest.approx(STEPS * max(STEP, load_seconds) + min(STEP, load_seconds))
    assert machine.most_queued <= QUEUED_UPLOADS


def test_votes_are_read_a_step_late_and_never_leave_the_gpu_idle(machine):
    votes, read = torch.zeros(()), []
    reader = LateReader(votes)
    for step in range(1, 6):
        machine.step(None, None)
        votes.fill_(step)
        read.append(reader())
        assert machine.reached() - machine.now == pytest.approx(STEP)
    assert read == [0, 1, 2, 3, 4]


def test_the_stopwatch_counts_queued_work_once_it_is_done(machine):
    stopwatch = GpuStopwatch()
    for _ in range(3):
        machine.step(None, None)
        with stopwatch.running():
            machine.step(None, None)
    assert (stopwatch.seconds(), machine.now) == (0, 0)
    machine.now = machine.reached()
    assert stopwatch.seconds() == pytest.approx(3 * STEP)


def test_the_hosts_clock_would_blame_a_loader_that_keeps_up(machine):
    assert reported_share(machine, DataWait(), 0.05) == pytest.approx(0.5, abs=0.01)
    assert machine.most_queued > QUEUED_UPLOADS
