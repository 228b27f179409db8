from types import SimpleNamespace

import pytest

from oneflow_face.config.settings import Settings
from oneflow_face.distributed.context import RankContext
from oneflow_face.training import news
from oneflow_face.training.news import News
from tests.distributed.threads import on_ranks


def batch(*problems, failure=None):
    return SimpleNamespace(failure=failure, resized=0, problems=problems)


def test_what_only_other_ranks_warn_of_is_logged_once_by_name(monkeypatch):
    said = []
    monkeypatch.setattr(news.log, "warning", lambda text, *values: said.append(text % values))

    def step(context):
        context.warnings += ["everywhere", *["no cache here"] * context.rank]
        own = News(Settings(), context)
        return [own.has_any(), own.exchange(), own.has_any(), own.exchange()]

    assert on_ranks(3, step) == [[True, False, False, False]] * 3
    assert said == ["rank 1: no cache here"]


def test_one_ranks_failure_stops_all_with_its_message():
    def step(context):
        own = News(Settings(), context)
        own.note(batch(failure="the data is gone" if context.rank == 2 else None))
        return own.has_any(), own.exchange(), own.failure

    assert on_ranks(3, step) == [(rank == 2, True, "the data is gone") for rank in range(3)]


@pytest.mark.parametrize(
    ("changes", "images", "allowed"),
    [({}, 16, 3), ({}, 150, 7), ({}, 10**6, 100), ({"max_bad_images": 120}, 150, 120)],
)
def test_only_a_small_share_of_a_dataset_may_be_unreadable(changes, images, allowed):
    own = News(Settings(**changes), RankContext(), dataset_size=images)
    assert next(n for n in range(images) if own.note(batch(str(n))) or own.exchange()) == allowed
    assert f"over max_bad_images={allowed}." in own.failure
