"""Text files that list pairs: LFW's `pairs.txt`, two paths and a flag, or CPLFW's one.

Two paths and a flag may have further columns beside them, such as a fold or a score.
"""

import logging
import math
import os
import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

from oneflow_face.data.formats.image_folder import IMAGE_SUFFIXES, is_image_name
from oneflow_face.data.formats.lists.table import SPACES, Table, parse_number, plain_heading
from oneflow_face.errors import UserError

log = logging.getLogger(__name__)

_FLAGS = {"true": 1, "yes": 1, "same": 1, "false": 0, "no": 0, "different": 0}
_FORMS = (
    "A line is `path path 1|0`, or LFW's `name i j` or `name i name j`; or a pair is two lines of "
    "`path 1|0`."
)
_FOLDS = 10
_FLAG_HEADINGS = ("same", "issame", "match", "ismatch", "label", "flag", "target", "genuine")
_OTHER_HEADINGS = re.compile(r"fold|score|cosine|distance|predict", re.IGNORECASE)
_NEGATED = re.compile(r"diff(erent)?\b|mismatch|impost[eo]r|not.?same", re.IGNORECASE)

_Rows = list[tuple[int, list[str]]]


@dataclass(frozen=True)
class ListedPair:
    line: int
    first: Path
    second: Path
    same: bool


def read_pair_list(path: Path, root: Path) -> list[ListedPair]:
    """The pairs in order, with their files found under `root`. None is ever left out."""
    table = Table(path)
    rows = list(table.rows)
    if {sum(map(is_image_name, cells)) for _, cells in rows} - {0} == {1}:
        rows = _two_lines_as_one(_without_index(rows), path)
    elif table.delimiter == SPACES:
        rows = [(line, _joined(cells, root)) for line, cells in rows]
    else:
        rows = _without_index(rows)
    flag_column = _flag_column(rows, path)
    different = set()
    pairs: list[ListedPair] = []
    stated = None
    for line, cells in rows:
        where = f"{path}, line {line}"
        if parsed := _parse(cells, flag_column):
            first, second = (_find(name, root, where) for name in parsed[:2])
            pairs.append(ListedPair(line, first, second, parsed[2] == 1))
            different |= {parsed[2]} - {1}
            if len(different) > 1:
                raise UserError(
                    f"{where}: the list has both 0 and -1 as flags. Use one of them for different "
                    "people, and remove pairs that are unknown."
                )
            continue
        text = " ".join(cells)
        counts = [_whole(word) for word in text.split()]
        if not pairs and len(counts) <= 2 and None not in counts:
            # LFW's first line: the folds, if there are several, and the matches in each.
            stated = 2 * math.prod(filter(None, counts))
        elif not pairs and _is_heading(cells):
            log.info("%s: taking %r as a heading", where, text[:80])
        else:
            raise UserError(f"{where}: {text[:200]!r} is not a pair. {_FORMS}")
    if not pairs:
        raise UserError(f"{path} lists no pairs. {_FORMS}")
    if stated not in (None, len(pairs)):
        raise UserError(
            f"{path} starts by promising {stated:,} pairs, but lists {len(pairs):,}. Fetch it "
            "again, or remove that line if you changed the list."
        )
    return pairs


def _without_index(rows: _Rows) -> _Rows:
    """Drop the row numbers that pandas saves under a blank heading."""
    has_index = rows and not rows[0][1][0] and not any(map(is_image_name, rows[0][1]))
    return [(line, cells[1:]) for line, cells in rows] if has_index else rows


def _flag_column(rows: _Rows, path: Path) -> int:
    """Find the column that a known heading names, or else the only one that can hold the flags."""
    start = next((at for at, (_, cells) in enumerate(rows) if any(map(is_image_name, cells))), None)
    if start is None:
        return 0  # LFW's lines have no flags.
    first = rows[start][1]
    header = rows[start - 1][1] if start and len(rows[start - 1][1]) >= len(first) else []
    values = {
        at: {_flag(cells[at]) for _, cells in rows[start:] if at < len(cells)} - {None}
        for at, cell in enumerate(first)
        if _flag(cell) is not None
    }
    headed = [at for at in values if header and plain_heading(header[at]) in _FLAG_HEADINGS]
    possible = [
        at for at in headed or values if not (header and _OTHER_HEADINGS.search(header[at]))
    ]
    if len(possible) > 1:
        possible = [at for at in possible if len(values[at]) > 1 and values[at] <= {-1, 0, 1}]
    if len(possible) != 1:
        raise UserError(
            f"{path}, line {rows[start][0]}: {' '.join(first)[:200]!r} is not a pair with one "
            "flag. Give the list a header that calls the column of 1 and 0 `same`."
        )
    if header and _NEGATED.search(heading := header[possible[0]]):
        raise UserError(
            f"{path}: by the heading {heading[:80]!r}, 1 may mean different people. Make 1 mean a "
            "match, and call that column `same`."
        )
    return possible[0]


