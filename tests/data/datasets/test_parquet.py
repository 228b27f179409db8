import sys

import pytest

from oneflow_face.data.datasets.open import open_images
from oneflow_face.errors import UserError
from oneflow_face.prepare.convert.convert import convert
from tests.data.containers import columns_of, labelled, write_parquet
from tests.data.samples import picture, samples_in

SAMPLES = labelled(12)
LABELS, IMAGES = map(list, zip(*SAMPLES, strict=True))
NAMES = ["Zoe", "Ann", "Bob"]


@pytest.fixture
def published(tmp_path):
    """Two training files and a test file, as a hub's repository holds them."""
    folder = tmp_path / "set" / "data"
    for name, samples in {
        "train-00000-of-00002": SAMPLES[:7],
        "train-00001-of-00002": SAMPLES[7:],
        "test-00000-of-00001": labelled(3, first=50),
    }.items():
        write_parquet(folder / f"{name}.parquet", columns_of(samples), NAMES, row_group_size=3)
    return folder.parent


def named(path, **options):
    images = open_images(path, **options)
    return [(images.names[int(label)], images.image(at)) for at, label in enumerate(images.labels)]


@pytest.mark.parametrize("below", ["", "data", "data/train-*.parquet"])
def test_only_the_training_split_is_read_with_the_schemas_names(published, below):
    assert named(published / below) == [(NAMES[label], image) for label, image in SAMPLES]


def test_splits_are_never_mixed_and_another_is_read_only_by_name(published, tmp_path):
    files = sorted((published / "data").iterdir())
    for sources in (files, [published / "data" / "*.parquet"]):
        with pytest.raises(UserError, match="different splits"):
            convert(sources, tmp_path / "out")
    assert len(open_images(files[0])) == 3
    for file in files[1:]:
        file.unlink()
    with pytest.raises(UserError, match="has no training split"):
        open_images(published)


@pytest.mark.parametrize("number", [0, 1])
def test_a_missing_or_cut_file_is_named(published, number):
    file = published / "data" / f"train-0000{number}-of-00002.parquet"
    file.write_bytes(file.read_bytes()[:-20])
    with pytest.raises(UserError, match=f"{file.name} is cut short"):
        open_images(published)
    file.write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(UserError, match=f"{file.name} is only a Git LFS pointer"):
        open_images(published)
    file.unlink()
    with pytest.raises(UserError, match=f"{file.name} is missing"):
        open_images(published)


def test_files_that_name_their_classes_differently_are_refused(published):
    file = published / "data" / "train-00001-of-00002.parquet"
    write_parquet(file, columns_of(SAMPLES[7:]), NAMES[::-1])
    with pytest.raises(UserError, match="other columns or class names"):
        open_images(published)


def test_plain_bytes_with_names_as_labels(tmp_path):
    people = [NAMES[label] for label in LABELS]
    file = write_parquet(tmp_path / "a.parquet", {"jpg": IMAGES, "label": people})
    assert named(file) == list(zip(people, IMAGES, strict=True))


@pytest.mark.parametrize("headings", [("age", "race"), ("label", "identity")])
def test_label_column_decides_where_no_single_heading_does(tmp_path, headings):
    columns = dict(zip(("image", *headings), (IMAGES, [7] * 12, LABELS), strict=True))
    file = write_parquet(tmp_path / "a.parquet", columns)
    with pytest.raises(UserError, match="--label-column"):
        open_images(file)
    assert samples_in(file, label_column=headings[1]) == SAMPLES
    assert len(open_images(file, labelled=False)) == 12


@pytest.mark.parametrize("label", [None, float("nan"), -1, 3, 1.5])
def test_a_row_without_a_class_is_refused(tmp_path, label):
    columns = columns_of([*SAMPLES[:3], (label, picture(9))])
    with pytest.raises(UserError, match=r"a\.parquet, row 3"):
        open_images(write_parquet(tmp_path / "a.parquet", columns, NAMES))


def test_a_rows_path_is_never_opened(tmp_path):
    (tmp_path / "private.jpg").write_bytes(picture(99))
    columns = columns_of([*SAMPLES, (0, None)])
    columns["image"][-1]["path"] = str(tmp_path / "private.jpg")
    convert([write_parquet(tmp_path / "a.parquet", columns)], tmp_path / "out")
    assert sorted(samples_in(tmp_path / "out")) == sorted(SAMPLES)
    assert "its path is not followed" in (tmp_path / "out/skipped.csv").read_text()


def test_without_pyarrow_the_extra_is_named(published, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(UserError, match=r"oneflow-face\[parquet\]"):
        open_images(published)
