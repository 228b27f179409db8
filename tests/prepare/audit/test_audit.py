import csv
import json
import re
import shlex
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
from oneflow_face.inference.tile_device import NumpyDevice
from oneflow_face.prepare.audit import audit, examine, review, scan
from oneflow_face.prepare.audit.duplicates import Copies
from oneflow_face.prepare.audit.robust_stats import RobustStats
from oneflow_face.prepare.audit.store import RECORD, USABLE, Store
from oneflow_face.prepare.convert.convert import convert

PLANTED = {
    ("duplicate", "drop", "p0", "p0/9.png", "p0/1.png"),
    ("duplicate", "drop", "p1", "p1/small.jpg", "p1/1.png"),
    ("duplicate", "drop", "p2", "p2/of_p3.png", "p3/1.png"),
    ("outlier", "drop", "p4", "p4/p5.png", "p5"),
    ("outlier", "drop", "p6", "p6/stranger.png", ""),
    ("outlier", "", "two", "two/p7.png", "p7"),
    ("outlier", "", "two", "two/own.png", ""),
    ("alias", "", "<i>p8", "", "p8"),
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


def edit(out, old, new):
    text = (out / "findings.csv").read_text()
    assert old in text
    (out / "findings.csv").write_text(text.replace(old, new))


def save_people(save, folder, people, shots):
    for person, shot in np.ndindex(people, shots):
        save(folder / f"p{person}/{shot}.png", person, shot)
    return folder


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_exactly_the_planted_faults_are_found_and_fixed(faces, hue_model, tmp_path):
    before = contents(faces)
    result = run(faces, tmp_path, "--model", hue_model)
    assert findings(tmp_path) == PLANTED
    assert result["counts"] == {"duplicate": 3, "outlier": 4, "alias": 1, "quality": 3}
    assert result["for_review"] == {"duplicate": 0, "outlier": 2, "alias": 1, "quality": 0}
    for kind in result["counts"]:
        scores = [float(row["score"]) for row in rows(tmp_path) if row["kind"] == kind]
        assert scores == sorted(scores, reverse=True)

    run(faces, tmp_path, "--model", hue_model, "--merge-aliases")
    edit(tmp_path, "outlier,,two,two/p7.png", "outlier,drop,two,two/p7.png")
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
    assert run(source, out, "--model", hue_model, "--bgr")["counts"]["outlier"] == 2


def test_edited_findings_are_not_replaced_unasked(faces, tmp_path):
    run(faces, tmp_path)
    (tmp_path / "findings.csv").write_text("an hour's work")
    with pytest.raises(UserError, match="was edited"):
        run(faces, tmp_path)
    assert (tmp_path / "findings.csv").read_text() == "an hour's work"
    assert run(faces, tmp_path, "--overwrite")["counts"]["duplicate"] == 2


def test_the_page_escapes_names_and_is_bounded(faces, hue_model, tmp_path, monkeypatch):
    monkeypatch.setattr(review, "MOST_SHOWN", 2)
    run(faces, tmp_path, "--model", hue_model)
    page = (tmp_path / "review.html").read_text()
    assert "<i>" not in page
    assert "<h3>&lt;i&gt;p8</h3>" in page
    shown = [float(score) for score in re.findall(r"<small>score ([\d.]+)", page)]
    listed = [float(rows(tmp_path)[at]["score"]) for at in (0, 2, 3, 6, 7, 8, 10)]
    assert shown == pytest.approx(listed, abs=1e-3)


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
        (["--merge-aliases"], "--merge-aliases needs a model"),
        (["--source-prefix", "shard-"], "for OFRecord parts"),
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

        def aligned(self, photo, size, find=None):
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


def test_a_weak_model_drops_nobody_and_clears_no_test_set(
    faces, hue_model, save, tmp_path, monkeypatch
):
    monkeypatch.setattr(examine, "impostor_stats", lambda _: RobustStats(0.3, 0.3))
    result = run(faces, tmp_path, "--model", hue_model, "--merge-aliases")
    assert result["doubts"] == dict.fromkeys(["outlier", "alias", "quality"], examine.TOO_ALIKE)
    dropped = {row[3] for row in findings(tmp_path) if row[1]}
    assert dropped <= {"p0/9.png", "p1/small.jpg", "p9/blank.png", "p9/torn.png"}

    words = ["--model", hue_model, "--against", save_people(save, tmp_path / "test", 1, 2)]
    with pytest.raises(UserError, match="--threshold overlap="):
        run(faces, tmp_path, *words)
    assert run(faces, tmp_path, *words, "--threshold", "overlap=0.4")["counts"]["overlap"] == 1


@pytest.mark.parametrize(("people", "large"), [(1, 12), (2, 12), (4, 12), (6, 300)])
def test_one_person_alone_or_far_in_the_majority_is_not_dropped(
    hue_model, save, tmp_path, people, large
):
    source = save_people(save, save_people(save, tmp_path / "faces", people, 2), 1, large)
    result = run(source, tmp_path / "out", "--model", hue_model)
    assert findings(tmp_path / "out") == set()
    assert result["doubts"].get("quality") == (examine.TOO_FEW if people < 5 else None)


@pytest.mark.parametrize("others", [0, 6])
def test_of_thirty_copies_one_stays(hue_model, save, tmp_path, others):
    source = save_people(save, tmp_path / "faces", others, 2)
    for copy in range(30):
        save(source / f"same/{copy}.png", 99, 0)
    run(source, tmp_path / "out", "--model", hue_model)
    listed = [(row["kind"], row["action"], row["other"]) for row in rows(tmp_path / "out")]
    assert listed == [("duplicate", "drop", "same/0.png")] * 29


def test_one_real_person_is_too_few_to_judge(shared_data, tmp_path):
    shutil.copytree(shared_data / "orl/s1", tmp_path / "faces/s1")
    words = [tmp_path / "faces", tmp_path, "--model", shared_data / "models/edgeface_xs.onnx"]
    assert "too few people to judge" in CliRunner().invoke(app, ["audit", *map(str, words)]).stdout
    assert findings(tmp_path) == set()


@pytest.mark.parametrize(
    ("shown", "dropped"),
    [
        ([70, 71], None),
        ([70, 71, 72], None),
        ([70, 70, 71, 71], None),
        ([70, 71] * 5, None),
        ([70, 70, 71], {2}),
        ([70, 71, 70, 72], {1, 3}),
    ],
)
def test_only_a_majority_decides_whose_name_it_is(hue_model, save, tmp_path, shown, dropped):
    source = save_people(save, tmp_path / "faces", 12, 3)
    for shot, person in enumerate(shown):
        save(source / f"mixed/{shot}.png", person, shot)
    run(source, tmp_path / "out", "--model", hue_model)
    action, shots = ("drop", dropped) if dropped else ("", range(len(shown)))
    expected = {("outlier", action, "mixed", f"mixed/{shot}.png", "") for shot in shots}
    assert findings(tmp_path / "out") == expected


def test_a_test_person_is_found_among_images_that_disagree(faces, hue_model, save, tmp_path):
    save(tmp_path / "test/Ann/0.png", 51, 20)
    run(faces, tmp_path, "--model", hue_model, "--against", tmp_path / "test")
    assert findings(tmp_path) - PLANTED == {("overlap", "drop", "two", "", "Ann")}


def test_a_picture_that_fits_neither_name_better_is_left_for_review(hue_model, save, tmp_path):
    source = save_people(save, tmp_path / "faces", 6, 3)
    for name in ("a/0", "b/0", "b/1"):
        save(source / f"{name}.png", 70, 0)
    for words in ([], ["--model", hue_model]):
        run(source, tmp_path / "out", *words)
        assert {row[1:] for row in findings(tmp_path / "out") if row[0] == "duplicate"} == {
            ("", "b", "b/0.png", "a/0.png"),
            ("drop", "b", "b/1.png", "b/0.png"),
        }


def test_one_picture_under_many_names_takes_few_comparisons(tmp_path, monkeypatch):
    store = Store(tmp_path, np.arange(2000), 0)
    store.prepare({}, np.zeros((1, 0)))
    store.write(0, records=np.full(2000, np.array((1, 1, 1, 1, USABLE), RECORD)))
    compared, scores = [], Copies._scores
    monkeypatch.setattr(
        Copies, "_scores", lambda self, a, b: (compared.append(len(a)), scores(self, a, b))[1]
    )
    assert len(examine.exact_copies(store).findings) == 1999
    assert sum(compared) < 2 * 2000


def test_test_people_who_cannot_be_compared_are_refused(faces, hue_model, save, tmp_path):
    test = save_people(save, tmp_path / "test", 3, 2)
    words = [faces, tmp_path, "--model", hue_model, "--against", test]
    for shot in (0, 1):
        assert (
            run(
                *words,
            )["counts"]["overlap"]
            == 3
        )
        (test / f"p0/{shot}.png").write_bytes((test / f"p0/{shot}.png").read_bytes()[:200])
    with pytest.raises(UserError, match=r"1 of the 3 people .* --max-missing"):
        run(*words)
    assert run(*words, "--max-missing", 0.5)["counts"]["overlap"] == 2


@pytest.mark.parametrize("text", ["q/0.png,Ann\nq/1.png,Ann\n", "q/0.png q/1.png 1\n"])
def test_a_list_to_hold_against_starts_where_its_images_are(hue_model, save, tmp_path, text):
    root = save_people(save, tmp_path / "root", 6, 2)
    (source := tmp_path / "train.txt").write_text(
        "".join(f"p{person}/{shot}.png,p{person}\n" for person, shot in np.ndindex(6, 2))
    )
    (listed := tmp_path / "test.txt").write_text(text)
    words = [source, tmp_path / "out", "--model", hue_model, "--root", root, "--against", listed]

    def overlaps(folder, person):
        for shot in (0, 1):
            save(folder / f"q/{shot}.png", person, 20 + shot)
        run(*words)
        return [row[2] for row in findings(tmp_path / "out")]

    assert overlaps(root, 1) == ["p1"]
    with pytest.raises(UserError, match="both in --root"):
        overlaps(tmp_path, 2)
    shutil.rmtree(root / "q")
    assert overlaps(tmp_path, 2) == ["p2"]


def test_the_printed_command_reads_the_source_as_the_audit_did(save, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, person in {"ann/0": 0, "ann/1": 0, "bo/0": 1}.items():
        save(Path(f"Ann's $faces/group/{name}.png"), person, 0)
    command = run("Ann's $faces", "out", "--person-depth", 2)["convert"]
    CliRunner().invoke(app, shlex.split(command)[1:], catch_exceptions=False)
    clean = open_images("DEST")
    assert (len(clean), set(clean.names.values())) == (2, {"group/ann", "group/bo"})


def test_whole_photos_need_a_decision(hue_model, tmp_path):
    for number, size in enumerate([(400, 300), (300, 400)]):
        (tmp_path / f"faces/{number}").mkdir(parents=True)
        Image.linear_gradient("L").resize(size).save(tmp_path / f"faces/{number}/0.png")
    words = [tmp_path / "faces", tmp_path / "out", "--model", hue_model]
    with pytest.raises(UserError, match="--whole-images"):
        run(*words)
    assert run(*words, "--whole-images")["images"] == 2


def test_the_searches_run_on_the_chosen_device(faces, hue_model, tmp_path, monkeypatch):
    pytest.importorskip("torch")
    from oneflow_face.inference.torch_device import TorchDevice

    monkeypatch.setattr(audit, "open_tile_device", lambda wanted: TorchDevice(wanted, 16))
    monkeypatch.setattr(NumpyDevice, "product", None)
    run(faces, tmp_path, "--model", hue_model, "--device", "cpu")
    assert findings(tmp_path) == PLANTED


@pytest.mark.parametrize("step", ["write_review", "_digest"])
@pytest.mark.parametrize("earlier", [False, True])
def test_ctrl_c_while_the_results_are_written_leaves_the_command_working(
    faces, hue_model, tmp_path, monkeypatch, step, earlier
):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    if earlier:
        run(faces, tmp_path)
    request = audit.Request(str(faces), str(tmp_path), str(hue_model))
    with monkeypatch.context() as patch:
        patch.setattr(audit, step, interrupt)
        with pytest.raises(KeyboardInterrupt):
            audit.audit(request)
    audit.audit(request)
    assert findings(tmp_path) == PLANTED


def test_faces_are_kept_from_other_users(faces, tmp_path):
    (tmp_path / "audit-cache").mkdir(0o755)
    run(faces, tmp_path)
    for path in ("audit-cache", "audit-cache/0/signatures", "review.html"):
        assert (tmp_path / path).stat().st_mode & 0o077 == 0


def test_the_cache_has_no_holes_that_a_full_disk_could_not_fill(tmp_path):
    Store(tmp_path, np.arange(5000), 8).prepare({}, np.zeros((1, 8)))
    assert (tmp_path / "embeddings").stat().st_blocks * 512 >= 5000 * 8 * 2


def test_no_input_and_no_url_is_written_to(faces, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("findings.csv").write_text(text := "p0/0.png,Ann\np1/0.png,Bo\n")
    for source, out, words, message in [
        (faces, faces / "audit", [], "outside"),
        (faces, "s3://bucket/audit", [], "is a URL"),
        ("findings.csv", ".", ["--root", faces], "replace the input"),
        (faces, ".", ["--landmarks", "findings.csv"], "replace the input"),
    ]:
        with pytest.raises(UserError, match=message):
            run(source, out, *words, "--overwrite")
    assert contents(tmp_path) == {tmp_path / "findings.csv": text.encode()}


@pytest.mark.slow
def test_two_devices_find_what_one_does(faces, hue_model, save, program, tmp_path):
    source = shutil.copytree(faces, tmp_path / "faces")
    for person, shot in np.ndindex(200, 5):  # Enough for a second block.
        save(source / f"a{person}/{shot}.png", 100 + person, shot)
    done = program("audit", source, tmp_path, "--model", hue_model, "--devices", 2, "--json")
    assert json.loads(done.stdout)["scanned"] == len(open_images(source))
    assert findings(tmp_path) == PLANTED
