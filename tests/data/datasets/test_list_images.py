import io

import numpy as np
import pytest
from PIL import Image

from oneflow_face.data.datasets.open import open_images
from oneflow_face.data.formats.lists import image_list
from oneflow_face.data.formats.lists.pair_list import read_pair_list
from oneflow_face.data.images.align import TEMPLATE
from oneflow_face.data.images.decode import decode, image_shape
from oneflow_face.data.images.normalise import normalise
from oneflow_face.errors import UserError
from oneflow_face.system import text

PEOPLE = [row // 4 for row in range(12)]
FACE = (TEMPLATE * 2 + (70, 20)).round()


@pytest.fixture
def listed(tmp_path):
    def listed(row, header="", encoding="utf-8", names=("Ann", "Bob", "Cy"), **options):
        lines = [header]
        for i, who in enumerate(PEOPLE):
            for folder in ("", names[who], f"train/{names[who]}", f"val/{names[who]}"):
                (tmp_path / folder).mkdir(parents=True, exist_ok=True)
                (tmp_path / folder / f"{i}.jpg").touch()
            split = ["train", "val"][i % 2]
            lines.append(
                row.format(i=i, n=who, name=names[who], split=split, camera=i % 2, age=20 + i % 5)
            )
        (tmp_path / "list").write_text("\n".join(lines), encoding=encoding)
        return open_images(tmp_path / "list", **options)

    return listed


@pytest.mark.parametrize(
    ("header", "row", "column"),
    [
        ("id,path,person_name", "{i},{i}.jpg,{name}", "column 3 (person_name)"),
        ("path,split,target", "{i}.jpg,{split},{n}", "column 3 (target)"),
        ("path split person", "{i}.jpg {split} {name}", "column 3 (person)"),
        ("path,who", "{i}.jpg,{name}", "column 2 (who)"),
        ("id,path,name,age", "{i},{i}.jpg,{name},3{camera}", "column 3 (name)"),
        ("path,label,person,camera_id", "{i}.jpg,{n},{name},{camera}", "column 2 (label)"),
        (",path", "{i},{name}/{i}.jpg", "the images' folders"),
        (",0", "{i},{name}/{i}.jpg", "the images' folders"),
        ("Our faces", "{name}/{i}.jpg", "the images' folders"),
        ("", "{split}/{name}/{i}.jpg {n}", "column 2"),
        (",0,1", "{i},{i}.jpg,{n}", "column 3 (1)"),
        ("", "{i}.jpg,1234567890123456789{n}", "column 2"),
        ("", "{i}.jpg,1380013800{n}", "column 2"),
    ],
)
def test_the_label_column_is_found_and_named(listed, header, row, column):
    images = listed(row, header)
    assert (images.labels.tolist(), images.label_column) == (PEOPLE, column)


@pytest.mark.parametrize(
    ("header", "row", "wanted"),
    [
        ("path,what,who", "{i}.jpg,{camera},{n}", "Who"),
        ("file,user_id,camera", "{i}.jpg,{n},{camera}", "user id"),
        ("path,id,target", "{i}.jpg,{n},{camera}", "id"),
        ("photo,student_id,class", "{i}.jpg,{n},{camera}", "2"),
        ("path,label,person", "{i}.jpg,{camera},{name}", "person"),
        ("label path", "{i} {n} {i}.jpg {camera}", "2"),
        ("", "{i}.jpg 0 {n} 0", "3"),
        ("", "{i}.jpg {split} {name}", "3"),
        ("", "{i}.jpg {name} c{camera}", "2"),
        ("", "{i}.jpg {name} {split}", "2"),
        ("", "{i}.jpg,{name},{camera}", "2"),
        ("", "{n},{camera},{i}.jpg", "1"),
        ("", "{name}/{i}.jpg,f", "folder"),
        ("", "{name}/{i}.jpg,{age}", "folder"),
        ("", "{name}/{i}.jpg,c{camera}", "folder"),
        ("path,class", "{name}/{i}.jpg,{camera}", "folder"),
        ("", "{i},{name}/{i}.jpg", "folder"),
        ("path,name", "{name}/{i}.jpg,photo{i}", "folder"),
        ("", "{name}/{i}.jpg {split}", "folder"),
        ("", "{name}/{i}.jpg 0.9{i}", "folder"),
        ("", "{split}/{name}/{i}.jpg", "folder"),
    ],
)
def test_doubt_is_refused_until_the_option_decides(listed, header, row, wanted):
    with pytest.raises(UserError, match=r"--label-column.*To train"):
        listed(row, header)
    assert listed(row, header, label_column=wanted).labels.tolist() == PEOPLE
    assert len(listed(row, header, labelled=False)) == 12


def test_namesakes_with_ids_of_their_own_are_refused_however_late_they_come(listed, monkeypatch):
    monkeypatch.setattr(image_list, "_SAMPLED_ROWS", 6)
    with pytest.raises(
        UserError, match=r"\(employee_id\) tell different people apart, from line 10"
    ):
        listed("{i}.jpg,{n},{name}", "path,employee_id,name", names=["Ann", "Bob", "Ann"])


def test_the_depth_says_which_folder_of_a_listed_path_is_the_person(listed):
    row = "{split}/{name}/{i}.jpg"
    with pytest.raises(UserError, match="--person-depth"):
        listed(row)
    assert list(listed(row, person_depth=1).names.values()) == ["train", "val"]
    assert listed(row, person_depth=2, shared_names="apart").names[5] == "val/Cy"
    with pytest.raises(UserError, match="has no label"):
        listed(row, person_depth=3)


@pytest.mark.parametrize("missing", ["NA", "NaN", "nan", "#N/A", "NULL"])
def test_a_missing_value_is_not_a_person(listed, missing):
    with pytest.raises(UserError, match=r"line 10: .* a missing value"):
        listed("{i}.jpg,{name}", "path,label", names=["Ann", "Nan", missing])


def test_a_person_whose_folder_is_called_nan_is_read(listed):
    assert listed("{name}/{i}.jpg,{name}", names=["ann", "bo", "nan"]).labels.tolist() == PEOPLE


def test_leading_zeros_do_not_merge_two_people(listed):
    row, names = "{i}.jpg,{name}", ["007", "7", "8"]
    with pytest.raises(UserError, match="--shared-names"):
        listed(row, names=names)
    assert len(set(listed(row, names=names, shared_names="apart").labels)) == 3
    assert set(listed(row, names=names, shared_names="merge").labels) == {7, 8}


@pytest.mark.parametrize(
    "names", [["Ann Kim", "Ann Lee", "Zoë de Wit"], ["Ann", "Ann Lee", "李 明"]]
)
def test_names_with_spaces_stay_whole_or_are_refused(listed, names):
    for row in ('{i}.jpg "{name}"', "{name}/{i}.jpg {name}", "{name} {name}/{i}.jpg"):
        assert list(listed(row, names=names).names.values()) == names
    with pytest.raises(UserError, match="put it in quotes"):
        listed("{i}.jpg {name}", names=names)


def test_a_capitalised_column_is_not_taken_for_a_surname(listed):
    with pytest.raises(UserError, match="--label-column"):
        listed("{i}.jpg {name}", names=["Ann Indoor", "Ann Outdoor", "Bob Indoor"])


@pytest.mark.parametrize("mark", [" ", ","])
def test_a_name_is_never_cut_at_a_separator(listed, mark):
    with pytest.raises(UserError, match=r"quotes|--label-column"):
        listed(f"{{i}}.jpg{mark}{{name}}", f"path{mark}label", names=["ann", f"ann{mark}lee", "bo"])


def with_points(listed, tmp_path, row, header=""):
    images = listed("{i}.jpg {n}")
    rows = (row.format(i=i, n=i // 4) for i in range(12))
    (tmp_path / "points").write_text("\n".join([header, *rows]))
    images.add_landmarks(tmp_path / "points")
    return images


def spelt(points):
    return " ".join(map(str, points.ravel()))


def test_landmarks_in_the_documented_shapes_need_no_header(listed, tmp_path):
    for score in ("", " 0.9"):
        assert (
            with_points(listed, tmp_path, "{i}.jpg " + spelt(FACE) + score).landmarks == FACE
        ).all()
    for start in ("{i}.jpg {n} ", "{n} {i}.jpg ", "{name}/{i}.jpg "):
        images = listed(start + spelt(FACE))
        assert (images.landmarks == FACE).all()
        assert images.labels.tolist() == PEOPLE


@pytest.mark.parametrize("corner", [(0, 0), (70, 20), (20, 70), (300, 100), (100, 300)])
@pytest.mark.parametrize("scale", [1, 2])
def test_landmarks_in_any_other_shape_are_refused(listed, tmp_path, corner, scale):
    face = TEMPLATE * scale + corner
    others = [spelt(face.T), spelt(face[:, ::-1]), spelt(face / 900), "60 9 200 230 " + spelt(face)]
    for numbers in [*others, "{n} " + spelt(face)]:
        with pytest.raises(UserError, match="header that names"):
            with_points(listed, tmp_path, "{i}.jpg " + numbers)
    for numbers in [*others, spelt(face) + " 0.9"]:
        with pytest.raises(UserError, match="header that names"):
            listed("{i}.jpg {n} " + numbers, label_column="2")
    with pytest.raises(UserError, match="header that names"):
        listed("{name}/{i}.jpg " + spelt(face) + " 0.9", label_column="folder")


def test_a_header_places_landmarks_among_other_columns(listed, tmp_path):
    header = "path label left top right bottom x1 x2 x3 x4 x5 y1 y2 y3 y4 y5"
    row = "{i}.jpg {n} 60 9 200 230 " + spelt(FACE.T)
    assert (with_points(listed, tmp_path, row, header).landmarks == FACE).all()
    assert (listed(row, header).landmarks == FACE).all()


def test_numbers_under_other_headings_are_not_landmarks(listed):
    images = listed("{i}.jpg {n}" + " 1" * 11, "path label a b c d e f g h i j k")
    assert (images.labels.tolist(), images.landmarks) == (PEOPLE, None)


@pytest.mark.parametrize("kind", ["TIFF", "AVIF", "HEIF"])
def test_further_formats_are_read_and_stored_as_jpeg(kind):
    if kind == "HEIF":
        pytest.importorskip("pillow_heif").register_heif_opener()
    Image.init()
    if kind not in Image.SAVE:
        pytest.skip(f"this Pillow has no {kind}")
    Image.new("RGB", (64, 64), (200, 90, 30)).save(file := io.BytesIO(), kind)
    stored = Image.open(io.BytesIO(normalise(file.getvalue(), 64)))
    assert stored.format == "JPEG"
    assert np.abs(np.asarray(stored) - np.array((200, 90, 30))).max() < 8


def test_no_picture_in_a_folder_is_dropped_in_silence(tmp_path):
    for name in ("a.jfif", "b.TIF", "c.avif", "d.heic", "e.gif", "README"):
        (tmp_path / name).touch()
    images = open_images(tmp_path, labelled=False)
    assert (len(images), [each.where for each in images.skipped]) == (4, [f"{tmp_path}/e.gif"])


@pytest.mark.parametrize(
    "content",
    [
        "0.jpg 1\n1.jpg 1\n2.jpg 0\n3.jpg 0\n4.jpg 7\n5.jpg 7",
        "0.jpg 1.jpg 1\n2.jpg 3.jpg -1\n4.jpg 5.jpg 1",
        ",a,b,same\n0,0.jpg,1.jpg,1\n1,2.jpg,3.jpg,0\n2,4.jpg,5.jpg,1",
        "0 0.jpg 1.jpg True\n1 2.jpg 3.jpg False\n2 4.jpg 5.jpg True",
    ],
)
def test_further_forms_of_pair_lists(tmp_path, content):
    for i in range(6):
        (tmp_path / f"{i}.jpg").touch()
    (tmp_path / "pairs").write_text(content)
    pairs = read_pair_list(tmp_path / "pairs", tmp_path)
    found = [(pair.first.stem, pair.second.stem, pair.same) for pair in pairs]
    assert found == [("0", "1", True), ("2", "3", False), ("4", "5", True)]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_lines_are_whole_across_blocks(tmp_path, monkeypatch, encoding):
    monkeypatch.setattr(text, "_BLOCK_BYTES", 64)
    lines = ["a.jpg 1"] * 30 + [f"李明/{i}.jpg José" for i in range(200)]
    (tmp_path / "list").write_bytes("\r\n".join(lines).encode(encoding))
    assert list(text.read_lines(tmp_path / "list")) == lines


@pytest.mark.parametrize(("gib", "reason"), [(2, "not a text file"), (9, "limit of 8,192 MiB")])
def test_huge_files_are_refused_unread(tmp_path, gib, reason):
    with (tmp_path / "list").open("wb") as file:
        file.truncate(gib << 30)
    with pytest.raises(UserError, match=reason):
        open_images(tmp_path / "list")


def test_row_numbers_and_splits_do_not_pass_for_people(listed):
    assert listed("{i}\t5.0\t{i}.jpg").labels.tolist() == [5] * 12
    for header, row in [("", "{i}.jpg,5,{i}"), ("path,split", "{i}.jpg,{split}")]:
        with pytest.raises(UserError, match="--label-column"):
            listed(row, header)


def test_a_tiff_is_turned_upright_once():
    pixels, exif = np.arange(72, dtype=np.uint8).reshape(4, 6, 3), Image.Exif()
    exif[274] = 6
    Image.fromarray(pixels).save(file := io.BytesIO(), "TIFF", exif=exif)
    assert np.array_equal(decode(file.getvalue()), np.rot90(pixels, -1))
    assert image_shape(file.getvalue()) == (6, 4)


def test_names_with_spaces_stay_whole_before_landmarks(listed):
    points = " ".join(map(str, FACE.ravel() + 0.5))
    images = listed('{i}.jpg "{name}" ' + points, names=["Ann Kim", "Ann Lee", "Bo Lee"])
    assert images.labels.tolist() == PEOPLE


def test_a_pair_list_that_may_flag_different_people_is_refused(tmp_path):
    (tmp_path / "pairs").write_text("a,b,is_different\n0.jpg,1.jpg,0")
    with pytest.raises(UserError, match="1 may mean different people"):
        read_pair_list(tmp_path / "pairs", tmp_path)


def test_many_landmarks_that_form_no_face_are_refused(listed, tmp_path):
    good, bad = " ".join(map(str, FACE.ravel())), "0 " * 10
    rows = [f"{i}.jpg {bad if i < 3 else good}" for i in range(12)]
    (tmp_path / "points").write_text("\n".join(rows))
    with pytest.raises(UserError, match="3 of 12 images do not form a face"):
        listed("{i}.jpg {n}").add_landmarks(tmp_path / "points")


def test_one_row_without_numbers_does_not_hide_the_landmarks(listed):
    points = " ".join(map(str, FACE.ravel()))
    with pytest.raises(UserError, match="line 10: found 'nan'"):
        listed("{i}.jpg {n} {name}", names=[points, points, "nan " * 10], label_column="2")


def test_an_image_whose_landmarks_form_no_face_is_unreadable(listed, tmp_path):
    good, bad = (" ".join(map(str, points.ravel())) for points in (FACE, FACE / 1000))
    rows = [f"{i}.jpg {PEOPLE[i]} {bad if i == 3 else good}" for i in (0, *range(12))]
    in_file = listed("{i}.jpg {n}")
    (tmp_path / "points").write_text(
        "\n".join(f"{row.split()[0]} {row.split(' ', 2)[2]}" for row in rows)
    )
    in_file.add_landmarks(tmp_path / "points")
    (tmp_path / "both").write_text("\n".join(rows))
    for images in (in_file, open_images(tmp_path / "both")):
        assert images.image(2) == images.image(4) == b""
        with pytest.raises(UserError, match="do not form a face"):
            images.image(3)
