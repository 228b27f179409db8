import pytest

from oneflow_face.errors import UserError
from oneflow_face.inference.destination import prepare


def test_a_file_in_place_of_a_folder_on_the_way_is_named(tmp_path):
    (tmp_path / "notes").write_text("mine")
    with pytest.raises(UserError, match="notes is a file"):
        prepare(tmp_path / "notes/deeper/report.html", overwrite=True)
    assert (tmp_path / "notes").read_text() == "mine"
