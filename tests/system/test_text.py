import pytest
from hypothesis import given
from hypothesis import strategies as st

from oneflow_face.errors import UserError
from oneflow_face.system.text import decode_text, read_lines, read_text

TEXT = "José/1.jpg 0\n李/2.jpg 1\n"


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
def test_every_way_of_saving_gives_the_same_text(tmp_path, encoding, ending):
    (tmp_path / "list").write_bytes(TEXT.replace("\n", ending).encode(encoding))
    assert read_text(tmp_path / "list") == TEXT


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-16-le", "utf-16-be", "cp1252"])
@pytest.mark.parametrize(
    "form",
    [
        "a.jpg {0}\n",
        "{0}/1.jpg 0\n{0}/2.jpg 1",
        "path,label\n1.jpg,{0}\n2.jpg,coding: latin-2\n",
        "{0}\t1\t2\n" * 3,
        '{{"output": "{0}"}}',
        "2,112,112",
        "0\t0\n",
    ],
)
def test_short_files_are_read_as_they_were_saved(form, encoding):
    for name in ("Bob", "José", "Müller", "Núñez", "João", "Søren", "Šimon", "O\u2019Brien"):
        text = form.format(name)
        assert decode_text(text.encode(encoding), "list") == text


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_one_accent_deep_in_a_large_file_counts(encoding):
    text = "n000001/0001_01.jpg 1\n" * 500_000 + "a.jpg José\n" + "b.jpg 2\n" * 1000
    assert decode_text(text.encode(encoding), "list").count("José") == 1


@pytest.mark.parametrize(
    "form", ["a.jpg {}\n", "{}/1.jpg,0\r\n", "a.jpg 1\n" * 9000 + "b.jpg {}\n"], ids=len
)
@pytest.mark.parametrize(
    ("encoding", "name"),
    [
        ("shift_jis", "松田"),
        ("gbk", "张伟"),
        ("gbk", "李"),
        ("euc_kr", "김민수"),
        ("cp1251", "Иван"),
        ("cp1250", "Šťastný"),
        ("utf-32", "Ann"),
    ],
)
def test_another_encoding_is_refused(form, encoding, name):
    with pytest.raises(UserError, match="save it as UTF-8"):
        decode_text(form.format(name).encode(encoding), "list")


@pytest.mark.parametrize("between", [0, 200_000])
@pytest.mark.parametrize(("first", "second"), [("utf-8", "cp1252"), ("cp1252", "utf-8")])
def test_two_encodings_in_one_file_do_not_make_two_people(tmp_path, between, first, second):
    line = "a.jpg José\n"
    data = line.encode(first) + b"b.jpg Bob\n" * between + line.encode(second)
    (tmp_path / "list").write_bytes(data)
    with pytest.raises(UserError, match="save it as UTF-8"):
        list(read_lines(tmp_path / "list"))


def test_western_names_with_many_accents_are_read():
    text = "Þórður,Conceição,Þúðr,Väinö Pääkkönen,«Zoë»,„Groß“,SÃO,Ann\xa0\n"
    assert decode_text(text.encode("cp1252"), "list") == text


def test_missing_binary_and_oversized_files_are_refused(tmp_path):
    with pytest.raises(UserError, match="No such file"):
        read_text(tmp_path / "absent")
    (tmp_path / "big").write_bytes(bytes(2 << 20))
    with pytest.raises(UserError, match="not a text file"):
        read_text(tmp_path / "big")
    with pytest.raises(UserError, match="limit of 1 MiB"):
        read_text(tmp_path / "big", max_bytes=1 << 20)


@given(st.binary())
def test_any_bytes_give_clean_text_or_a_user_error(data):
    try:
        text = decode_text(data, "file")
    except UserError:
        return
    assert not {"\r", "\0"} & set(text)


def test_valid_utf8_is_never_taken_for_a_code_page():
    text = "person,site\n" + "".join(f"p{n},<i>R&D's 顔\nq{n},plain\n" for n in range(8))
    assert decode_text(text.encode(), "groups.csv") == text
