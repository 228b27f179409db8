import pytest
from hypothesis import given
from hypothesis import strategies as st

from oneflow_face.data.formats.lists.image_list import ImageList
from oneflow_face.errors import UserError
from oneflow_face.system.text import decode_text, read_text

TEXT = "José/1.jpg 0\n李/2.jpg 1\n"


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
)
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


def test_a_guess_is_warned_of_and_utf8_is_not(caplog):
    decode_text("a.jpg José".encode(), "list")
    assert not caplog.text
    assert decode_text("a.jpg José".encode("cp1252"), "list") == "a.jpg José"
    assert "list as cp1252" in caplog.text


@pytest.mark.parametrize("form", ["a.jpg {}\n", "s1/1.jpg,{}\r\n", "s1/1.pgm\t{}\n" * 9])
@pytest.mark.parametrize(
    ("encoding", "names"),
    [
        ("shift_jis", ["松田", "西田"]),
        ("gbk", ["张伟", "王伟", "李娜"]),
        ("euc_kr", ["김민수", "이민수"]),
        ("cp1250", ["Šťastný", "Šžastný", "Ťažký", "Źažký"]),
    ],
)
def test_names_in_another_code_page_stay_distinct(tmp_path, form, encoding, names):
    text = "".join(form.replace("{}", name) for name in names)
    (tmp_path / "list").write_bytes(text.encode(encoding))
    assert len({entry.label for entry in ImageList(tmp_path / "list", tmp_path)}) == len(names)


@pytest.mark.parametrize(
    "data", ["a\nJosé".encode("cp1252"), "1.jpg,松田\r\n2.jpg,西田\r\n".encode("shift_jis")]
)
def test_a_code_page_file_of_even_length_keeps_its_lines(data):
    assert decode_text(data, "list").count("\n") == data.count(b"\n")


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
