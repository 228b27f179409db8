"""Users' text as a cell of a CSV file, escaped so that no spreadsheet runs it as a formula.

Where the comma is the decimal mark, a spreadsheet splits our rows at semicolons, inside quotation
marks too. So a formula can start after a semicolon as well as at the start of a cell.
"""

import re

_ONE_LINE = str.maketrans({"\n": "\\n", "\r": "\\r", "\t": "\\t"})
_FORMULA = r"""(?=['"\s]*[-=+@])"""


def escaped(text: str) -> str:
    """Put the text on one line, with an apostrophe wherever a formula could start."""
    text = re.sub(f";{_FORMULA}", ";'", text.translate(_ONE_LINE))
    return "'" + text if re.match(rf"['\s]|{_FORMULA}", text) else text


def unescaped(cell: str) -> str:
    """Take off the apostrophes that `escaped` added."""
    return re.sub(f";'{_FORMULA}", ";", cell.removeprefix("'"))
