"""People and images as cells of `findings.csv`, spelt so that a spreadsheet leaves them alone."""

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
# A formula, a comment or a truth value; or anything like a number, an amount, a time or a date.
_FRAGILE = re.compile(
    rf"[-=+@'#\s].*|true|false|wahr|falsch|vrai|faux|(?=.*\d)(?:[\W\detz]|[ap]m|{_MONTH})+",
    re.IGNORECASE,
)
_STURDY_NUMBER = re.compile(r"0|[1-9][0-9]{0,10}")
_LONGEST_FRAGILE = 40


def spelt(name: str) -> str:
    """The name on one line, with escapes for what would be trimmed or cannot be seen."""
    if not name.isprintable():
        name = "".join(each if each.isprintable() else ascii(each)[1:-1] for each in name)
    return name[:-1] + r"\x20" if name.endswith(" ") else name


def as_cell(text: str) -> str:
    """An apostrophe keeps a spreadsheet from running the text, or making a number or date of it."""
    fragile = _FRAGILE.fullmatch(text[:_LONGEST_FRAGILE]) and not _STURDY_NUMBER.fullmatch(text)
    cell = escaped(text)
    return "'" + cell if fragile and not cell.startswith("'") else cell


def readings(cell: str) -> list[str]:
    """What a cell may stand for. Some spreadsheets take the apostrophe off, and some do not."""
    return list(dict.fromkeys([unescaped(cell), unescaped("'" + cell), cell.removeprefix("'")]))


def folded(text: str) -> str:
    """Without what differs between systems: how accents are stored, and which way slashes lean."""
    return unicodedata.normalize("NFC", text).replace("\\", "/")


class People:
    """A source's labels by name. Labels that share a name are told apart as `name [label]`."""

    def __init__(self, images: Images) -> None:
        labels = count_labels(images.labels)[0].tolist()
        names = [spelt(images.names.get(label, str(label))) for label in labels]
        uses = Counter(names)
        self.names = {
            label: name if uses[name] == 1 else f"{name} [{label}]"
            for label, name in zip(labels, names, strict=True)
        }

    def cell(self, label: int) -> str:
        cell = as_cell(self.names[label])
        return "'" + cell if cell.isdecimal() and self.matching(cell) != [label] else cell

    def matching(self, cell: str) -> list[int]:
        """The labels that a cell may mean. A bare 7 may be what a spreadsheet left of 007."""
        for text in readings(cell):
            alike = self._alike.get(_likeness(text), [])
            exact = [label for label in alike if self.names[label] == text]
            if exact and not _STURDY_NUMBER.fullmatch(cell):
                return exact
            if alike:
                return alike
        return []

    @cached_property
    def _alike(self) -> dict[str | Decimal, list[int]]:
        labels = defaultdict(list)
        for label, name in self.names.items():
            labels[_likeness(name)].append(label)
        return labels


def _likeness(text: str) -> str | Decimal:
    is_number = len(text) < 16 and parse_number(text) is not None
    return Decimal(text.replace(",", ".")) if is_number else folded(text)
