import json
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest

from oneflow_face.config.settings import ValidationSettings
from oneflow_face.data.formats.pairs import write_bin, write_records
from oneflow_face.data.images.decode import decode
from oneflow_face.data.images.normalise import encode
from oneflow_face.distributed.context import RankContext
from oneflow_face.errors import UserError
from oneflow_face.evaluation.interface import EvalModel
from oneflow_face.evaluation.validation import open_validation, score_sets

SIZE = 16
PROJECTION = np.random.default_rng(0).normal(size=(SIZE * SIZE * 3, 24)).astype(np.float32)


def embed(images):
    return (images.reshape(len(images), -1) / np.float32(127.5) - 1) @ PROJECTION


def made_up(count, size=SIZE):
    random = np.random.default_rng(0)
    same = np.arange(count) % 2 == 0
    pixels = random.integers(0, 200, (count, 2, size, size, 3), np.uint8)
    pixels[same, 1] = pixels[same, 0] + pixels[same, 1] // 4
    return [encode(image) for pair in pixels for image in pair], same


def sets_in(folder, *targets, fars=(), **settings):
    sets = open_validation(ValidationSettings(val_targets=targets, **settings), folder, SIZE)
    return [replace(each, options=replace(each.options, fars=fars)) for each in sets]


def score(folder, embed=embed, context=None, batch_size=7, **more):
    model = EvalModel(embed, context or RankContext(), SIZE, batch_size)
    return score_sets(sets_in(folder, "faces", **more), model)


@pytest.mark.parametrize(("ranks", "count"), [(1, 23), (2, 23), (3, 23), (4, 3)])
def test_any_number_of_ranks_gives_the_cosines_of_image_plus_mirror(
    tmp_path, on_ranks, ranks, count
):
    images, same = made_up(count)
    write_bin(tmp_path / "faces.bin", images, same)
    results = on_ranks(ranks, lambda context: score(tmp_path, context=context, nrof_folds=3))

    pixels = np.stack([decode(image) for image in images])
    plain, mirrored = embed(pixels), embed(pixels[:, :, ::-1])
    features = (plain + mirrored) / np.linalg.norm(plain + mirrored, axis=1, keepdims=True)
    found = results[0]["faces"]
    assert results[1:] == [{}] * (ranks - 1)
    assert found.cosines == pytest.approx((features[0::2] * features[1::2]).sum(axis=1), abs=1e-5)
    summary = found.summary()
    assert summary["xnorm"] == pytest.approx(np.linalg.norm([plain, mirrored], axis=2).mean())
    assert summary["spread"] == pytest.approx(np.sqrt(features.var(axis=0).sum()), abs=1e-5)


def test_validation_records_score_as_their_bin_does(tmp_path):
    write_bin(tmp_path / "a" / "faces.bin", *made_up(40))
    write_records(tmp_path / "b" / "faces", *made_up(40))
    from_bin = score(tmp_path / "a")["faces"]
    assert from_bin.headline > 0.9
    assert from_bin.details() == score(tmp_path / "b")["faces"].details()


def test_a_far_that_the_set_is_too_small_for_gets_a_note_and_no_number(tmp_path):
    write_bin(tmp_path / "faces.bin", *made_up(600))
    details = score(tmp_path, batch_size=64, fars=[1e-4, 1e-2])["faces"].details()
    assert details["operating_points"]["0.0001"]["tar"] is None
    assert "300 non-matching" in details["operating_points"]["0.0001"]["note"]
    assert "tar_at_far_0.0001" not in details
    assert details["tar_at_far_0.01"] > 0.9


@pytest.mark.parametrize(
    ("value", "warning"), [(3, "spread is 0.0000"), (0, "collapsed"), (np.nan, "not finite")]
)
def test_a_constant_backbone_scores_a_half_and_is_warned_of(
    tmp_path, warnings_logged, value, warning
):
    write_bin(tmp_path / "faces.bin", *made_up(20))
    found = score(tmp_path, lambda images: np.full((len(images), 8), value, np.float32))["faces"]
    assert found.headline == 0.5
    assert warning in warnings_logged()
    json.dumps(found.details(), allow_nan=False)


def test_a_healthy_set_and_model_get_no_warning(tmp_path, warnings_logged):
    write_bin(tmp_path / "faces.bin", *made_up(20))
    context = RankContext()
    score(tmp_path, context=context, batch_size=10)
    assert not warnings_logged()
    assert context.beats == 4


def test_lopsided_folds_are_dealt_again(tmp_path):
    images, same = made_up(40)
    order = np.argsort(~same)
    write_bin(
        tmp_path / "faces.bin", [images[2 * k + j] for k in order for j in (0, 1)], same[order]
    )
    found = score(tmp_path, nrof_folds=2)["faces"]
    assert found.pairs.same.reshape(2, -1).sum(axis=1).tolist() == [10, 10]
    assert found.headline > 0.9


def test_a_pair_set_of_whole_photos_is_refused_and_one_of_crops_is_resized(
    tmp_path, warnings_logged
):
    write_bin(tmp_path / "crops.bin", *made_up(20, size=40))
    sets_in(tmp_path, "crops")
    assert "WARNING" not in warnings_logged()
    photos = [encode(np.zeros((60, 40 + 2 * k, 3), np.uint8)) for k in range(40)]
    write_bin(tmp_path / "photos.bin", photos, np.arange(20) % 2 == 0)
    with pytest.raises(UserError, match=r"whole photos.*oneflow-face pairs"):
        sets_in(tmp_path, "photos")


def test_sets_that_cannot_be_scored_are_refused_when_they_are_opened(tmp_path):
    images, same = made_up(20)
    write_bin(tmp_path / "few.bin", images[:12], same[:6])
    write_bin(tmp_path / "matches.bin", images, [True] * 20)
    write_bin(tmp_path / "broken.bin", [*images[:5], images[5][:-200], *images[6:]], same)
    for target, reason in {
        "few": "6 pairs, too few for 10 folds",
        "matches": "no non-matching pairs",
        "broken": "image 5, of pair 2",
        "matchs": "Did you mean 'matches'",
        "zzz": "It has broken, few, matches",
    }.items():
        with pytest.raises(UserError, match=reason):
            sets_in(tmp_path, target)


def test_sets_are_found_by_name_or_path_and_keep_distinct_names(tmp_path):
    for path in ("a/lfw.bin", "b/lfw.bin", "a/cfp.bin"):
        write_bin(tmp_path / path, *made_up(10))
    other = str(tmp_path / "b" / "lfw.bin")
    sets = sets_in(None, "lfw", other, "cfp.bin", val_dataset_dir=str(tmp_path / "a"))
    assert [each.name for each in sets] == ["lfw", other, "cfp"]


def test_memory_grows_with_the_encoded_bytes_and_not_with_the_pixels(tmp_path):
    model = EvalModel(lambda batch: batch[:, 0, 0].astype(np.float32), RankContext(), 112, 8)
    blank = encode(np.zeros((112, 112, 3), np.uint8))

    def peak(count):
        images = [blank + str(index).encode() for index in range(2 * count)]
        write_bin(tmp_path / "faces.bin", images, np.arange(count) % 2 == 0)
        tracemalloc.start()
        sets = open_validation(ValidationSettings(val_targets=("faces",)), tmp_path, 112)
        score_sets(sets, model)
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    # An image's pixels would be 39 times its bytes.
    assert (peak(600) - peak(60)) / (2 * 540) < 3 * len(blank)
