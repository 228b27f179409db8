"""Who is in an image of a folder or a list: depth, links, shards, case and accents."""

import json
import unicodedata

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from oneflow_face.data.datasets.open import open_images
from oneflow_face.data.datasets.options import SourceOptions, UndecidedError, pointing_to_convert
from oneflow_face.data.datasets.people import label_by_folder
from oneflow_face.errors import UserError
from oneflow_face.prepare.convert.convert import convert
from tests.data.samples import picture, write_people

GROUPS = {"asia/ann": 2, "asia/bob": 1, "europe/ann": 1, "europe/cat/video": 2}


@pytest.fixture
def root(tmp_path):
    return tmp_path / "faces"


def people_in(path, **options):
    """Each label's name and its number of images."""
    images = open_images(path, **options)
    return [(name, int((images.labels == label).sum())) for label, name in images.names.items()]


def test_the_depth_says_which_folder_is_the_person(root):
    write_people(root, GROUPS)
    with pytest.raises(UndecidedError, match=r"--person-depth 1 if it is 'asia', or .* 'asia/ann'"):
        open_images(root)
    assert people_in(root, person_depth=1) == [("asia", 3), ("europe", 3)]
    deeper = [("asia/ann", 2), ("asia/bob", 1), ("europe/ann", 1), ("europe/cat", 2)]
    assert people_in(root, person_depth=2) == deeper
    assert len(open_images(root, labelled=False)) == 6


def test_a_cover_picture_does_not_make_a_group_a_person(root):
    write_people(root, GROUPS)
    (root / "asia" / "cover.jpg").write_bytes(picture(9))
    with pytest.raises(UndecidedError, match="--person-depth"):
        open_images(root)
    assert open_images(root, person_depth=2).skipped == [
        (str(root / "asia" / "cover.jpg"), "not in a person's folder")
    ]


@pytest.mark.parametrize(("depth", "message"), [(3, "in nobody's folder"), (4, "no folders")])
def test_a_depth_that_misses_most_images_is_refused(root, depth, message):
    write_people(root, GROUPS)
    with pytest.raises(UserError, match=message):
        open_images(root, person_depth=depth)


def test_a_subfolder_among_a_persons_own_images_needs_no_option(root):
    write_people(root, {"ann": 1, "ann/more": 2, "bob": 1})
    assert people_in(root) == [("ann", 3), ("bob", 1)]


@pytest.mark.parametrize("command", ["convert", "inspect", "pairs"])
def test_the_commands_refuse_alike_and_take_the_option(root, tmp_path, program, command):
    write_people(root, {f"group {at % 2}/person {at}": 4 for at in range(4)})
    written = {"convert": [tmp_path / "out"], "inspect": [], "pairs": [tmp_path / "out.bin"]}
    arguments = command, root, *written[command], "--json"
    assert "--person-depth" in program(*arguments, status=2).stderr
    facts = json.loads(program(*arguments, "--person-depth", "2").stdout)
    assert facts["matching"] == 20 if command == "pairs" else facts["classes"] == 4


def test_training_is_pointed_to_convert(root):
    write_people(root, GROUPS)
    message = r"--person-depth .* `oneflow-face convert"
    with pytest.raises(UserError, match=message), pointing_to_convert():
        open_images(root)


@pytest.mark.parametrize("target", [".", "..", "ann", "ann/..", "self"])
def test_a_link_that_would_show_images_twice_is_passed_over(root, tmp_path, target):
    write_people(root, {"ann": 2, "bob": 1})
    write_people(tmp_path, {"beside": 1})
    (root / "self").symlink_to(target)
    assert people_in(root) == [("ann", 2), ("bob", 1)]
    assert [each.where for each in open_images(root).skipped] == [str(root / "self")]
    if target != "ann":
        assert len(open_images(root, labelled=False)) == 3


def test_people_and_groups_may_be_links_to_elsewhere(root, tmp_path):
    write_people(tmp_path, {"store/ann": 2, "store/bob": 1, "faces/.cache/cat": 1})
    for name, target in {"a": "../store/ann", "b": "../store/ann", "c": ".cache/cat"}.items():
        (root / name).symlink_to(target)
    assert people_in(root) == [("a", 2), ("c", 1)]
    (tmp_path / "groups").mkdir()
    (tmp_path / "groups" / "g").symlink_to("../store")
    (tmp_path / "store" / "here").symlink_to(".")
    assert people_in(tmp_path / "groups", person_depth=2) == [("g/ann", 2), ("g/bob", 1)]


