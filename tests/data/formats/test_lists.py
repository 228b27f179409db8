import csv
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from oneflow_face.data.formats.dataset_folder import (
    read_dataset_names,
    read_name_map,
    write_name_map,
)
from oneflow_face.data.formats.lists.image_list import ImageList
from oneflow_face.data.formats.lists.landmarks import read_landmarks
from oneflow_face.data.formats.lists.table import read_rows
from oneflow_face.data.formats.recordio.sidecars import read_class_count, read_idx
from oneflow_face.errors import UserError

FACE = "38 52 74 51 56 72 42 92 71 93"
ENCODINGS = pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
DELIMITERS = pytest.mark.parametrize("mark", ["\t", ",", ";", " ", ", ", "   "])


def saved(tmp_path, text, encoding="utf-8"):
    (tmp_path / "list").write_bytes(text.encode(encoding))
    return tmp_path / "list"


def entries(tmp_path, text, encoding="utf-8"):
    return list(ImageList(saved(tmp_path, text, encoding), tmp_path))


@ENCODINGS
@DELIMITERS
def test_rows_are_the_same_however_the_file_was_saved(tmp_path, encoding, mark):
    text = f'# note\r\na{mark}1\r\n\r\n"b, ""c""; d"{mark}2{mark}\r\n李{mark}3'
    assert list(read_rows(saved(tmp_path, text, encoding))) == [
        (2, ["a", "1"]),
        (4, ['b, "c"; d', "2"]),
        (5, ["李", "3"]),
    ]


@pytest.mark.parametrize(
    "rest",
    ['"b,2\nc,3\nd,4\n', '"b,2\nc,3\n"d",4\n', 'b.jpg,"Bo\nc.jpg,Cy"\n', 'b.jpg,"\nc.jpg,"\n'],
)
def test_an_open_quotation_mark_does_not_swallow_rows(tmp_path, rest):
    with pytest.raises(UserError, match="line 2: a quotation mark"):
        list(read_rows(saved(tmp_path, "a,1\n" + rest)))


@pytest.mark.parametrize("mark", ",;\t")
def test_a_quoted_cell_may_hold_line_breaks(tmp_path, mark):
    text = 'path|note|label\r\na.jpg|"one\n\n# two\r\nthree\nfour"|Ann\r\nb.jpg||Bo\r\n'
    found = entries(tmp_path, text.replace("|", mark))
    assert [entry[:3] for entry in found] == [(2, "a.jpg", "Ann"), (7, "b.jpg", "Bo")]


@given(st.lists(st.text('a ,;"\n#'), min_size=1, max_size=5), st.sampled_from(",;\t"))
def test_what_the_csv_module_writes_is_read_back(tmp_path_factory, notes, mark):
    rows = [["1.jpg", note, "x"] for note in notes]
    csv.writer(text := io.StringIO(), delimiter=mark, quoting=csv.QUOTE_ALL).writerows(rows)
    found = read_rows(saved(tmp_path_factory.getbasetemp(), text.getvalue()))
    assert [cells for _, cells in found] == [[cell.strip() for cell in row] for row in rows]


@DELIMITERS
@pytest.mark.parametrize(
    "layout",
    [
        "{path}|{label}",
        "{label}|{path}",
        "17|{label}|{path}",
        "17|{label}|9.000000|{path}",
        "1|{path}|{label}",
        "1|{path}|{label}|0|0|50|50",
    ],
)
@pytest.mark.parametrize("header", ["", "first|second\n", "Faces\n\nfirst|second\n"])
def test_every_layout_gives_the_same_paths_and_labels(tmp_path, mark, layout, header):
    rows = [("7 Zoë Lee/a 1.JPG", "2.000000"), ("bob/b.png", "0")]
    (tmp_path / "7 Zoë Lee").mkdir()
    (tmp_path / rows[0][0]).touch()
    lines = (layout.format(path=path.replace("/", "\\"), label=label) for path, label in rows)
    found = entries(tmp_path, (header + "\n".join(lines)).replace("|", mark))
    assert [(entry.path, entry.label) for entry in found] == rows


@pytest.mark.parametrize(
    "text",
    [
        "age,file,camera,Person\n31,Ann Lee/a.jpg,2,Ann Lee",
        "Ann Lee/a.jpg Ann Lee",
        "Ann Lee/a.jpg",
    ],
)
def test_a_name_comes_from_its_column_or_from_the_folder(tmp_path, text):
    assert entries(tmp_path, text)[0][1:3] == ("Ann Lee/a.jpg", "Ann Lee")


def test_landmarks_come_out_as_points_from_either_layout(tmp_path):
    points, columns = FACE, "0 0 9 9 38 74 56 42 71 52 51 72 92 93"
    expected = [float(word) for word in points.split()]
    assert entries(tmp_path, f"a.jpg 3 {points}")[0].landmarks == expected
    assert entries(tmp_path, f"0 a.jpg 3 {columns}")[0].landmarks == expected
    assert entries(tmp_path, f"1 a.jpg 3 {columns}")[0].landmarks is None
    file = saved(tmp_path, f"name points\nan n\\a.jpg {points} 0.9\nbob/b {points}")
    assert list(read_landmarks(file)) == [("an n/a", expected), ("bob/b", expected)]


