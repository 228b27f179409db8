import csv
import io
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from oneflow_face.data.datasets.images import Images
from oneflow_face.errors import UserError
from oneflow_face.prepare.audit import findings
from oneflow_face.prepare.audit.csv_names import escape_cell
from oneflow_face.prepare.audit.findings import Finding, Found, write_findings
from oneflow_face.prepare.audit.fixes import read_fixes

HEADER = "kind,action,person,image,other\n"


class Named(Images):
    """Person k has rows 2k and 2k + 1."""

    path = Path("faces")

    def __init__(self, *people, files=("a.jpg", "b.jpg")):
        self.names, self._files = dict(enumerate(people)), files
        self.labels = np.repeat(np.arange(len(people)), 2)

    def image(self, row):
        return bytes([row])

    def name(self, row):
        return f"{self.names[row // 2]}/{self._files[row % 2]}"


@pytest.fixture
def apply(tmp_path):
    def apply(text, images=None, encoding="utf-8"):
        (tmp_path / "findings.csv").write_bytes(text.encode(encoding))
        return read_fixes(tmp_path / "findings.csv", images or Named("Ann", "Bo", "Cy", "Zoë"))

    return apply


@pytest.mark.parametrize("delimiter", ",;\t")
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_only_the_actions_left_apply_however_the_file_is_saved(apply, delimiter, encoding):
    rows = [
        ["Checked on Monday"],
        ["Score", "Other", "Image", "mine", "Person", "Action", "Kind"],
        ["0,9", "Bo/a.jpg", "Zoë\\b.jpg", "yes, sure", "Zoë", "Drop ", "duplicate"],
        ["0,9", "", "Ann/a.jpg", "", "Ann", "", "outlier"],
        [""] * 7,
        ["0,9", "", "gone/a.jpg", "", "gone", "keep", "quality"],
        ["0,9", "Zoë", "", "", "Bo", "MERGE", "alias"],
        ["0,9", "Bo", "Ann/b.jpg", "", "Ann", "move", "outlier"],
        ["0,9", "someone", "", "", "Cy", "drop", "overlap"],
    ]
    csv.writer(text := io.StringIO(), delimiter=delimiter).writerows(rows)
    fixes = apply(text.getvalue(), encoding=encoding)
    assert (set(fixes.dropped), fixes.merged, fixes.moved) == ({4, 5, 7}, {1: 3}, 1)
    assert fixes.labels.tolist() == [0, 3, 3, 3, 2, 2, 3, 3]
    assert fixes.dropped[7] == "duplicate, dropped by findings.csv line 3"


@pytest.mark.parametrize(
    "links", ["Ann Bo,Bo Cy", "Bo Cy,Ann Bo", "Ann Bo,Ann Cy", "Ann Bo,Bo Cy,Cy Ann"]
)
def test_chains_and_rings_of_merges_end_in_one_person(apply, links):
    lines = ["alias,merge,{},,{}\n".format(*link.split()) for link in links.split(",")]
    assert apply(HEADER + "".join(lines)).labels.tolist() == [2] * 6 + [3] * 2


@pytest.mark.parametrize(
    "link", ["alias,merge,Ann,,Bo", "alias,merge,Bo,,Ann", "outlier,move,Ann,Ann/a.jpg,Bo"]
)
def test_a_dropped_person_cannot_stay_under_another_name(apply, link):
    with pytest.raises(UserError, match=r"drops 'Bo' .*line 3.* show the same person"):
        apply(HEADER + f"{link}\noverlap,drop,Bo,,x\n")
    both = apply(HEADER + f"{link}\noverlap,drop,Cy,,x\n")
    assert set(both.dropped) == {4, 5}


@pytest.mark.parametrize("start", ["#", "# ", "##", " #", '"#"'])
def test_a_row_that_starts_with_a_hash_is_a_comment(apply, start):
    rows = [f"{start}quality,drop,Ann,Ann/a.jpg,", "#why, really", "quality,drop,Bo,Bo/a.jpg,"]
    assert set(apply(HEADER + "\n".join(rows)).dropped) == {2}


def test_a_name_that_starts_with_a_hash_is_not_taken_for_a_comment(apply):
    header, images = "person,kind,action,image,other\n", Named("#1", "Bo", "Cy")
    assert set(apply(header + "'#1,overlap,drop\n#Bo,overlap,drop\n", images).dropped) == {0, 1}
    with pytest.raises(UserError, match="a comment or a name"):
        apply(header + "#1,overlap,drop\n", images)