@pytest.mark.parametrize(
    ("folder", "beside"),
    [("part{}", ".cls"), ("0000{}", ".json"), ("train-00000{}", ".txt"), ("shard_{}", None)],
)
def test_unpacked_shards_are_not_people(root, folder, beside):
    for at in range(6):
        image = root / folder.format(at % 2) / f"{at:08}.jpg"
        image.parent.mkdir(parents=True, exist_ok=True)
        image.write_bytes(picture(at))
        if beside:
            image.with_suffix(beside).write_text("1")
    with pytest.raises(UndecidedError, match="WebDataset"):
        open_images(root)
    assert len(people_in(root, person_depth=1)) == 2


def test_numbered_people_with_notes_beside_their_images_are_no_shards(root):
    for path in write_people(root, {"00001": 2, "00002": 2}):
        (root / path).with_suffix(".json").write_text("{}")
    assert people_in(root) == [("00001", 2), ("00002", 2)]


@pytest.mark.parametrize("as_list", [False, True])
@pytest.mark.parametrize(
    "names", [("Ann", "ann"), ("Ann Lee", "ann_lee"), ("STRASSE", "Straße"), ("007", "7")]
)
def test_shared_names_decides_for_near_names(root, names, as_list):
    images, source = write_people(root, dict.fromkeys([*names], 2)), root
    if as_list:
        source = root / "list.csv"
        rows = (f"{path},{path.split('/')[0]}\n" for path in images)
        source.write_text("path,label\n" + "".join(rows), encoding="utf-8")
    with pytest.raises(UndecidedError, match=r"--shared-names merge .* --shared-names apart"):
        open_images(source)
    assert people_in(source, shared_names="apart") == [(name, 2) for name in names]
    assert len(set(open_images(source, shared_names="merge").labels)) == 1


@pytest.mark.parametrize("shared_names", [None, "apart"])
def test_composed_and_decomposed_accents_are_one_name(root, shared_names):
    write_people(root, {"Zoë": 1, unicodedata.normalize("NFD", "Zoë"): 2, "Zoe": 1})
    assert people_in(root, shared_names=shared_names) == [("Zoe", 1), ("Zoë", 3)]


def test_a_name_that_a_spreadsheet_would_run_is_stored_as_text(root, tmp_path):
    write_people(root, {"x;=1+1": 1, "y": 1})
    convert([root], tmp_path / "out")
    assert "x;'=1+1" in (tmp_path / "out" / "classes.csv").read_text()
    assert people_in(tmp_path / "out") == [("x;=1+1", 1), ("y", 1)]


@settings(max_examples=50, derandomize=True)
@given(st.lists(st.lists(st.sampled_from(["a", "b2", "b10"]), min_size=2, max_size=3), min_size=1))
def test_a_paths_name_is_its_folders_down_to_the_depth(folders):
    paths = ["/".join([*each, "x.jpg"]) for each in folders]
    labels, names = label_by_folder(paths, "list", SourceOptions(person_depth=2))
    assert [names[label] for label in labels] == ["/".join(each[:2]) for each in folders]
    assert len(set(names.values())) == len(names)


def test_one_folder_of_people_among_people_is_refused(tmp_path):
    write_people(tmp_path, {"ann": 4, "bea": 4, "more/dan": 1, "more/eve": 1})
    with pytest.raises(UndecidedError, match="--person-depth 2 if it is 'more/dan'"):
        open_images(tmp_path)


def test_a_name_under_two_split_folders_is_not_two_people_unasked(tmp_path):
    write_people(tmp_path, {"train/ann": 2, "train/bea": 2, "val/ann": 1})
    with pytest.raises(UndecidedError, match="'train/ann' and 'val/ann'"):
        open_images(tmp_path, person_depth=2)
    merged = open_images(tmp_path, person_depth=2, shared_names="merge")
    assert merged.labels.tolist() == [0, 0, 1, 1, 0]


def test_images_above_the_peoples_folders_count_as_missing(root):
    write_people(root, {"asia/ann": 4, "asia/bob": 3, "cat": 3})
    with pytest.raises(UndecidedError, match=r"3 images .* nobody's folder.* --max-missing 0\.3"):
        open_images(root, person_depth=2)
    assert people_in(root, person_depth=2, max_missing=0.3) == [("asia/ann", 4), ("asia/bob", 3)]


def test_links_in_a_persons_folder_are_followed_once(root, tmp_path):
    write_people(tmp_path, {"store/v1": 2, "store/v2": 1, "faces/ann": 0, "faces/bob": 1})
    links = {
        "faces/ann/v1": "store/v1",
        "faces/ann/v1_again": "store/v1",
        "faces/ann/bob": "faces/bob",
        "store/v1/next": "store/v2",
        "store/v2/back": "store/v1",
    }
    for link, target in links.items():
        (tmp_path / link).symlink_to(tmp_path / target)
    assert people_in(root, person_depth=1) == [("ann", 3), ("bob", 1)]
    for name in ("v3", "v4"):
        (root / "ann" / name).symlink_to(tmp_path / "unmounted")
    with pytest.raises(UndecidedError, match="leads nowhere"):
        open_images(root, person_depth=1)
