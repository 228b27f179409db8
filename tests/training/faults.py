"""Training with a fault put in from outside."""

import os
from contextlib import contextmanager
from signal import SIGTERM
from unittest import mock

import torch

from oneflow_face.engines.torch.engine import TorchEngine
from oneflow_face.training.job import train


@contextmanager
def before_each_step(action):
    step = TorchEngine.step

    def watched(engine, batch, rates, vote=False):
        action(batch)
        step(engine, batch, rates, vote)

    with mock.patch.object(TorchEngine, "step", watched):
        yield


@contextmanager
def overflowing(steps):
    """Every convolution's activations are infinite in these steps."""
    seen = []

    def overflow(module, _inputs, output):
        bad = isinstance(module, torch.nn.Conv2d) and seen and seen[-1] in steps
        return output + torch.inf if bad else None

    with (
        torch.nn.modules.module.register_module_forward_hook(overflow),
        before_each_step(lambda batch: seen.append(batch.step)),
    ):
        yield


def overflow_on_rank_1(settings, context, arguments):
    with overflowing(arguments["steps"] if context.rank == 1 else ()):
        return train(settings, context, {})


def sigterm_on_last_rank(settings, context, arguments):
    """The rank notices in the step before `step`, and so votes in that one."""

    def signal(batch):
        if (
            batch.step == arguments["step"] - (context.size > 1)
            and context.rank == context.size - 1
        ):
            os.kill(os.getpid(), SIGTERM)
            context.stop.wait()

    with before_each_step(signal):
        return train(settings, context, {})
