"""The optimisers that keep no momentum, and centres that are held still."""

import numpy as np
import pytest
import torch

from oneflow_face.config.settings import Settings
from oneflow_face.distributed.shard import sample_rows
from oneflow_face.engines.torch.device import Hardware
from oneflow_face.engines.torch.head.margin import Margin
from oneflow_face.engines.torch.optimisers import SGD, AdamW, PlainSGD, RowWise
from oneflow_face.errors import UserError
from oneflow_face.training.schedule import Schedule
from tests.engines.torch.head.heads import distance, make_head, problem, rows_of, take_step
from tests.engines.torch.head.reference import reference


def unit(vectors):
    return torch.nn.functional.normalize(vectors, dim=-1)


@pytest.mark.parametrize("each", [1, 2])
def test_rowwise_is_adagrad_on_each_direction_in_float64(each):
    margin = Margin(s=8, sub_centres=each)
    embeddings, centres, labels = problem(margin, classes=40, width=16)
    head = make_head(centres, margin, optimiser=RowWise(8 / 12))
    start = centres.double().view(40, each, 16)
    directions, sums = unit(start), 0
    for step in range(1, 6):
        rows, _ = sample_rows(head.shard, labels.numpy(), 0.5, 0, step)
        take_step(head, embeddings, labels, rows=rows, lr=0.3)
        gradient = reference(embeddings, directions.flatten(1), labels, margin, classes=rows)[2]
        in_images = gradient.view_as(start) * 12 / 8
        sums = sums + in_images.square().sum(2, keepdim=True)
        directions = unit(directions - 0.3 * in_images / (sums + 1 / 16).sqrt())
    moved = directions * start.norm(dim=2, keepdim=True) - start
    assert distance(rows_of(head)["centres"] - centres, moved.flatten(1)) < 1e-4
    assert distance(rows_of(head)["accumulator"], sums.flatten(1)) < 1e-4
    assert not head.centres[-1].any()


def test_plain_is_sgd_without_momentum():
    embeddings, centres, labels = problem(Margin())
    plain, same = (
        make_head(centres, Margin(), optimiser=each) for each in (PlainSGD(0.01), SGD(0, 0.01))
    )
    for head in (plain, same) * 2:
        take_step(head, embeddings, labels, lr=0.1)
    assert torch.equal(plain.centres, same.centres)
    assert not plain.state


def test_a_class_takes_1028_bytes_with_rowwise_and_bf16():
    head = make_head(torch.ones(3, 512), Margin(), optimiser=RowWise(1), storage=torch.bfloat16)
    assert sum(rows[0].nbytes for rows in rows_of(head).values()) == 1028


@pytest.mark.parametrize("storage", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("optimiser", [SGD(), AdamW(), RowWise(1), PlainSGD()])
def test_frozen_classes_keep_every_bit_and_still_count_in_the_loss(optimiser, storage):
    margin = Margin(s=8, sub_centres=2)
    embeddings, centres, labels = problem(margin, classes=100)
    held, free = (make_head(centres, margin, optimiser=optimiser, storage=storage) for _ in "ab")
    frozen = np.arange(100) % 3 == 0
    held.freeze(0, frozen[:40])
    held.freeze(40, frozen[40:])
    before = {name: rows.clone() for name, rows in rows_of(held).items()}
    one, other = (take_step(head, embeddings, labels, lr=0.1) for head in (held, free))
    assert torch.equal(one[1], other[1])
    for name, rows in rows_of(held).items():
        assert torch.equal(rows[frozen], before[name][frozen])
        assert torch.equal(rows[~frozen], rows_of(free)[name][~frozen])
        assert not torch.equal(rows, before[name])


@pytest.mark.slow
@pytest.mark.parametrize("optimiser", [RowWise(64 / 12), SGD(decoupled=True)])
def test_a_compiled_update_in_place_is_the_eager_one(optimiser):
    embeddings, centres, labels = problem(Margin())
    compiled = Hardware(torch.device("cpu"), graph=True)
    heads = [
        make_head(centres, Margin(), optimiser=optimiser, **more)
        for more in ({}, {"hardware": compiled})
    ]
    for head in heads:
        head.freeze(0, np.arange(100) % 2 == 0)
        for _ in range(3):
            take_step(head, embeddings, labels, lr=0.1)
    for name, rows in rows_of(heads[0]).items():
        assert distance(rows_of(heads[1])[name], rows.double()) < 1e-4


@pytest.mark.parametrize("backbone", [{}, {"optimizer": "adamw", "lr": 1e-3}])
def test_the_rowwise_rate_follows_neither_the_backbones_nor_the_batch(backbone):
    given = {"head_optimizer": "rowwise", "lr_schedule": "cosine", "lr_reference_batch": 32}
    assert Schedule(Settings(**given, **backbone), 1000).rates(1).head_lr == 3
    assert Schedule(Settings(**given, **backbone, head_lr=0.3), 1000).rates(1).head_lr == 0.3


def test_rowwise_is_refused_where_lengths_must_be_learned():
    with pytest.raises(UserError, match="head_optimizer=plain"):
        Settings.checked({"head_optimizer": "rowwise", "loss": "softmax"})
