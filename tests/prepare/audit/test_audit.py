import csv
import json
import logging
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from typer.testing import CliRunner

from oneflow_face.cli.app import app
from oneflow_face.data.datasets.open import open_images
from oneflow_face.data.formats.pairs import write_bin
from oneflow_face.data.images.decode import decode
from oneflow_face.errors import UserError
from oneflow_face.inference.detector import NoFaceError
from oneflow_face.prepare.audit import audit, levels, review, scan
from oneflow_face.prepare.convert.convert import convert

PLANTED = {
    ("duplicate", "drop", "p0", "p0/9.png", "p0/1.png"),
    ("duplicate", "drop", "p1", "p1/small.jpg", "p1/1.png"),
    ("duplicate", "drop", "p2", "p2/of_p3.png", "p3/1.png"),
    ("outlier", "drop", "p4", "p4/p5.png", "p5"),
    ("outlier", "drop", "p6", "p6/stranger.png", ""),
    ("outlier", "drop", "two", "two/p7.png", "p7"),
    ("alias", "merge", "<i>p8", "", "p8"),
    ("quality", "drop", "p9", "p9/blank.png", ""),
    ("quality", "drop", "p9", "p9/noise.png", ""),
    ("quality", "drop", "p9", "p9/torn.png", ""),
}


@pytest.fixture(scope="module")
def faces(tmp_path_factory, save):
    root = tmp_path_factory.mktemp("data") / "faces"
    for person in range(12):
        for shot in range(5):
            save(root / f"p{person}/{shot}.png", person, shot)
    shutil.copy(root / "p0/1.png", root / "p0/9.png")
    Image.open(root / "p1/1.png").resize((42, 42)).save(root / "p1/small.jpg", subsampling=0)
    shutil.copy(root / "p3/1.png", root / "p2/of_p3.png")
    for path, person in {"p4/p5": 5, "p6/stranger": 50, "two/own": 51, "two/p7": 7}.items():
        save(root / f"{path}.png", person, 10)
    for shot in (10, 11):
        save(root / f"<i>p8/{shot}.png", 8, shot)
    Image.new("RGB", (56, 56), "teal").save(root / "p9/blank.png")
    noise = np.random.default_rng(0).integers(256, size=(56, 56), dtype=np.uint8)
    Image.fromarray(noise).save(root / "p9/noise.png")
    (root / "p9/torn.png").write_bytes((root / "p9/0.png").read_bytes()[:200])
    return root


def run(*words):
    result = CliRunner().invoke(app, ["audit", *map(str, words), "--json"], catch_exceptions=False)
    return json.loads(result.stdout.splitlines()[-1])


