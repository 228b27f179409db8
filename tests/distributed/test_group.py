import socket

import pytest

from oneflow_face.distributed.group import receive_message, require_same
from oneflow_face.errors import RankLostError, UserError
from tests.distributed.threads import groups, on_ranks


@pytest.mark.parametrize("size", [1, 3])
def test_every_exchange_keeps_rank_order(size):
    def exchange(context):
        group, rank = context.group, context.rank
        gathered = group.gather(bytes([rank]) * (rank << 20))
        return (
            [len(data) >> 20 for data in gathered],
            group.broadcast_object(rank + 7),
            group.all_gather_object(rank),
            group.scatter_object([10 * each for each in group.gather_object(rank)]) - 10 * rank,
            group.all_reduce_object(rank, sum),
        )

    everyone = list(range(size))
    same = 7, everyone, 0, sum(everyone)
    assert on_ranks(size, exchange) == [(everyone, *same)] + [([], *same)] * (size - 1)


def test_a_rank_that_has_gone_is_named():
    first, second, third = groups(3)
    second.send(b"here", 0)
    third.close()
    with pytest.raises(RankLostError, match="lost rank 2"):
        first.gather(b"")


def test_a_huge_length_is_refused_unread():
    near, far = socket.socketpair()
    with near, far:
        far.sendall((2**60).to_bytes(8, "little"))
        with pytest.raises(ConnectionError, match="claims"):
            receive_message(near)


def test_every_rank_learns_who_differs_and_in_what():
    def compare(context):
        require_same(context.group, {"lr": 0.1, "seed": context.rank // 2}, "Mend it.")

    for error in on_ranks(3, compare):
        assert isinstance(error, UserError)
        assert str(error) == "rank 2 differs: seed is 1 there and 0 on rank 0. Mend it."
