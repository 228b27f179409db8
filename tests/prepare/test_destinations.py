"""What `convert`, `pairs` and `inspect` may write, and how openly."""

from pathlib import Path

import pytest

from oneflow_face.data.datasets.open import open_images
from oneflow_face.errors import UserError
from oneflow_face.prepare.convert.convert import convert
from oneflow_face.prepare.inspect.inspect import inspect
from oneflow_face.prepare.make_pairs import make_pairs
from tests.data.samples import files_in, numbered, write_parts, write_people, write_rec


@pytest.fixture
def faces(tmp_path):
    write_people(tmp_path / "faces", dict.fromkeys("abcd", 4), size=(56, 56))
    return tmp_path / "faces"


def test_a_url_is_no_destination(faces, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match="URL"):
        convert([faces], Path("s3://bucket/faces"))
    with pytest.raises(UserError, match="URL"):
        make_pairs(faces, Path("gs://bucket/val.bin"))
    with pytest.raises(UserError, match="URL"):
        inspect(faces, sheet=Path("s3://bucket/sheet.png"))
    assert list(tmp_path.iterdir()) == [faces]


@pytest.mark.parametrize("name", ["val.bin", "val"])
def test_a_pair_set_is_not_written_over_itself(faces, tmp_path, name):
    make_pairs(faces, tmp_path / name)
    before = files_in(tmp_path)
    with pytest.raises(UserError, match="would replace the input"):
        make_pairs(tmp_path / name, tmp_path / name, overwrite=True, balance=True)
    assert files_in(tmp_path) == before


def test_a_users_file_is_not_taken_for_a_pair_sets_paths(faces, tmp_path):
    (tmp_path / "val.bin.paths").write_text("mine")
    with pytest.raises(UserError, match="in the way"):
        make_pairs(faces, tmp_path / "val.bin", overwrite=True)


def test_a_sheet_is_not_drawn_over_an_image_of_the_dataset(faces):
    with pytest.raises(UserError, match="would replace the input"):
        inspect(faces, sheet=faces / "c" / "1.jpg", overwrite=True)


def test_a_sources_own_names_outlive_a_conversion_into_its_folder(tmp_path):
    rec = write_rec(tmp_path / "rec", numbered(7))
    (rec / "classes.csv").write_text("label,name,note\n0,ann,x\n1,bob,y\n2,cat,z\n")
    before = files_in(rec)
    convert([rec], rec)
    convert([rec], rec, overwrite=True)
    with pytest.raises(UserError, match=r"would replace .*classes\.csv"):
        convert([rec], rec, overwrite=True, min_images=3)
    assert before.items() <= files_in(rec).items()
    names = {0: "ann", 1: "bob", 2: "cat"}
    assert open_images(rec).names == open_images(rec / "train.rec").names == names


def test_only_what_is_written_is_counted_and_few_lines_are_printed(faces, tmp_path, messages):
    write_people(faces, {f"single {at}": 1 for at in range(30)}, size=(56, 56))
    facts = convert([faces], tmp_path / "out", to="folders", min_images=2)
    assert (facts["images"], facts["re_encoded"], facts["skipped"]) == (16, 16, 30)
    assert "16 images were scaled" in messages.text
    assert "Skipped 20 more" in messages.text
    assert len(messages.records) == 12


@pytest.mark.parametrize("closed_first", [True, False])
def test_an_index_is_no_more_open_than_its_parts(tmp_path, closed_first):
    part = write_parts(tmp_path, [numbered(3)]) / "part-00000"
    index = tmp_path / ".part-00000.index"
    if not closed_first:
        open_images(tmp_path)
        index.chmod(0o644)
    part.chmod(0o600)
    open_images(tmp_path)
    assert index.stat().st_mode & 0o077 == 0


def test_what_an_interrupted_conversion_leaves_is_private(faces, tmp_path, monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr("oneflow_face.prepare.convert.convert.make_plan", interrupt)
    with pytest.raises(KeyboardInterrupt):
        convert([faces], tmp_path / "out")
    assert (tmp_path / "out" / ".converting" / "spools").stat().st_mode & 0o077 == 0
