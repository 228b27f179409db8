from contextlib import suppress

import pytest

from oneflow_face.errors import UserError
from oneflow_face.evaluation.interface import EvalModel, ScoringFailedError, ScoringStoppedError


@pytest.mark.parametrize(
    ("stopper", "expected"), [(None, [2, 0, 9]), (0, [1, 0, 1]), (1, [0, 0, 0]), (2, [2, 0, 5])]
)
def test_ranks_with_unequal_work_leave_together_and_stay_in_step(on_ranks, stopper, expected):
    def work(context):
        done, stop_after = 0, [1, 0, 5][context.rank] if context.rank == stopper else None
        if stop_after == 0:
            context.stop.set()
        with suppress(ScoringStoppedError):
            for _ in EvalModel(abs, context, 16, 1).until_stopped(range([2, 0, 9][context.rank])):
                done += 1
                if done == stop_after:
                    context.stop.set()
        return context.group.all_gather_object(done)

    assert on_ranks(3, work) == [expected] * 3


def test_a_set_that_one_rank_cannot_read_fails_on_all(on_ranks):
    def work(context):
        def items():
            yield
            if context.rank == 1:
                raise UserError("part-0 has changed")

        with pytest.raises(ScoringFailedError, match="part-0 has changed"):
            list(EvalModel(abs, context, 16, 1).until_stopped(items()))
        return context.group.all_gather_object(context.rank)

    assert on_ranks(3, work) == [[0, 1, 2]] * 3