def rows(out):
    with (out / "findings.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def findings(out):
    return {tuple(row.values())[:5] for row in rows(out)}


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_exactly_the_planted_faults_are_found_and_fixed(faces, hue_model, tmp_path):
    before = contents(faces)
    result = run(faces, tmp_path, "--model", hue_model)
    assert findings(tmp_path) == PLANTED
    assert result["counts"] == {"duplicate": 3, "outlier": 3, "alias": 1, "quality": 3}
    for kind in result["counts"]:
        scores = [float(row["score"]) for row in rows(tmp_path) if row["kind"] == kind]
        assert scores == sorted(scores, reverse=True)

    convert([faces], tmp_path / "clean", fixes=tmp_path / "findings.csv")
    clean = open_images(tmp_path / "clean")
    left = {clean.name(row): clean.names[clean.labels[row]] for row in range(len(clean))}
    expected = {f"p{person}/{shot}.png": f"p{person}" for person in range(12) for shot in range(5)}
    assert left == expected | {"<i>p8/10.png": "p8", "<i>p8/11.png": "p8", "two/own.png": "two"}
    assert contents(faces) == before


def test_a_shuffled_packed_dataset_gives_the_same_findings(faces, hue_model, tmp_path):
    convert([faces], tmp_path / "packed", image_size=56)
    run(tmp_path / "packed", tmp_path, "--model", hue_model)
    # Once they have one size, either of two pictures may be called the copy.
    differing = {row[3] for row in findings(tmp_path) ^ PLANTED}
    assert differing - {"p0/1.png", "p0/9.png", "p1/1.png", "p1/small.jpg"} == {"p9/torn.png"}


def test_without_a_model_only_equal_pictures_are_found(faces, tmp_path):
    run(faces, tmp_path)
    pairs = {frozenset(row[3:]) for row in findings(tmp_path) if row[0] == "duplicate"}
    assert pairs == {frozenset(["p0/9.png", "p0/1.png"]), frozenset(["p2/of_p3.png", "p3/1.png"])}


def test_a_resized_copy_is_found_under_any_name(faces, hue_model, tmp_path):
    source = shutil.copytree(faces, tmp_path / "faces")
    (source / "p1/small.jpg").rename(source / "p11/small.jpg")
    run(source, tmp_path / "out", "--model", hue_model)
    assert ("duplicate", "drop", "p11", "p11/small.jpg", "p1/1.png") in findings(tmp_path / "out")


def test_overlap_is_found_with_every_form_of_set(faces, hue_model, save, tmp_path):
    def shots(folder, *people):
        names = [(person, shot) for person in people for shot in (20, 21)]
        return [save(tmp_path / folder / f"q{p}/{shot}.png", p, shot) for p, shot in names]

    shots("people", 0, 60)
    write_bin(tmp_path / "set.bin", [f.read_bytes() for f in shots("bin", 61, 1)], [True, True])
    shots("pairs/images", 2, 62)
    (tmp_path / "pairs/pairs.txt").write_text("q2/20.png q2/21.png 1\nq2/20.png q62/20.png 0\n")
    shots("list", 3, 63)
    (tmp_path / "list/list.csv").write_text("q3/20.png,Ann\nq3/21.png,Ann\nq63/20.png,Bo\n")
    for person in (10, 64):
        save(tmp_path / f"flat/{person}.png", person, 20)
    sets = ["people", "set.bin", "pairs/pairs.txt", "list/list.csv", "flat"]
    run(faces, tmp_path, "--against", *(tmp_path / name for name in sets), "--model", hue_model)
    others = {"p0": "q0", "p1": "image 2", "p2": "q2", "p3": "Ann", "p10": "10.png"}
    expected = {("overlap", "drop", person, "", other) for person, other in others.items()}
    assert findings(tmp_path) == PLANTED | expected


def test_a_threshold_can_be_given_and_takes_no_second_scan(faces, hue_model, tmp_path):
    run(faces, tmp_path, "--model", hue_model)
    result = run(faces, tmp_path, "--model", hue_model, "--threshold", "alias=0.95,duplicate=1")
    assert (result["counts"]["alias"], result["counts"]["duplicate"]) == (0, 2)
    assert result["scanned"] == 1  # The torn file is tried again.


def test_an_interrupted_audit_goes_on(faces, hue_model, tmp_path, monkeypatch):
    monkeypatch.setattr(scan, "_BLOCK_ROWS", 16)
    budget, signature = list(range(40)), scan.signature
    with monkeypatch.context() as patch:
        patch.setattr(scan, "signature", lambda pixels: (budget.pop(), signature(pixels))[1])
        with pytest.raises(IndexError):
            run(faces, tmp_path, "--model", hue_model)
    result = run(faces, tmp_path, "--model", hue_model)
    assert result["scanned"] == result["images"] - 32
    assert findings(tmp_path) == PLANTED


def test_a_changed_image_or_model_is_noticed(faces, hue_model, save, tmp_path):
    source, out = shutil.copytree(faces, tmp_path / "faces"), tmp_path / "out"
    run(source, out, "--model", hue_model)
    save(source / "p6/stranger.png", 6, 10)
    assert run(source, out, "--model", hue_model)["scanned"] == 2
    assert PLANTED - findings(out) == {("outlier", "drop", "p6", "p6/stranger.png", "")}
    result = run(source, out, "--model", hue_model, "--bgr")
    assert result["scanned"] == result["images"]
    (source / "p4/p5.png").rename(source / "p5/p5.png")
    assert run(source, out, "--model", hue_model, "--bgr")["counts"]["outlier"] == 1


def test_edited_findings_are_not_replaced_unasked(faces, tmp_path):
    run(faces, tmp_path)
    (tmp_path / "findings.csv").write_text("an hour's work")
    with pytest.raises(UserError, match="was edited"):
        run(faces, tmp_path)
    assert (tmp_path / "findings.csv").read_text() == "an hour's work"
    assert run(faces, tmp_path, "--overwrite")["counts"]["duplicate"] == 2


def test_the_page_escapes_names_points_at_lines_and_is_bounded(
    faces, hue_model, tmp_path, monkeypatch
):
    monkeypatch.setattr(review, "MOST_SHOWN", 2)
    run(faces, tmp_path, "--model", hue_model)
    page = (tmp_path / "review.html").read_text()
    assert "<i>" not in page
    assert "Merge &lt;i&gt;p8" in page
    shown = re.findall(r"Line (\d+), score ([\d.]+)", page)
    assert [int(line) for line, _ in shown] == [2, 4, 5, 7, 8, 9, 11]
    for line, score in shown:
        assert float(rows(tmp_path)[int(line) - 2]["score"]) == pytest.approx(
            float(score), abs=1e-3
        )


@pytest.mark.parametrize(("people", "shots"), [(1, 1), (1, 4), (2, 2), (20, 1), (60, 3)])
def test_a_clean_set_of_any_shape_has_no_findings(hue_model, save, tmp_path, people, shots):
    for person, shot in np.ndindex(people, shots):
        save(tmp_path / f"faces/{person}/{shot}.png", person, shot)
    run(tmp_path / "faces", tmp_path / "out", "--model", hue_model)
    assert findings(tmp_path / "out") == set()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--against", "x.bin"], "--against needs a model"),
        (["--model", ""], "--model is empty"),
        (["--bgr"], "--bgr needs a model"),
        (["--model", "m", "--threshold", "overlap=0.5"], "Add --against"),
        (["--threshold", "aliases=0.5"], "Give one of duplicate"),
        (["--threshold", "alias=50"], "up to 1"),
        (["--root", "x"], "for a list of images"),
    ],
)
def test_options_without_effect_are_refused(faces, tmp_path, words, message):
    with pytest.raises(UserError, match=message):
        run(faces, tmp_path / "out", *words)
    assert not (tmp_path / "out").exists()


