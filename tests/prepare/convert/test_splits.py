from collections import Counter

import pytest

from oneflow_face.data.formats.pairs import read_pair_set
from oneflow_face.errors import UserError
from oneflow_face.prepare.convert.convert import convert
from tests.data.samples import files_in, numbered, samples_in, write_rec

SAMPLES = numbered(400, people=40)
PERSON = {image: label for label, image in SAMPLES}


@pytest.fixture
def rec(tmp_path):
    return write_rec(tmp_path / "rec", SAMPLES)


def test_held_out_people_become_pair_sets_and_are_never_trained_on(rec, tmp_path):
    convert([rec], tmp_path / "out", split="0.9,0.05,0.05")
    train = samples_in(tmp_path / "out")
    groups = [{PERSON[image] for _, image in train}]
    for name in ("val", "test"):
        pairs = read_pair_set(tmp_path / "out" / f"{name}.bin")
        people = [PERSON[bytes(image)] for image in pairs.images]
        assert list(pairs.same) == [a == b for a, b in zip(people[::2], people[1::2], strict=True)]
        groups.append(set(people))
    assert [len(group) for group in groups] == [36, 2, 2]
    assert len(set.union(*groups)) == 40
    assert Counter(label for label, _ in train) == dict.fromkeys(range(36), 10)


def test_a_split_by_image_shares_out_every_person_evenly(rec, tmp_path):
    convert([rec], tmp_path / "out", split="70,20,10", split_by="image")
    splits = [samples_in(tmp_path / "out" / name) for name in ("train", "val", "test")]
    assert sorted(sample for split in splits for sample in split) == sorted(SAMPLES)
    for split, each in zip(splits, (7, 2, 1), strict=True):
        assert Counter(label for label, _ in split) == dict.fromkeys(range(40), each)


def test_copies_of_an_image_stay_together_and_everyone_is_trained_on(tmp_path):
    rec = write_rec(tmp_path / "rec", [*numbered(30), *numbered(30), (3, b"alone")])
    convert([rec], tmp_path / "out", split=(0.5, 0.5), split_by="image")
    train, val = (set(samples_in(tmp_path / "out" / name)) for name in ("train", "val"))
    assert not train & val
    assert {label for label, _ in train} == {0, 1, 2, 3}


@pytest.mark.parametrize("by", ["identity", "image"])
def test_the_seed_decides_the_split(rec, tmp_path, by):
    for name, seed in zip("abc", (0, 0, 1), strict=True):
        convert([rec], tmp_path / name, split="0.8,0.2", split_by=by, seed=seed)
    assert files_in(tmp_path / "a") == files_in(tmp_path / "b")
    assert set(samples_in(tmp_path / "a")) != set(samples_in(tmp_path / "c"))


@pytest.mark.parametrize(
    ("samples", "by", "message"),
    [
        (numbered(30, people=3), "identity", "fewer than two"),
        (numbered(20, people=10), "identity", r"val\.bin"),
        (numbered(10, people=10), "image", "only 0 can be spared"),
    ],
)
def test_a_split_that_the_data_cannot_fill_is_refused(tmp_path, samples, by, message):
    with pytest.raises(UserError, match=message):
        convert(
            [write_rec(tmp_path / "rec", samples)], tmp_path / "out", split="0.8,0.2", split_by=by
        )
    assert not (tmp_path / "out").exists()


def test_a_copy_is_never_paired_with_itself(tmp_path, messages):
    convert([write_rec(tmp_path / "rec", SAMPLES * 2)], tmp_path / "out", split="0.9,0.1")
    images = list(map(bytes, read_pair_set(tmp_path / "out" / "val.bin").images))
    assert all(a != b for a, b in zip(images[::2], images[1::2], strict=True))
    assert "40 held-out images are byte-identical" in messages.text
    assert (tmp_path / "out" / "skipped.csv").read_text().count("a copy of") == 40


@pytest.mark.parametrize("by", ["identity", "image"])
def test_copies_under_other_people_never_lie_in_two_splits(tmp_path, messages, by):
    strays = [((label + 1) % 40, image) for label, image in SAMPLES[:120]]
    out = tmp_path / "out"
    convert([write_rec(tmp_path / "rec", SAMPLES + strays)], out, split="60,20,20", split_by=by)
    splits = [{image for _, image in samples_in(out)}]
    for name in ("val", "test"):
        if by == "image":
            splits.append({image for _, image in samples_in(out / name)})
        else:
            splits.append(set(map(bytes, read_pair_set(out / f"{name}.bin").images)))
    assert len(set.union(*splits)) == sum(map(len, splits))
    assert "filed under another person" in messages.text


@pytest.mark.parametrize("seed", range(4))
def test_labels_with_a_picture_in_common_are_not_held_out(tmp_path, seed):
    aliases = [(label + 40, image) for label, image in SAMPLES[:40] if label < 30]
    aliases += [(label + 40, b"other " + image) for label, image in SAMPLES if label < 30]
    out = tmp_path / "out"
    convert([write_rec(tmp_path / "rec", SAMPLES + aliases)], out, split="0.9,0.1", seed=seed)
    held_out = {PERSON.get(bytes(image), 0) for image in read_pair_set(out / "val.bin").images}
    assert len(held_out) == 7
    assert held_out <= set(range(30, 40))


def test_a_split_that_must_part_two_labels_of_one_person_is_refused(rec, tmp_path):
    again = write_rec(tmp_path / "again", SAMPLES)
    with pytest.raises(UserError, match="both sides of the split"):
        convert([rec, again], tmp_path / "out", split="0.8,0.2")
