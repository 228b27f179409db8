import numpy as np
import pytest

from oneflow_face.engines.collective_check import COLLECTIVES, check_collectives
from oneflow_face.errors import RankLostError
from tests.distributed.threads import on_ranks


def run(spoil):
    """Three ranks, whose collectives go over their sockets."""

    def rank(context):
        tried = []

        def exchange(name, own):
            assert context.group.waits_for == context.trial[0] == f"a trial {name}"
            tried.append(name)
            firsts = context.group.all_gather_object(float(own[0]))
            found = {
                "all-reduce": np.full(len(own), sum(firsts)),
                "all-gather": np.repeat(firsts, len(own)),
                "reduce-scatter": np.full(len(own) // 3, sum(firsts)),
                "broadcast": np.full(len(own), firsts[0]),
            }
            return spoil(name, found[name]), 0.0

        check_collectives(context, exchange)
        return set(tried), context.trial, context.group.waits_for

    return on_ranks(3, rank)


def test_every_collective_is_tried_under_the_mark_and_leaves_none():
    assert run(lambda name, found: found) == [(set(COLLECTIVES), None, None)] * 3


@pytest.mark.parametrize("broken", COLLECTIVES)
def test_wrong_values_are_named(broken):
    for rank, error in enumerate(run(lambda name, found: found + (name == broken))):
        assert isinstance(error, RankLostError)
        assert str(error).startswith(f"rank {rank}: a trial {broken} failed: it gave wrong values.")