def test_findings_that_a_spreadsheet_has_cut_short_are_refused(apply, tmp_path, monkeypatch):
    monkeypatch.setattr(findings, "_SPREADSHEET_ROWS", 3)
    found = Found("quality", [Finding(1, row // 2, row) for row in range(3)])
    write_findings(tmp_path / "long.csv", [found], [Named("Ann", "Bo", "Cy", "Zoë")])
    lines = (tmp_path / "long.csv").read_text().splitlines(keepends=True)
    assert set(apply("".join(lines)).dropped) == {0, 1, 2}
    with pytest.raises(UserError, match="cut it short"):
        apply("".join(lines[:3]))


def test_no_formula_starts_after_a_semicolon(apply, tmp_path):
    images = Named("x;=1+1", "y;@z", files=("a;-b.jpg", "c.jpg"))
    write_findings(tmp_path / "out.csv", [Found("outlier", [Finding(1, 0, 0, 1)])], [images])
    text = (tmp_path / "out.csv").read_text()
    assert not any(cell.startswith(tuple("=+-@")) for cell in text.split(";"))
    assert set(apply(text, images).dropped) == {0}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("outlier,dorp,Ann,Ann/a.jpg,", "line 2: the action 'dorp'"),
        ("outlier,drop,Ann,Ann/c.jpg,", "has no image 'Ann/c.jpg'"),
        ("outlier,drop,Bo,Ann/a.jpg,", "filed under 'Ann', not 'Bo'"),
        ("outlier,drop,Ann,,", "names no image"),
        ("outlier,merge,Ann,Ann/a.jpg,Bo", "`move` moves one image"),
        ("alias,merge,Ann,,", "needs a person"),
        ("alias,merge,Ann,,02-Jan", "a number or a date"),
        ("alias,merge,Ann,,Zo?", "UTF-8"),
        ("outlier,move,Ann,Ann/a.jpg,Bo\nquality,drop,Ann,Ann/a.jpg,", "dropped by .* line 3"),
        ("outlier,move,Ann,Ann/a.jpg,Bo\noutlier,move,Ann,Ann/a.jpg,Cy", "someone else"),
        ("\n".join(f"overlap,drop,{who},," for who in ["Ann", "Bo", "Cy", "Zoë"]), "every image"),
    ],
)
def test_a_row_that_cannot_be_applied_is_named(apply, line, message):
    with pytest.raises(UserError, match=message):
        apply(HEADER + line)


def test_a_lost_column_is_named(apply):
    with pytest.raises(UserError, match="no columns headed 'image'"):
        apply("kind,action,person,other\noutlier,drop,Ann,\n")


@pytest.mark.parametrize(
    "name",
    ["=1+1", "@x", "-a", "007", "1e5", "1,5", "3/12", "1-2", "MARCH1", "TRUE", "9" * 16, "5%"],
)
def test_what_a_spreadsheet_would_change_is_marked_as_text(name):
    assert escape_cell(name) == "'" + name


@pytest.mark.parametrize("name", ["17", "Ann", "May", "s12", "007/1.jpg", "n000012", "Mark_Webber"])
def test_other_names_are_written_as_they_are(name):
    assert escape_cell(name) == name


def test_a_bare_number_is_taken_only_if_one_person_fits(apply):
    images = Named("007", "7", "0045", "12")
    assert apply(HEADER + "alias,merge,45,,12.0\n", images).merged == {2: 3}
    assert apply(HEADER + "alias,merge,007,,'7\n", images).merged == {0: 1}
    for cell in ("7", "7.0"):
        with pytest.raises(UserError, match="write '007 or '7"):
            apply(HEADER + f"overlap,drop,{cell},,\n", images)


PIECES = [*"07.,;\"'=# \t\n\\/é?\xa0\udce9", "e\u0301", "Bo", "bo"]
NAMES = st.lists(st.sampled_from(PIECES), min_size=1, max_size=3).map("".join)


@given(st.lists(NAMES, min_size=5, max_size=5), st.lists(NAMES, min_size=2, max_size=2))
def test_any_names_come_back_even_equal_ones(people, files):
    images = Named(*people, files=files)
    found = [
        Found("outlier", [Finding(1, 0, 1, 4)]),
        Found("alias", [Finding(1, 1, other=2)]),
        Found("overlap", [Finding(1, 3)]),
    ]
    with tempfile.TemporaryDirectory() as folder:
        write_findings(path := Path(folder, "findings.csv"), found, [images])
        fixes = read_fixes(path, images)
    assert (set(fixes.dropped), fixes.merged) == ({1, 6, 7}, {1: 2})
