import csv
import io

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from oneflow_face.data.formats.csv_escaping import escaped, unescaped

TEXTS = st.text("x1=+-@;,'\" \xa0\t\r\n", max_size=8)


@given(st.lists(TEXTS, min_size=1, max_size=3))
@example(["x;=1+1"])
@example(["a,b", 'x;"=1+1;', "x; @y"])
def test_no_cell_is_a_formula_whichever_mark_splits_the_row(texts):
    csv.writer(file := io.StringIO(), lineterminator="\n").writerow(map(escaped, texts))
    for delimiter in ",;\t":
        [cells] = csv.reader(io.StringIO(file.getvalue()), delimiter=delimiter)
        assert not any(cell.lstrip().startswith(tuple("=+-@")) for cell in cells)


@given(TEXTS.filter(str.isprintable))
def test_a_line_of_text_comes_back(text):
    assert unescaped(escaped(text)) == text


@pytest.mark.parametrize("text", ["Ann", "Ann; Bo", "O'Neil;'t Hart", "a-b", "x=1"])
def test_harmless_text_is_written_and_read_as_it_is(text):
    assert escaped(text) == unescaped(text) == text
