import numpy as np
import pytest

from oneflow_face.config.settings import ValidationSettings
from oneflow_face.data.formats.ofrecord.records import encode_record
from oneflow_face.data.images.decode import decode
from oneflow_face.data.images.normalise import encode
from oneflow_face.distributed.shard import shard_of
from oneflow_face.errors import UserError
from oneflow_face.evaluation.interface import EvalModel
from oneflow_face.evaluation.protocols import classification
from oneflow_face.evaluation.validation import open_validation, score_sets
from oneflow_face.inference.tile_device import HOST

RANDOM = np.random.default_rng(0)
PROJECTION = RANDOM.normal(size=(16 * 16 * 3, 6)).astype(np.float32)
CENTRES = (RANDOM.normal(size=(23, 6)) * RANDOM.uniform(0.2, 5, (23, 1))).astype(np.float32)
IMAGES = [encode(image) for image in RANDOM.integers(0, 256, (61, 16, 16, 3), np.uint8)]


def embed(images):
    return (images.reshape(len(images), -1) / np.float32(127.5) - 1) @ PROJECTION


def write_parts(folder, images, labels):
    (folder / "val").mkdir()
    records = [
        encode_record({"encoded": a, "label": b}) for a, b in zip(images, labels, strict=True)
    ]
    (folder / "val" / "part-00000").write_bytes(b"".join(records))


def ranking(loss):
    pixels = np.stack([decode(image) for image in IMAGES])
    logits = (embed(pixels) + embed(pixels[:, :, ::-1])).astype(float) @ CENTRES.T
    return np.argsort(-logits / (1 if loss == "softmax" else np.linalg.norm(CENTRES, axis=1)))


def scorer(folder, loss="arcface", embed=embed, device=HOST):
    sets = open_validation(ValidationSettings(val_targets=("val",)), folder, 16)

    def work(context):
        pieces = list(shard_of(len(CENTRES), context.rank, context.size).pieces(7))
        blocks = [(piece.start, CENTRES[piece.start : piece.stop]) for piece in pieces]
        return score_sets(
            sets, EvalModel(embed, context, 16, 4, lambda: blocks, loss != "softmax", device=device)
        )

    return work


@pytest.mark.parametrize("loss", ["arcface", "softmax"])
@pytest.mark.parametrize("ranks", [1, 3, 6])
def test_top_k_equals_a_full_sort_on_any_number_of_ranks(
    tmp_path, on_ranks, monkeypatch, device_with, ranks, loss
):
    monkeypatch.setattr(classification, "_ROUND_IMAGES", 20)
    places = np.arange(61) % 8
    write_parts(tmp_path, IMAGES, ranking(loss)[np.arange(61), places])
    score = on_ranks(ranks, scorer(tmp_path, loss, device=device_with(3)))[0]["val"]
    assert (score.top1, score.top5) == (np.mean(places == 0), np.mean(places < 5))


def test_an_unreadable_image_counts_as_wrong_and_is_named(tmp_path, on_ranks, warnings_logged):
    write_parts(tmp_path, [*IMAGES[:60], b"broken"], ranking("arcface")[:, 0])
    score = on_ranks(2, scorer(tmp_path))[0]["val"]
    assert (score.top1, score.top5, score.unreadable) == (60 / 61, 60 / 61, 1)
    assert "record 60" in warnings_logged()


def test_a_tie_is_a_miss(tmp_path, on_ranks):
    write_parts(tmp_path, IMAGES, np.arange(61) % 23)
    work = scorer(tmp_path, embed=lambda images: np.zeros((len(images), 6), np.float32))
    score = on_ranks(1, work)[0]["val"]
    assert (score.top1, score.top5) == (0, 0)


def test_labels_past_the_head_are_refused_at_the_start(tmp_path):
    write_parts(tmp_path, IMAGES, range(61))
    with pytest.raises(UserError, match="labels up to 60, but the head has 23"):
        open_validation(ValidationSettings(val_targets=("val",)), tmp_path, 16, num_classes=23)
