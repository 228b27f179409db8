"""An archive is read as the folder that it would unpack to."""

import stat
import tarfile
import tempfile
import zipfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from oneflow_face.data.datasets.open import open_images
from oneflow_face.data.datasets.options import SourceOptions
from oneflow_face.errors import UserError
from oneflow_face.prepare.convert.convert import convert
from tests.data.containers import write_archive, write_tar
from tests.data.samples import picture, samples_in

KINDS = [".zip", ".tar", ".tar.gz"]
PEOPLE = {
    f"{name}/{at}.jpg": picture(9 * len(name) + at) for name in ("al", "bob") for at in (2, 10)
}


def unpack(folder, files):
    for name, data in files:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return folder


def contents(path, **options):
    images = open_images(path, **options)
    return [
        (images.source_path(row), images.names[int(label)], int(label), images.image(row))
        for row, label in enumerate(images.labels)
    ]


@given(
    st.sampled_from(KINDS),
    st.sampled_from(["", "./", "faces/", "v2/train/"]),
    st.lists(
        st.tuples(
            st.sampled_from(["s2", "s10", "Zoë B", "007", "__MACOSX"]),
            st.sampled_from(["1.jpg", "02.JPG", "10.png", "._1.jpg", "Thumbs.db", "a.txt"]),
        ),
        unique=True,
    ),
)
def test_an_archive_gives_what_its_folder_does(kind, top, names):
    files = [*((f"{person}/{file}", (person + file).encode()) for person, file in names)]
    files += PEOPLE.items()
    with tempfile.TemporaryDirectory() as work:
        archive = write_archive(
            Path(work, "a" + kind), [(top + name, data) for name, data in files]
        )
        assert contents(archive) == contents(unpack(Path(work, "folder"), files))


@pytest.mark.parametrize("kind", KINDS)
def test_images_are_scaled_and_left_out_as_files_are(tmp_path, kind):
    files = [
        *PEOPLE.items(),
        ("al/grey.png", picture(1, (90, 100), "L", "PNG")),
        ("al/0.jpg", b"?"),
    ]
    facts = convert([write_archive(tmp_path / f"a{kind}", files)], tmp_path / "packed")
    convert([unpack(tmp_path / "folder", files)], tmp_path / "loose")
    assert contents(tmp_path / "packed") == contents(tmp_path / "loose")
    assert (facts["images"], facts["re_encoded"], facts["skipped"]) == (5, 1, 1)


def test_deeper_folders_need_person_depth_which_counts_below_the_top_folder(tmp_path):
    files = [(f"all/{group}/{name}", data) for group in "xy" for name, data in PEOPLE.items()]
    archive = write_archive(tmp_path / "a.zip", files)
    with pytest.raises(UserError, match="--person-depth"):
        open_images(archive)
    assert list(open_images(archive, person_depth=1).names.values()) == ["x", "y"]
    assert len(open_images(archive, person_depth=2).names) == 4


@pytest.mark.parametrize(
    "names", [["ann.jpg", "ann.smith.jpg"], ["me.jpg", "photos/ann/1.jpg", "photos/bob/1.jpg"]]
)
def test_without_labels_every_image_keeps_its_name(tmp_path, names):
    archive = write_tar(tmp_path / "photos2024.tar", [(name, picture(0)) for name in names])
    images = open_images(archive, labelled=False)
    assert sorted(map(images.source_path, range(len(images)))) == names


@pytest.mark.parametrize("top", ["", "set/"])
@pytest.mark.parametrize("depth", [None, 1])
def test_of_an_archive_with_several_splits_only_train_is_read(tmp_path, top, depth):
    files = [(f"{top}train/{name}", data) for name, data in PEOPLE.items()]
    files += [(f"{top}test/{name}/1.jpg", picture(50)) for name in ("al", "cy")]
    archive = write_archive(tmp_path / "a.zip", files)
    alone = unpack(tmp_path / "folder", PEOPLE.items())
    assert contents(archive, person_depth=depth) == contents(alone)
    assert len(open_images(archive, labelled=False)) == 6


def test_several_archives_are_one_set_and_a_name_in_two_must_be_decided(tmp_path):
    files = list(PEOPLE.items())
    write_archive(tmp_path / "in/set_0.zip", files[:2])
    write_archive(tmp_path / "in/set_1.zip", files[2:])
    whole = contents(unpack(tmp_path / "folder", files))
    assert contents(tmp_path / "in") == whole
    write_archive(tmp_path / "in/set_0.zip", files[:3])
    write_archive(tmp_path / "in/set_1.zip", files[3:])
    with pytest.raises(UserError, match="both have 'bob'"):
        open_images(tmp_path / "in")
    assert contents(tmp_path / "in", shared_names="merge") == whole
    assert len(open_images(tmp_path / "in", shared_names="apart").names) == 3


@pytest.mark.parametrize("kind", [".zip", ".tar"])
def test_no_link_or_name_is_followed(tmp_path, kind):
    private = tmp_path / "private.jpg"
    private.write_bytes(picture(99))
    if kind == ".zip":
        link = zipfile.ZipInfo("al/link.jpg")
        link.external_attr = (stat.S_IFLNK | 0o777) << 16
        links = [(link, str(private))]
    else:
        links = [tarfile.TarInfo("al/soft.jpg"), tarfile.TarInfo("al/hard.jpg")]
        for link, kind_of_link in zip(links, (tarfile.SYMTYPE, tarfile.LNKTYPE), strict=True):
            link.type, link.linkname = kind_of_link, str(private)
    files = [*PEOPLE.items(), *links, ("../../escaped/1.jpg", picture(98))]
    archive = write_archive(tmp_path / "a" / "b" / f"in{kind}", files)
    convert([archive], tmp_path / "a/b/out", to="folders", reading=SourceOptions(max_missing=0.5))
    written = {file.read_bytes() for file in tmp_path.rglob("*.jpg") if file != private}
    assert written == set(PEOPLE.values())


@pytest.mark.parametrize("kind", KINDS)
def test_an_archive_that_is_cut_short_is_named(tmp_path, kind):
    archive = write_archive(tmp_path / f"a{kind}", PEOPLE.items())
    archive.write_bytes(archive.read_bytes()[:5000])
    with pytest.raises(UserError, match=f"a{kind} is cut short"):
        samples_in(archive)


def test_a_folder_of_people_with_a_stray_archive_is_still_that_folder(tmp_path):
    write_archive(unpack(tmp_path, PEOPLE.items()) / "backup.zip", [("cy/1.jpg", picture(7))])
    assert list(open_images(tmp_path).names.values()) == ["al", "bob"]


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("faces.tfrecord", "TFRecord"),
        ("set/train.tfrecord-00000-of-00016", "TFRecord"),
        ("set/data.mdb", "LMDB"),
        ("faces.lmdb", "LMDB"),
    ],
)
@pytest.mark.parametrize("labelled", [True, False])
def test_formats_that_are_not_read_are_refused_by_name(tmp_path, name, kind, labelled):
    unpack(tmp_path, [(name, bytes(100))])
    packed = write_tar(tmp_path / "packed.tar", [(name, bytes(100))])
    for path in (tmp_path / name, tmp_path / name.split("/")[0], packed):
        with pytest.raises(UserError, match=f"{kind} format.*WebDataset shards, Parquet, zip"):
            open_images(path, labelled=labelled)