def test_a_source_is_not_held_against_itself(faces, hue_model, tmp_path):
    with pytest.raises(UserError, match="is the source itself"):
        run(faces, tmp_path, "--model", hue_model, "--against", faces)


def test_photos_with_several_faces_are_counted_also_from_the_cache(
    faces, hue_model, tmp_path, monkeypatch
):
    crowd, lawn = ((faces / f"p10/{shot}.png").read_bytes() for shot in (0, 1))

    class Detector:
        digest = "the same"

        def aligned(self, photo, size):
            if photo == lawn:
                raise NoFaceError("no face was found")
            return np.asarray(Image.fromarray(decode(photo)).resize((size, size))), 1 + (
                photo == crowd
            )

    monkeypatch.setattr(audit, "open_detector", lambda *_: Detector())
    for _ in range(2):
        result = run(faces, tmp_path, "--model", hue_model, "--detector", "d")
        assert (result["no_face"], result["several_faces"]) == (1, 1)
    assert result["scanned"] == 1  # The torn file.
    assert {each[3] for each in findings(tmp_path) - PLANTED} == {"p10/1.png"}


def test_what_cannot_be_found_or_used_is_said(faces, hue_model, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(logging.getLogger("oneflow_face"), "propagate", True)
    monkeypatch.setattr(levels, "strangers", lambda _: levels.Level(0.3, 0.3))
    result = run(faces, tmp_path, "--model", hue_model, "--source-prefix", "shard-")
    assert result["thresholds"]["alias"] == pytest.approx(1.5)
    assert "No alias can be found" in caplog.text
    assert "--source-prefix is not used" in caplog.text


def test_nothing_is_written_inside_the_source(faces):
    with pytest.raises(UserError, match="outside the source"):
        run(faces, Path(faces, "audit"))


@pytest.mark.slow
def test_two_devices_find_what_one_does(faces, hue_model, save, program, tmp_path):
    source = shutil.copytree(faces, tmp_path / "faces")
    for person, shot in np.ndindex(200, 5):  # Enough for a second block.
        save(source / f"a{person}/{shot}.png", 100 + person, shot)
    done = program("audit", source, tmp_path, "--model", hue_model, "--devices", 2, "--json")
    assert json.loads(done.stdout)["scanned"] == len(open_images(source))
    assert findings(tmp_path) == PLANTED
