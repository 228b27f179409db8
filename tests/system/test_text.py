import pytest
from hypothesis import given
from hypothesis import strategies as st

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


def test_a_windows_code_page_is_read_with_a_warning(caplog):
    assert decode_text("a\nJosé".encode("cp1252"), "list") == "a\nJosé"
    assert "list, line 2" in caplog.text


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
