"""Findings apply to the source as it was audited. `format_1/` is a released audit of `faces`."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from oneflow_face.data.datasets.open import open_images
from oneflow_face.errors import UserError
from oneflow_face.prepare.audit.audit import Request, audit
from oneflow_face.prepare.audit.fixes import read_fixes

FORMAT_1 = Path(__file__).with_name("format_1")


def draw(path, seed):
    path.parent.mkdir(parents=True, exist_ok=True)
    y, x = np.indices((16, 16))
    Image.fromarray(((x * x * seed + y * (x + seed) * 37) % 251).astype(np.uint8)).save(path)


def draw_faces(folder):
    for name, seed in {"ann/0": 3, "ann/1": 50, "ann/2": 50, "bo/0": 111}.items():
        draw(folder / f"{name}.pgm", seed)
    return folder


@pytest.fixture
def faces(tmp_path):
    return draw_faces(tmp_path / "faces")


@pytest.fixture(params=["format 1", "today's"])
def findings(request, faces, tmp_path):
    if request.param == "format 1":
        return shutil.copytree(FORMAT_1, tmp_path / "out") / "findings.csv"
    return Path(audit(Request(str(faces), str(tmp_path / "out")))["findings"])


def dropped(findings, source):
    images = open_images(source)
    return {images.name(row) for row in read_fixes(findings, images).dropped}


def test_changes_to_other_images_do_not_matter(faces, findings):
    assert dropped(findings, faces) == {"ann/2.pgm"}
    (faces / "ann/0.pgm").unlink()
    draw(faces / "al/0.pgm", 7)
    assert dropped(findings, faces) == {"ann/2.pgm"}


@pytest.mark.parametrize("name", ["ann/1.pgm", "ann/2.pgm"])
@pytest.mark.parametrize("change", [Path.unlink, lambda path: draw(path, 200)])
def test_a_picture_that_is_no_longer_a_copy_is_not_dropped(faces, findings, name, change):
    change(faces / name)
    with pytest.raises(UserError, match=rf"line 2: .*{name}"):
        dropped(findings, faces)


def test_the_user_may_keep_the_other_copy(faces, findings):
    findings.write_text(findings.read_text().replace("ann/2.pgm,ann/1.pgm", "ann/1.pgm,ann/2.pgm"))
    assert dropped(findings, faces) == {"ann/1.pgm"}


def test_a_released_cache_is_used(faces, tmp_path):
    out = shutil.copytree(FORMAT_1, tmp_path / "out")
    result = audit(Request(str(faces), str(out)))
    assert (result["scanned"], result["counts"]) == (0, {"duplicate": 1})


@pytest.mark.parametrize("name", ["p0/stranger", "p1/blank", "alias/0", "p2/0", "p3/0", "p3/new"])
def test_every_kind_of_row_notices_a_change(hue_model, save, tmp_path, name):
    source = tmp_path / "people"
    for person, shot in np.ndindex(8, 3):
        save(source / f"p{person}/{shot}.png", person, shot)
    save(source / "p0/stranger.png", 50, 0)
    Image.new("RGB", (56, 56)).save(source / "p1/blank.png")
    save(source / "alias/0.png", 2, 10)
    against = [str(save(tmp_path / "test/q/0.png", 3, 10).parents[1])]
    request = Request(str(source), str(tmp_path), str(hue_model), against, merge_aliases=True)
    findings = Path(audit(request)["findings"])
    assert len(dropped(findings, source)) == 5
    save(source / f"{name}.png", 60, 0)
    with pytest.raises(UserError, match="changed since the audit"):
        dropped(findings, source)
