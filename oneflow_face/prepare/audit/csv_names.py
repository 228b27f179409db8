"""Write names into `findings.csv` so that a spreadsheet leaves them alone, and read them back."""

import re
import unicodedata
from collections import Counter, defaultdict
from decimal import Decimal
from functools import cached_property

from oneflow_face.data.datasets.images import Images, count_labels
from oneflow_face.data.formats.csv_escaping import escaped, unescaped
from oneflow_face.data.formats.lists.table import parse_number

_MONTH = (
    r"(?:jan|ene|gen|f[eé][bv]|m[aä][ryig]|a[pvb]r|ju[nli]|giu|lug|a[ugo][gouû]|se[pt]|o[cktu]t"
    r"|nov|d[eéi][cz])[^\W\d_]{0,6}(?![^\W\d_])"
)
# Spreadsheets change formulas, comments, truth values, numbers, amounts, times and dates.
_FRAGILE = re.compile(
    rf"[-=+@'#\s].*|true|false|wahr|falsch|vrai|faux|(?=.*\d)(?:[\W\detz]|[ap]m|{_MONTH})+",
    re.IGNORECASE,
)
_PLAIN_INTEGER = re.compile(r"0|[1-9][0-9]{0,10}")
_LONGEST_FRAGILE = 40


def printable(name: str) -> str:
    """Put the name on one line, and escape characters that are invisible or would be trimmed."""
    if not name.isprintable():
        name = "".join(each if each.isprintable() else ascii(each)[1:-1] for each in name)
    return name[:-1] + r"\x20" if name.endswith(" ") else name


def escape_cell(text: str) -> str:
    """Add an apostrophe where a spreadsheet would make a formula, a number or a date of `text`."""
    fragile = _FRAGILE.fullmatch(text[:_LONGEST_FRAGILE]) and not _PLAIN_INTEGER.fullmatch(text)
    cell = escaped(text)
    return "'" + cell if fragile and not cell.startswith("'") else cell


def unescape_cell(cell: str) -> list[str]:
    """List the texts that a cell may stand for, as only some spreadsheets drop the apostrophe."""
    return list(dict.fromkeys([unescaped(cell), unescaped("'" + cell), cell.removeprefix("'")]))


def portable(text: str) -> str:
    """Normalise accents and path separators, which differ between operating systems."""
    return unicodedata.normalize("NFC", text).replace("\\", "/")


class PersonNames:
    """Maps a source's labels to cells and back. Labels that share a name become `name [label]`."""

    def __init__(self, images: Images) -> None:
        labels = count_labels(images.labels)[0].tolist()
        names = [printable(images.names.get(label, str(label))) for label in labels]
        uses = Counter(names)
        self.names = {
            label: name if uses[name] == 1 else f"{name} [{label}]"
            for label, name in zip(labels, names, strict=True)
        }

    def cell(self, label: int) -> str:
        cell = escape_cell(self.names[label])
        return "'" + cell if cell.isdecimal() and self.matching(cell) != [label] else cell

    def matching(self, cell: str) -> list[int]:
        """List the labels that a cell may mean. A bare 7 may be what a spreadsheet left of 007."""
        for text in unescape_cell(cell):
            alike = self._labels_by_key.get(_match_key(text), [])
            exact = [label for label in alike if self.names[label] == text]
            if exact and not _PLAIN_INTEGER.fullmatch(cell):
                return exact
            if alike:
                return alike
        return []

    @cached_property
    def _labels_by_key(self) -> dict[str | Decimal, list[int]]:
        labels = defaultdict(list)
        for label, name in self.names.items():
            labels[_match_key(name)].append(label)
        return labels


def _match_key(text: str) -> str | Decimal:
    is_number = len(text) < 16 and parse_number(text) is not None
    return Decimal(text.replace(",", ".")) if is_number else portable(text)
