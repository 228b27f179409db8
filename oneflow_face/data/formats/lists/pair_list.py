"""Text files that list pairs: LFW's `pairs.txt`, two paths and a flag, or two lines a pair.

Two paths and a flag may have further columns beside them, such as a fold or a score.
"""

import logging
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby, takewhile, zip_longest
from pathlib import Path

from oneflow_face.data.formats.image_folder import IMAGE_SUFFIXES, is_image_name
from oneflow_face.data.formats.lists.table import (
    SPACES,
    Table,
    find_file,
    join_paths,
    parse_number,
    plain_heading,
)
from oneflow_face.errors import UserError

log = logging.getLogger(__name__)

_FLAGS = {"true": 1, "yes": 1, "same": 1, "false": 0, "no": 0, "different": 0}
_FORMS = (
    "A line is `path path 1|0`, or LFW's `name i j` or `name i name j`; or a pair is two lines of "
    "`path 1|0`."
)
_FOLDS = 10
_PERSON_END = re.compile(r"[/\\][^/\\]*$|_?\d+\.\w+$")
_FLAG_HEADINGS = ("same", "issame", "match", "ismatch", "label", "flag", "target", "genuine")
_OTHER_HEADINGS = re.compile(r"fold|score|cosine|distance|predict", re.IGNORECASE)
_NEGATED = re.compile(r"diff(erent)?\b|mismatch|impost[eo]r|not.?same", re.IGNORECASE)

_Rows = list[tuple[int, list[str]]]
_Pair = tuple[int, str, str, bool]
"""The line, two file names, and whether they show one person."""


@dataclass(frozen=True)
class ListedPair:
    line: int
    first: Path
    second: Path
    same: bool


def read_pair_list(path: Path, root: Path) -> list[ListedPair]:
    """Return every pair in order, with its files found below `root`."""
    table = Table(path)
    rows = list(table.rows)
    if table.delimiter == SPACES:
        rows = [(line, _join_words(cells, root)) for line, cells in rows]
    elif rows and not rows[0][1][0] and not any(map(is_image_name, rows[0][1])):
        # pandas saves its row numbers under a blank heading.
        rows = [(line, cells[1:]) for line, cells in rows]
    headers = list(takewhile(_is_header, (cells for _, cells in rows)))
    if not (rows := rows[len(headers) :]):
        raise UserError(f"{path} lists no pairs. {_FORMS}")
    match max(sum(map(is_image_name, cells)) for _, cells in rows):
        case 0:
            pairs = list(_lfw_pairs(rows, path))
        case 1:
            pairs = _two_line_pairs(rows, path)
        case _:
            pairs = list(_flagged_pairs(rows, headers[-1] if headers else [], path))
    listed = [
        ListedPair(line, _find(first, root, path, line), _find(second, root, path, line), same)
        for line, first, second, same in pairs
    ]
    for cells in headers:
        if (stated := _stated_pairs(cells)) not in (None, len(pairs)):
            raise UserError(
                f"{path} starts by promising {stated:,} pairs, but lists {len(pairs):,}. Fetch it "
                "again, or remove that line if you changed the list."
            )
    return listed


def _lfw_pairs(rows: _Rows, path: Path) -> Iterator[_Pair]:
    """Read `name i j` and `name i name j`. The file names that these give have no suffix."""
    for line, cells in rows:
        full = [*cells[:2], cells[0], cells[2]] if len(cells) == 3 else cells
        if len(full) != 4 or None in (numbers := (_whole(full[1]), _whole(full[3]))):
            raise _not_a_pair(path, line, cells)
        first, second = (f"{who}/{who}_{i:04}" for who, i in zip(full[::2], numbers, strict=True))
        yield line, first, second, full[0] == full[2]


def _two_line_pairs(rows: _Rows, path: Path) -> list[_Pair]:
    """Read CPLFW's two lines, which both have the pair's flag. CALFW's flag is a match's fold."""
    pairs = []
    for (line, first), (_, second) in zip_longest(rows[::2], rows[1::2], fillvalue=(0, [""])):
        flag = _flag(first[-1])
        if flag != _flag(second[-1]) or flag not in range(-1, _FOLDS + 1):
            raise UserError(
                f"{path}, line {line} and the next are not a pair with one flag. {_FORMS}"
            )
        pairs.append((line, " ".join(first[:-1]), " ".join(second[:-1]), (flag or 0) > 0))
    _check_one_mismatch_flag({_flag(cells[-1]) for _, cells in rows}, path)
    people = {(_PERSON_END.sub("", a), _PERSON_END.sub("", b)) for _, a, b, _ in pairs}
    if len(people) > 1 and all(a == b for a, b in people):
        raise UserError(
            f"{path} seems to list images and their labels, as no two lines pair different "
            "people. Convert it to a dataset, and make pairs from that."
        )
    log.info("%s: taking every two lines as a pair", path)
    return pairs


