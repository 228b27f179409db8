import pytest

from oneflow_face.data.datasets.open import open_images
from oneflow_face.data.datasets.options import SourceOptions, UndecidedError
from oneflow_face.errors import UserError
from oneflow_face.prepare.convert.convert import convert
from oneflow_face.prepare.make_pairs import make_pairs
from tests.data.samples import numbered, picture, write_parts, write_people, write_rec


def write_list(folder, count, missing):
    for at in range(missing, count):
        (folder / f"{at}.jpg").touch()
    rows = (f"{at}.jpg,{at % 2}\n" for at in range(count))
    (folder / "list.csv").write_text("path,label\n" + "".join(rows))
    return folder / "list.csv"


@pytest.mark.parametrize(("count", "missing"), [(6, 1), (300, 3)])
def test_one_image_or_one_in_a_hundred_may_be_missing(tmp_path, count, missing):
    assert len(open_images(write_list(tmp_path, count, missing))) == count
    with pytest.raises(UndecidedError, match="At most 0%"):
        open_images(tmp_path / "list.csv", max_missing=0)


@pytest.mark.parametrize("labelled", [True, False])
@pytest.mark.parametrize(("count", "missing", "enough"), [(10, 7, 0.7), (1500, 16, 0.02)])
def test_more_is_refused_with_the_share_that_would_do(tmp_path, count, missing, enough, labelled):
    path = write_list(tmp_path, count, missing)
    with pytest.raises(UndecidedError, match=f"^{missing} of the {count:,} .*missing {enough}"):
        open_images(path, labelled=labelled)
    assert len(open_images(path, max_missing=enough)) == count


def test_images_that_cannot_be_read_count_as_missing(tmp_path):
    root, allowed = tmp_path / "faces", SourceOptions(max_missing=0.5)
    for path in list(write_people(root, dict.fromkeys("abcd", 8)))[::2]:
        (root / path).write_text("version https://git-lfs.github.com/spec/v1")
    for command, source in ((convert, [root]), (make_pairs, root)):
        with pytest.raises(UndecidedError, match=r"16 of the 32 .* --max-missing 0\.5"):
            command(source, tmp_path / "out")
        assert not (tmp_path / "out").exists()
    assert convert([root], tmp_path / "out", reading=allowed)["images"] == 16
    assert make_pairs(root, tmp_path / "out.bin", reading=allowed).pairs == 40


def test_empty_records_count_as_missing(tmp_path):
    rec = write_rec(tmp_path / "rec", [(0, b"")] * 11 + numbered(9))
    with pytest.raises(UndecidedError, match="11 of the 20"):
        convert([rec], tmp_path / "out")


def test_people_whose_links_lead_nowhere_count_as_missing(tmp_path):
    write_people(tmp_path, {"ann": 1, "bob": 1})
    for name in ("cat", "dan"):
        (tmp_path / name).symlink_to(tmp_path / "unmounted" / name)
    with pytest.raises(UndecidedError, match="leads nowhere"):
        open_images(tmp_path)
    assert len(open_images(tmp_path, max_missing=0.5)) == 2


@pytest.fixture
def converted(tmp_path):
    convert([write_rec(tmp_path / "rec", numbered(40))], tmp_path / "out", num_parts=4)
    return tmp_path / "out"


@pytest.mark.parametrize("number", range(4))
def test_any_missing_part_is_refused_until_the_share_is_raised(converted, tmp_path, number):
    (converted / "train" / f"part-0000{number}").unlink()
    with pytest.raises(UndecidedError, match=r"missing.* --max-missing 0\.25"):
        open_images(converted)
    allowed = SourceOptions(max_missing=0.25)
    assert convert([converted], tmp_path / "rest", reading=allowed)["images"] == 30
    assert len(open_images(tmp_path / "rest")) == 30


def test_a_part_that_was_emptied_is_refused(converted):
    (converted / "train" / "part-00001").write_bytes(b"")
    with pytest.raises(UndecidedError, match="30 images in 4 parts"):
        open_images(converted)


def test_a_part_left_over_from_another_conversion_is_refused(converted):
    write_parts(converted / "train", [[(0, picture(0))]], "part-00004")
    with pytest.raises(UserError, match="another conversion"):
        open_images(converted, max_missing=1)


def test_another_writers_parts_must_start_at_zero(tmp_path):
    write_parts(tmp_path, [numbered(3)] * 3)
    (tmp_path / "part-00000").unlink()
    with pytest.raises(UndecidedError, match="part-00000 is missing"):
        open_images(tmp_path)


@pytest.mark.parametrize("share", [-0.1, 5, float("nan")])
def test_the_share_lies_between_zero_and_one(share):
    with pytest.raises(UserError, match="--max-missing"):
        SourceOptions(max_missing=share)
