import pytest
from hypothesis import given
from hypothesis import strategies as st

from oneflow_face.data.datasets.open import open_images
from oneflow_face.data.datasets.stage import stage
from oneflow_face.data.formats.pairs import read_pair_set
from oneflow_face.data.formats.source_paths import read_paths, write_paths
from oneflow_face.errors import UserError
from oneflow_face.prepare.convert.convert import convert
from tests.data.samples import numbered, write_people, write_rec


@pytest.fixture
def files(tmp_path):
    return write_people(
        tmp_path / "people", {f"p{n}": 12 for n in range(7)} | {"Zoë": 12}, (16, 16)
    )


def converted(tmp_path, sources, name, **choices):
    convert([tmp_path / source for source in sources.split()], tmp_path / name, **choices)
    return tmp_path / name


def by_name(path):
    images = open_images(path)
    return {images.name(row): images.image(row) for row in range(len(images))}


@pytest.mark.parametrize("to", ["ofrecord", "rec"])
def test_each_image_keeps_its_path_through_conversions_and_splits(files, tmp_path, to):
    (tmp_path / "people/p0/00.jpg").write_bytes(b"broken")
    assert by_name(converted(tmp_path, "people", "a", to=to, image_size=16)) == files
    second = converted(tmp_path, "a", "b", split="0.5,0.25,0.25", split_by="image", seed=1)
    assert by_name(second) | by_name(second / "val") | by_name(second / "test") == files
    assert by_name(stage(open_images(second), tmp_path / "ram").path) == by_name(second)


def test_a_held_out_pair_set_has_paths_which_are_copied_with_it(files, tmp_path):
    converted(tmp_path, "people", "a", image_size=16, split="0.7,0.3")
    path = converted(tmp_path, "a", "b") / "val.bin"
    images = read_pair_set(path).images
    assert [files[name] for name in read_paths(path, list(map(len, images)))] == list(images)


def test_merged_sources_are_told_apart_and_no_path_is_made_up(files, tmp_path):
    converted(tmp_path, "people", "a", image_size=16)
    write_rec(tmp_path / "rec", numbered(3))
    assert not open_images(converted(tmp_path, "rec", "plain")).has_paths
    merged = open_images(converted(tmp_path, "a rec", "b"))
    paths = sorted(map(merged.source_path, range(len(merged))))
    assert paths == sorted(["", "", "", *(f"a/{name}" for name in files)])


def test_the_paths_of_other_images_are_not_used(files, tmp_path, messages):
    a, b = (converted(tmp_path, "people", f"seed{n}", image_size=16, seed=n) for n in (0, 1))
    (a / "train.paths").replace(b / "train.paths")
    assert not open_images(a).has_paths
    assert open_images(b).name(5).endswith("/5")
    assert "belongs to other images" in messages.text


def test_a_users_file_of_that_name_is_left_alone(files, tmp_path):
    (tmp_path / "a").mkdir()
    (tmp_path / "a/train.paths").write_text("mine")
    with pytest.raises(UserError, match=r"train\.paths is in the way"):
        converted(tmp_path, "people", "a", overwrite=True)


@given(st.lists(st.text("a/é\n\udcff", max_size=5), min_size=1, max_size=200), st.data())
def test_paths_come_back_and_damage_never_gives_others(tmp_path_factory, paths, data):
    packed, lengths = tmp_path_factory.mktemp("paths") / "train", list(range(len(paths)))
    write_paths(packed, paths, lengths)
    assert list(read_paths(packed, lengths)) == paths
    stored = bytearray(packed.with_suffix(".paths").read_bytes())
    stored[data.draw(st.integers(0, len(stored) - 1))] ^= data.draw(st.integers(1, 255))
    packed.with_suffix(".paths").write_bytes(stored)
    try:
        found = list(read_paths(packed, lengths) or paths)
    except UserError:
        return
    assert found == paths
