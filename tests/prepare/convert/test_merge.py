import unicodedata

import pytest

from oneflow_face.data.datasets.open import open_images
from oneflow_face.data.datasets.options import SourceOptions, UndecidedError
from oneflow_face.data.formats.pairs import read_pair_set
from oneflow_face.errors import UserError
from oneflow_face.prepare.convert.convert import convert
from tests.data.samples import numbered, samples_in, write_people, write_rec

MERGE, APART = SourceOptions(shared_names="merge"), SourceOptions(shared_names="apart")


def write_named(folder, names, each=5):
    """Every image holds its person's name, before a `|`."""
    samples = [
        (label, f"{name}|{folder.name} {at}".encode())
        for label, name in enumerate(names)
        for at in range(each)
    ]
    rows = "".join(f"{label},{name}\n" for label, name in enumerate(names))
    (write_rec(folder, samples) / "classes.csv").write_text("label,name\n" + rows, encoding="utf-8")
    return folder


def names_in(images):
    return {bytes(image).split(b"|")[0].decode() for image in images}


def people_in(folder):
    images = open_images(folder)
    return [(name, int((images.labels == label).sum())) for label, name in images.names.items()]


@pytest.mark.parametrize("spelling", ["Zoë", "ZOË", unicodedata.normalize("NFD", "Zoë")])
def test_a_name_in_two_sources_needs_an_answer(tmp_path, spelling):
    a, b = (
        write_named(tmp_path / "a", ["ann", "Zoë"]),
        write_named(tmp_path / "b", [spelling, "bo"]),
    )
    with pytest.raises(UndecidedError, match=r"share 1 .*--shared-names merge .* apart"):
        convert([a, b], tmp_path / "out")
    convert([a, b], tmp_path / "merged", reading=MERGE)
    assert people_in(tmp_path / "merged") == [("ann", 5), ("Zoë", 10), ("bo", 5)]
    convert([a, b], tmp_path / "apart", reading=APART)
    assert [count for _, count in people_in(tmp_path / "apart")] == [5] * 4


def test_min_images_counts_a_merged_person_once(tmp_path):
    a, b = write_named(tmp_path / "a", ["ann", "bo"]), write_named(tmp_path / "b", ["bo"])
    assert convert([a, b], tmp_path / "out", reading=MERGE, min_images=6)["skipped"] == 1
    assert people_in(tmp_path / "out") == [("bo", 10)]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("how", ["merge", "apart", "apart, and split later"])
def test_no_name_lies_on_both_sides_of_a_split(tmp_path, how, seed):
    names, out = [f"person {at}" for at in range(20)], tmp_path / "out"
    sources = [write_named(tmp_path / "a", names), write_named(tmp_path / "b", names[:3:-1])]
    reading = MERGE if how == "merge" else APART
    if "later" in how:
        convert(sources, tmp_path / "both", reading=reading)
        sources, reading = [tmp_path / "both"], SourceOptions()
    convert(sources, out, reading=reading, split="60,20,20", seed=seed)
    sides = [names_in(image for _, image in samples_in(out))]
    sides += [names_in(read_pair_set(out / name).images) for name in ("val.bin", "test.bin")]
    assert [len(side) for side in sides] == [12, 4, 4]
    assert set.union(*sides) == set(names)


def test_a_merge_does_not_bring_held_out_people_back(tmp_path):
    write_people(tmp_path / "faces", {f"person {at}": 5 for at in range(6)})
    convert([tmp_path / "faces"], split := tmp_path / "split", split="0.6,0.4")
    with pytest.raises(UserError, match=r"val\.bin holds 'person .' out of training"):
        convert([split, tmp_path / "faces"], tmp_path / "out", reading=MERGE)
    others = write_named(tmp_path / "others", ["ann", "bo"])
    assert convert([split, others], tmp_path / "out")["pair_sets"] == ["val"]


@pytest.mark.parametrize("reading", [SourceOptions(), MERGE])
def test_names_that_are_only_numbers_stay_apart(tmp_path, reading):
    sources = [write_named(tmp_path / name, ["0001", "0002"]) for name in "ab"]
    assert convert(sources, tmp_path / "out", reading=reading)["classes"] == 4


def test_a_source_with_one_label_needs_a_name_to_be_merged(tmp_path):
    other, one = write_rec(tmp_path / "a", numbered(6)), write_rec(tmp_path / "b", numbered(6, 1))
    convert([one], tmp_path / "renumbered", renumber=True)
    for source in (one, tmp_path / "renumbered"):
        with pytest.raises(UserError, match="has the label 0, and no name"):
            convert([other, source], tmp_path / "out", reading=APART)
    assert convert([other, write_named(tmp_path / "c", ["ann"])], tmp_path / "out")["classes"] == 4


def test_one_source_under_two_names_is_refused(tmp_path):
    rec = write_rec(tmp_path / "rec", numbered(6))
    with pytest.raises(UserError, match="given twice"):
        convert([rec, rec / "train.rec"], tmp_path / "out")
