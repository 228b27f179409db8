from pathlib import Path

import numpy as np
import pytest

from oneflow_face.data.datasets.images import Images
from oneflow_face.errors import UserError
from oneflow_face.evaluation.stats.groups import GroupTable


class People(Images):
    path, labels = Path("people"), np.array([0, 0, 1, 2])

    def __init__(self):
        self.names = {0: "Zoë_Ng", 1: "007", 2: "bob"}

    def name(self, row):
        return f"{self.names[self.labels[row]]}/{row}.jpg"


def groups_in(folder, text, encoding="utf-8"):
    (folder / "groups.csv").write_bytes(text.encode(encoding))
    columns = GroupTable(folder / "groups.csv").of(People()).columns
    return {key: [[*names, None][at] for at in places] for key, (names, places) in columns.items()}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize(
    "text",
    [
        "person,site\nZoë_Ng,North\n007,South\nbob,North\n",
        "Our people;\r\n\r\nsite;Person\r\nNorth ;zoë ng\r\nSouth;7\r\n;\r\nNORTH;bob\r\n",
        "Who,Where\nperson,site\nZoë_Ng,North\n\u2019007,South\nbob,North\n",
        ",who,site\n0,Zoë_Ng,North\n1,7.0,South\n2,bob,North\n3,bob,North\n",
        "person\timage\tsite\nx\tC:\\data\\Zoë_Ng\\0.jpg\tNorth\nx\t./Zoë_Ng/1.jpg\tNorth\n"
        "y\t007/2.jpg\tSouth\nz\tbob/3.jpg\tNorth\n",
    ],
)
def test_a_table_gives_the_same_groups_however_it_was_saved(tmp_path, text, encoding):
    assert groups_in(tmp_path, text, encoding) == {"site": ["North", "North", "South", "North"]}


def test_a_table_may_cover_a_small_part_of_the_set_or_far_more_than_the_set(tmp_path):
    assert groups_in(tmp_path, "person,site\nbob,North\n") == {"site": [None, None, None, "North"]}
    others = "".join(f"other{number},East\n" for number in range(20))
    found = groups_in(tmp_path, f"person,site\nbob,North\n007,South\n{others}")
    assert found == {"site": [None, None, "South", "North"]}


def test_a_name_that_two_people_have_is_refused_only_if_the_table_uses_it(tmp_path):
    people, table = People(), tmp_path / "groups.csv"
    people.names[1] = "bob"
    table.write_text("person,site\nZoë_Ng,North\n", encoding="utf-8")
    assert GroupTable(table).of(people).columns["site"][1].tolist() == [0, 0, -1, -1]
    table.write_text("person,site\nZoë_Ng,North\nbob,South\n", encoding="utf-8")
    with pytest.raises(UserError, match="line 3: 'bob' could be several people"):
        GroupTable(table).of(people)


def test_nobodys_group_is_guessed(tmp_path, warnings_logged):
    found = groups_in(tmp_path, "person,site,age\nbob,North\n007,,old\nann,South,old\n")
    assert found == {"site": [None, None, None, "North"], "age": [None, None, "old", None]}
    assert "line 4, 'ann'" in warnings_logged()
    assert "2 people have no 'site'" in warnings_logged()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no two columns"),
        ("person,site\n", "no column with"),
        ("bob,North\n007,South\n", "not a heading"),
        ("person,site\nann,North\n", "names nothing in people"),
        ("person,site\nbob,North\nzoe,South\nbond,South\n", "only 1 of the 3 people.*3, 'zoe'"),
        ("image,site\nbob/3.jpg,North\na.jpg,South\nb.jpg,South\n", "only 1 of the 4 images"),
        ("person,site\nbob,North\nbob,South\n", "line 2: 'bob' has another 'site'"),
        ("person,site\nbob,North,East\n", "line 2 has 3 cells"),
        ("person,site,site\nbob,North,East\n", "two columns called 'site'"),
    ],
)
def test_a_table_that_is_in_doubt_is_refused(tmp_path, text, message):
    with pytest.raises(UserError, match=message):
        groups_in(tmp_path, text)