def _two_lines_as_one(rows: _Rows, path: Path) -> _Rows:
    """CPLFW gives each image a line with its pair's flag. CALFW flags a match with its fold."""
    start = next(at for at, (_, cells) in enumerate(rows) if any(map(is_image_name, cells)))
    halves = [(line, " ".join(cells[:-1]), _flag(cells[-1])) for line, cells in rows[start:]]
    pairs = []
    for at in range(0, len(halves), 2):
        (line, first, flag), (_, second, again) = halves[at], halves[min(at + 1, len(halves) - 1)]
        if at + 1 == len(halves) or flag != again or flag not in range(-1, _FOLDS + 1):
            raise UserError(
                f"{path}, line {line} and the next are not a pair with one flag. {_FORMS}"
            )
        pairs.append((line, [first, second, str(min(flag or 0, 1))]))
    people = [(_person(a), _person(b)) for _, (a, b, _) in pairs]
    if len(set(people)) > 1 and all(a == b for a, b in people):
        raise UserError(
            f"{path} seems to list images and their labels, as no two lines pair different "
            "people. Convert it to a dataset, and make pairs from that."
        )
    log.info("%s: taking every two lines as a pair", path)
    return rows[:start] + pairs


def _person(image: str) -> str:
    return re.sub(r"[/\\][^/\\]*$|_?\d+\.\w+$", "", image)


def _flag(cell: str) -> float | None:
    return _FLAGS.get(cell.lower(), parse_number(cell))


def _parse(cells: list[str], flag_column: int) -> tuple[str, str, float] | None:
    """Two file names and a flag, 1 for a match. LFW's names come without their suffix."""
    paths = [cell for cell in cells if is_image_name(cell)]
    if paths:
        flag = _flag(cells[flag_column]) if flag_column < len(cells) else None
        is_pair = len(paths) == 2 and flag in (-1, 0, 1)
        return (paths[0], paths[1], flag or 0) if is_pair else None
    if len(cells) == 3:
        cells = [cells[0], cells[1], cells[0], cells[2]]
    if len(cells) != 4 or None in (numbers := (_whole(cells[1]), _whole(cells[3]))):
        return None
    first, second = (f"{name}/{name}_{i:04}" for name, i in zip(cells[0::2], numbers, strict=True))
    return first, second, cells[0] == cells[2]


def _joined(words: list[str], root: Path) -> list[str]:
    """Put names with spaces together again: a path ends at its suffix, and a name at a number."""
    if sum(map(is_image_name, words)) == 2:
        # Numbers before the first path are columns, unless the disk has them in its name.
        leading = next(at for at, word in enumerate(words) if _flag(word) is None)
        starts = (at for at in range(leading) if _file(next(_up_to_suffixes(words[at:])), root))
        start = next(starts, leading)
        return [*words[:start], *_up_to_suffixes(words[start:])]
    if not any(word.isdigit() for word in words):
        return words  # These are headings.
    cells: list[str] = []
    for is_name, run in groupby(words, lambda word: _whole(word) is None):
        some = list(run)
        cells += [" ".join(some)] if is_name else some
    return cells


def _up_to_suffixes(words: list[str]) -> Iterator[str]:
    start = 0
    for end, word in enumerate(words, start=1):
        if is_image_name(word):
            yield " ".join(words[start:end])
            start = end
    yield from words[start:]


def _whole(cell: str) -> int | None:
    number = parse_number(cell)
    return int(number) if number is not None and 0 <= number < 1e15 and number % 1 == 0 else None


def _is_heading(cells: list[str]) -> bool:
    """A mistyped first pair still has an image's name, or a name and then a number."""
    return not any(map(is_image_name, cells)) and not (len(cells) > 1 and cells[1].isdigit())


def _file(name: str, root: Path) -> Path | None:
    name = name.replace("\\", "/")
    suffixes = [""] if is_image_name(name) else [*IMAGE_SUFFIXES, *map(str.upper, IMAGE_SUFFIXES)]
    # macOS stores accents apart from their letters, and other systems do not.
    spellings = [name, unicodedata.normalize("NFC", name), unicodedata.normalize("NFD", name)]
    # Names on disk are UTF-8, whatever the locale says.
    names = (os.fsdecode((text + suffix).encode()) for text in spellings for suffix in suffixes)
    return next(filter(Path.is_file, map(root.joinpath, names)), None)


def _find(name: str, root: Path, where: str) -> Path:
    if file := _file(name, root):
        return file
    shown = name.replace("\\", "/") + ("" if is_image_name(name) else IMAGE_SUFFIXES[0])
    raise UserError(
        f"{where}: there is no image {root / shown}. Correct the line, give the images' folder "
        "with --root, or move the list there."
    )