def _flagged_pairs(rows: _Rows, header: list[str], path: Path) -> Iterator[_Pair]:
    column, flags = _flag_column(rows, header, path), set[float | None]()
    for line, cells in rows:
        images = list(filter(is_image_name, cells))
        flag = _flag(cells[column]) if column < len(cells) else None
        if len(images) != 2 or flag not in (-1, 0, 1):
            raise _not_a_pair(path, line, cells)
        flags.add(flag)
        yield line, images[0], images[1], flag == 1
    _check_one_mismatch_flag(flags, path)


def _flag_column(rows: _Rows, header: list[str], path: Path) -> int:
    """Find the column that a known heading names, or else the only one that can hold the flags."""
    line, first = rows[0]
    header = header if len(header) >= len(first) else [""] * len(first)
    columns = [at for at, cell in enumerate(first) if _flag(cell) is not None]
    headed = [at for at, cell in enumerate(header) if plain_heading(cell) in _FLAG_HEADINGS]
    columns = [at for at in headed or columns if not _OTHER_HEADINGS.search(header[at])]
    if len(columns) > 1:
        values = {at: {_flag(row[at]) for _, row in rows if at < len(row)} for at in columns}
        columns = [at for at in columns if values[at] - {None} in ({0, 1}, {-1, 1}, {-1, 0, 1})]
    if len(columns) != 1:
        raise UserError(
            f"{path}, line {line}: {' '.join(first)[:200]!r} is not a pair with one flag. Give the "
            "list a header that calls the column of 1 and 0 `same`."
        )
    if _NEGATED.search(heading := header[columns[0]]):
        raise UserError(
            f"{path}: by the heading {heading[:80]!r}, 1 may mean different people. Make 1 mean a "
            "match, and call that column `same`."
        )
    return columns[0]


def _check_one_mismatch_flag(flags: set[float | None], path: Path) -> None:
    if {0, -1} <= flags:
        raise UserError(
            f"{path} has both 0 and -1 as flags. Use one of them for different people, and remove "
            "pairs that are unknown."
        )


def _not_a_pair(path: Path, line: int, cells: list[str]) -> UserError:
    return UserError(f"{path}, line {line}: {' '.join(cells)[:200]!r} is not a pair. {_FORMS}")


def _is_header(cells: list[str]) -> bool:
    """Tell a header from a mistyped pair, which has a file name or a name and then a number."""
    is_pair = any(map(is_image_name, cells)) or (len(cells) > 1 and _whole(cells[1]) is not None)
    return not is_pair or _stated_pairs(cells) is not None


def _stated_pairs(cells: list[str]) -> int | None:
    """Read LFW's first line: the folds, if there are several, and the matches in each."""
    counts = [_whole(word) for word in " ".join(cells).split()]
    return 2 * math.prod(filter(None, counts)) if len(counts) <= 2 and None not in counts else None


def _join_words(words: list[str], root: Path) -> list[str]:
    """Join the words of each path, or of each name in LFW's form, where a name ends at a number."""
    if any(map(is_image_name, words)):
        return join_paths(words, root)
    if not any(word.isdigit() for word in words):
        return words  # These are headings.
    cells: list[str] = []
    for is_name, run in groupby(words, lambda word: _whole(word) is None):
        some = list(run)
        cells += [" ".join(some)] if is_name else some
    return cells


def _flag(cell: str) -> float | None:
    return _FLAGS.get(cell.lower(), parse_number(cell))


def _whole(cell: str) -> int | None:
    number = parse_number(cell)
    return int(number) if number is not None and 0 <= number < 1e15 and number % 1 == 0 else None


def _find(name: str, root: Path, path: Path, line: int) -> Path:
    name = name.replace("\\", "/")
    suffixes = [""] if is_image_name(name) else [*IMAGE_SUFFIXES, *map(str.upper, IMAGE_SUFFIXES)]
    for suffix in suffixes:
        if file := find_file(root, name + suffix):
            return file
    raise UserError(
        f"{path}, line {line}: there is no image {root / (name + suffixes[0])}. Correct the line, "
        "give the images' folder with --root, or move the list there."
    )
