import unicodedata

import pytest

from oneflow_face.data.formats.lists.pair_list import read_pair_list
from oneflow_face.errors import UserError

PEOPLE = ["Ann", "Zoë de Wit", "李明"]
PAIRS = [((0, 1), (0, 2)), ((1, 1), (1, 2)), ((0, 1), (1, 2)), ((1, 1), (2, 2))]


def name(person, number):
    return f"{PEOPLE[person]}/{PEOPLE[person]}_{number:04}.jpg"


EXPECTED = [(name(*a), name(*b), a[0] == b[0]) for a, b in PAIRS]
PATH_ROWS = [[first, second, str(int(same))] for first, second, same in EXPECTED]
LFW_ROWS = [
    [PEOPLE[a], str(i), *([] if a == b else [PEOPLE[b]]), str(j)] for (a, i), (b, j) in PAIRS
]


@pytest.fixture
def read(tmp_path):
    for person, folder in enumerate(PEOPLE):
        (tmp_path / folder).mkdir()
        for number in (1, 2):
            (tmp_path / name(person, number)).touch()

    def read(rows, delimiter="\t", encoding="utf-8", end="\n"):
        path = tmp_path / "pairs.txt"
        path.write_bytes("".join(delimiter.join(row) + end for row in rows).encode(encoding))
        return [
            (
                str(pair.first.relative_to(tmp_path)),
                str(pair.second.relative_to(tmp_path)),
                pair.same,
            )
            for pair in read_pair_list(path, tmp_path)
        ]

    return read


@pytest.mark.parametrize("delimiter", ["\t", ",", ";", " ", ", "])
@pytest.mark.parametrize(
    "rows",
    [
        PATH_ROWS,
        [["first", "second", "same"], *PATH_ROWS],
        [[a.replace("/", "\\"), b, f"{flag}.000000"] for a, b, flag in PATH_ROWS],
        [[unicodedata.normalize("NFD", a), b, str(same)] for a, b, same in EXPECTED],
        [[flag, a, b] for a, b, flag in PATH_ROWS],
        [[*row, "checked"] for row in PATH_ROWS],
        [[*row, str(at // 2 + 1), f"0.{at}5"] for at, row in enumerate(PATH_ROWS)],
        [["1", str(at), *row] for at, row in enumerate(PATH_ROWS)],
        [["fold", "a", "b", "same"], *([str(at % 2), *row] for at, row in enumerate(PATH_ROWS))],
        [["a", "b", "truth", "fold"], *([*row, str(at % 2)] for at, row in enumerate(PATH_ROWS))],
        [["a", "b", "Label", "diff"], *([*row, str(at % 2)] for at, row in enumerate(PATH_ROWS))],
        LFW_ROWS,
        [["2"], *LFW_ROWS],
        [["2", "1"], *LFW_ROWS],
        [["name", "imagenum1", "imagenum2"], *LFW_ROWS],
    ],
)
def test_lists_give_the_same_pairs_however_they_are_saved(read, rows, delimiter):
    assert read(rows, delimiter) == EXPECTED
    assert read(rows, delimiter, "utf-16", "\r\n\r\n") == EXPECTED
    assert read(rows, delimiter, "utf-8-sig", "\r\n") == EXPECTED


@pytest.mark.parametrize(
    ("rows", "reason"),
    [
        ([*LFW_ROWS, ["Ann", "1", "3"]], r"line 5: there is no image .*Ann_0003\.jpg"),
        ([["10", "300"], *LFW_ROWS], "promising 6,000 pairs, but lists 4"),
        ([["Ann", "1", "x"], *LFW_ROWS], "line 1: .* is not a pair"),
        ([[*PATH_ROWS[0][:2], "2"], *PATH_ROWS], "line 1: .* is not a pair"),
        ([*PATH_ROWS, PATH_ROWS[0][:2]], "line 5: .* is not a pair"),
        ([*PATH_ROWS, ["the", "end"]], "line 5: .* is not a pair"),
        ([[*row, str(at % 2)] for at, row in enumerate(PATH_ROWS)], "calls the column .* `same`"),
        ([["a", "b", "fold"], *PATH_ROWS], "calls the column .* `same`"),
        ([["a", "b", "impostor", "n"], *([*row, "5"] for row in PATH_ROWS)], "1 may mean"),
        ([["a", "b", "same", "n"], [*PATH_ROWS[0][:2], "NaN", "0"]], "line 2: .* is not a pair"),
        ([], "lists no pairs"),
    ],
)
def test_no_pair_is_dropped_in_silence(read, rows, reason):
    with pytest.raises(UserError, match=reason):
        read(rows)