@pytest.mark.parametrize("line", ["b.txt,1", "b.jpg,", "oops"])
def test_a_line_without_an_image_or_a_label_is_named(tmp_path, line):
    with pytest.raises(UserError, match="line 3"):
        entries(tmp_path, f"x/a.jpg,0\nx/c.jpg,0\n{line}\n")


def test_a_missing_label_is_not_made_up_from_the_folder(tmp_path):
    with pytest.raises(UserError, match=r"line 3: x/b\.jpg has no label"):
        entries(tmp_path, "x/a.jpg,0\nx/c.jpg,0\nx/b.jpg,\n")
    with pytest.raises(UserError, match=r"line 1: x/a\.jpg has no label"):
        entries(tmp_path, "x/a.jpg,\nx/c.jpg,0\n")


def test_an_image_of_another_format_is_not_taken_for_a_header(tmp_path):
    with pytest.raises(UserError, match="line 1: no image"):
        entries(tmp_path, "a.gif,ann\nb.jpg,bob\n")


@ENCODINGS
@DELIMITERS
def test_idx_and_property_are_the_same_however_they_were_saved(tmp_path, encoding, mark):
    idx = f"key{mark}offset\r\n1{mark}0\r\n\r\n0{mark}36.000000\r\n"
    assert read_idx(saved(tmp_path, idx, encoding))[1].tolist() == [0, 36]
    facts = f"\r\n85742{mark}112{mark}112\r\n5822653\r\nshuffled"
    assert read_class_count(saved(tmp_path, facts, encoding)) == 85742


def test_names_stay_text_in_a_spreadsheet_and_come_back_unchanged(tmp_path):
    names = dict(enumerate(["=SUM(A1)", "-x", "'quoted", 'a, "b"; c', " 李", "@home"]))
    write_name_map(tmp_path / "map", ((label, name, "+src", 1) for label, name in names.items()))
    assert not any(cell[0] in "=+-@" for _, cells in read_rows(tmp_path / "map") for cell in cells)
    assert read_name_map(tmp_path / "map") == names


@pytest.mark.parametrize("mark", [",", " "])
@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("path label x1 x2 x3 x4 x5 y1 y2 y3 y4 y5", "a.jpg 3 1 2 3 4 5 11 12 13 14 15"),
        (
            "path label P5Y P5X P4Y P4X P3Y P3X P2Y P2X P1Y P1X",
            "a.jpg 3 15 5 14 4 13 3 12 2 11 1",
        ),
        (
            "path label score x_0 y_0 x_1 y_1 x_2 y_2 x_3 y_3 x_4 y_4",
            "a.jpg 3 0.9 1 11 2 12 3 13 4 14 5 15",
        ),
    ],
)
def test_a_header_says_which_column_holds_which_landmark(tmp_path, header, row, mark):
    text, expected = f"{header}\n{row}".replace(" ", mark), [1, 11, 2, 12, 3, 13, 4, 14, 5, 15]
    assert entries(tmp_path, text)[0].landmarks == expected
    assert list(read_landmarks(saved(tmp_path, text))) == [("a", expected)]
    with pytest.raises(UserError, match=r"line 2: found '\?'"):
        list(read_landmarks(saved(tmp_path, text.replace("14", "?"))))


@pytest.mark.parametrize(("heading", "name"), [("path ", "an n/a"), ("", "a")])
def test_a_landmark_header_may_have_fewer_words_than_its_rows(tmp_path, heading, name):
    text = f"{heading}x1 y1 x2 y2 x3 y3 x4 y4 x5 y5\n{name}.jpg 0 1 2 3 4 5 6 7 8 9 0.5"
    assert list(read_landmarks(saved(tmp_path, text))) == [(name, list(range(10)))]


def test_landmarks_are_found_under_either_spelling_of_an_accent(tmp_path):
    file = saved(tmp_path, "Jose\u0301/a.jpg" + " " + FACE)
    assert next(read_landmarks(file))[0] == "Jos\u00e9/a"


@DELIMITERS
@pytest.mark.parametrize(
    "text",
    [
        "Label|Name\n0|Ann\n1|José",
        "Our people\n\nLABEL|NAME\n0|Ann\n1|José",
        "People||\n||\nname|images|label\nAnn|7|0\nJosé|9|1.0",
        "id|person_name|label\n5|Ann|0\n6|José|1",
        "class_id|class_name\n1|José\n0|Ann",
        "0|Ann\n1|José",
    ],
)
def test_a_name_map_is_read_by_its_headings(tmp_path, text, mark):
    names = read_dataset_names(saved(tmp_path, text.replace("|", mark), "cp1252"))
    assert names == {0: "Ann", 1: "José"}


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("nr,wer\n0,Ann", "no columns headed"),
        ("label,name\n0,Ann\n0,Bo", "line 3: label 0 is 'Bo'"),
        ("name,label\n,0", "line 2: expected a label and a name"),
    ],
)
def test_names_that_cannot_be_read_are_not_ignored(tmp_path, text, reason):
    with pytest.raises(UserError, match=reason):
        read_dataset_names(saved(tmp_path, text))
