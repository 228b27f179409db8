import pytest

from oneflow_face.data.datasets.open import open_images
from oneflow_face.errors import UserError
from oneflow_face.prepare.convert.convert import convert
from tests.data.samples import files_in, numbered, write_people, write_rec

HEADER = "kind,action,person,image,other,score\n"


@pytest.mark.parametrize("source", ["people", "packed"])
def test_exactly_the_actions_in_the_file_are_applied(tmp_path, source):
    files = write_people(tmp_path / "people", {"ann": 3, "anne": 2, "bob": 2, "cy": 2}, (16, 16))
    (tmp_path / "people/ann/0.jpg").write_bytes(b"broken")
    convert([tmp_path / "people"], tmp_path / "packed", image_size=16)
    before, fixes = files_in(tmp_path / source), tmp_path / "findings.csv"
    fixes.write_text(
        HEADER + "duplicate,drop,ann,ann/2.jpg,ann/1.jpg,1\nalias,merge,anne,,ann,0.9\n"
        "overlap,drop,bob,,lfw,0.8\nquality,,cy,cy/0.jpg,,0.1\n"
    )
    size = 16 if source == "people" else None
    facts = convert([tmp_path / source], tmp_path / "out", fixes=fixes, image_size=size)
    assert [facts[key] for key in ("dropped", "merged", "classes", "num_classes")] == [3, 1, 2, 2]
    out = open_images(tmp_path / "out")
    found = {out.name(row): (out.names[out.labels[row]], out.image(row)) for row in range(len(out))}
    kept = {"ann/1": "ann", "anne/0": "ann", "anne/1": "ann", "cy/0": "cy", "cy/1": "cy"}
    assert found == {f"{name}.jpg": (who, files[f"{name}.jpg"]) for name, who in kept.items()}
    skipped = (tmp_path / "out/skipped.csv").read_text()
    assert any("ann/2.jpg" in line and "line 2" in line for line in skipped.splitlines())
    assert files_in(tmp_path / source) == before


def test_fixes_that_cannot_be_applied_write_nothing(tmp_path):
    one, two = (write_rec(tmp_path / name, numbered(4, people=1)) for name in "ab")
    (fixes := tmp_path / "findings.csv").write_text(HEADER + "overlap,drop,0,,lfw,1\n")
    with pytest.raises(UserError, match="one source"):
        convert([one, two], tmp_path / "out", fixes=fixes)
    with pytest.raises(UserError, match="every image"):
        convert([one], tmp_path / "out", fixes=fixes)
    assert not (tmp_path / "out").exists()
