"""`eval` from its options to its JSON and files, with models that are one matrix."""

import csv
import io
import json
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from oneflow_face.cli.app import main
from oneflow_face.config.settings import ValidationSettings
from oneflow_face.data.datasets.open import open_images
from oneflow_face.data.formats.ofrecord.records import encode_record
from oneflow_face.data.formats.pairs import write_bin
from oneflow_face.distributed.context import RankContext
from oneflow_face.evaluation import job
from oneflow_face.evaluation.features import Extractor
from oneflow_face.evaluation.interface import EvalModel, EvaluationSet, Protocol, Score
from oneflow_face.evaluation.protocols import registry, ten_fold
from oneflow_face.evaluation.report import scores
from oneflow_face.evaluation.stats import sampler
from oneflow_face.evaluation.stats.figures import Figure
from oneflow_face.evaluation.stats.intervals import mean
from oneflow_face.evaluation.validation import open_validation, score_sets
from oneflow_face.inference import detector
from oneflow_face.inference.detector import NoFaceError
from oneflow_face.inference.model import Model
from oneflow_face.prepare.convert.convert import convert
from oneflow_face.prepare.make_pairs import make_pairs
from oneflow_face.weights.open import Chosen

RANDOM = np.random.default_rng(0)
LABELS = np.arange(96) // 4
PIXELS = RANDOM.normal(128, 25, (24, 8, 8, 3))[LABELS] + RANDOM.normal(0, 25, (96, 8, 8, 3))
PIXELS = PIXELS.clip(0, 255).astype(np.uint8)
PEOPLE = ["=cmd", *(f"p{label}" for label in range(1, 24))]
NAMES = [
    f"{PEOPLE[label]}/{PEOPLE[label]}_{row % 4 + 1:04}.png" for row, label in enumerate(LABELS)
]
MATRICES = {"new": RANDOM.normal(size=(192, 32)), "narrow": RANDOM.normal(size=(192, 4))}
MATRICES["old"] = MATRICES["new"] + RANDOM.normal(size=(192, 32))
MATRICES["diverged"] = 1e20 * MATRICES["new"]
PAIRS = np.array([(row, row + step) for step in (1, 5) for row in range(0, 80, 2)])


def embed(pixels, model="new"):
    return ((pixels.reshape(len(pixels), -1) - 128.0) @ MATRICES[model]).astype(np.float32)


def cosines_of(first="new", second="new"):
    one, other = (embed(PIXELS, each) + embed(PIXELS[:, :, ::-1], each) for each in (first, second))
    return one @ other.T / np.outer(np.linalg.norm(one, axis=1), np.linalg.norm(other, axis=1))


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    root = tmp_path_factory.mktemp("sets")
    for name, pixels in zip(NAMES, PIXELS, strict=True):
        (root / "people" / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(root / "people" / name)
    files = [(root / "people" / name).read_bytes() for name in NAMES]
    write_bin(root / "faces.bin", [files[row] for row in PAIRS.ravel()], np.arange(80) < 40)
    (root / "flat").mkdir()
    for row, file in enumerate(files):
        (root / "flat" / f"{row}x.png").write_bytes(file)
    (root / "val").mkdir()
    records = (
        encode_record({"encoded": file, "label": row // 4}) for row, file in enumerate(files)
    )
    (root / "val" / "part-0").write_bytes(b"".join(records))
    lfw = (
        f"{PEOPLE[a // 4]} {a % 4 + 1} {PEOPLE[b // 4] * int(b > a + 1)} {b % 4 + 1}"
        for a, b in PAIRS
    )
    texts = {
        "list.txt": [f"people/{name} {row // 4}" for row, name in enumerate(NAMES)],
        "pairs.txt": ["40", *lfw],
        "paths.csv": [f"{NAMES[a]},{NAMES[b]},{int(b == a + 1)}" for a, b in PAIRS],
        "cplfw.txt": [f"{NAMES[row]} {int(b == a + 1)}" for a, b in PAIRS for row in (a, b)],
        "nameless.csv": [f"flat/{a}x.png,flat/{b}x.png,{int(b == a + 1)}" for a, b in PAIRS],
        "numbers.csv": ["person,half", *(f"{k},{k // 10}" for k in range(24))],
        "images.csv": ["image,half", *(f"flat/{row}x.png,{row // 40}" for row in range(96))],
        "groups.xlsx": ["PK"],
        "groups.csv": ["person,half", *(f"{name},{k // 10}" for k, name in enumerate(PEOPLE))],
    }
    for name, lines in texts.items():
        (root / name).write_text("\n".join(lines))
    return root


@pytest.fixture
def command(data, capsys, monkeypatch):
    def open_model(source, *_):
        path = source.path
        return Model(8, MATRICES[path.name].shape[1], lambda pixels: embed(pixels, path.name))

    monkeypatch.chdir(data)
    monkeypatch.setattr("oneflow_face.cli.app.show_messages", lambda: None)
    monkeypatch.setattr(job, "choose_model", lambda name: Chosen(Path(name), None))
    monkeypatch.setattr(job, "checkpoint_of", lambda _: None)
    monkeypatch.setattr(job, "open_model", open_model)

    def call(words, status=0):
        with pytest.raises(SystemExit) as ended:
            main(["eval", *words.split()])
        out, err = capsys.readouterr()
        assert ended.value.code == status, err
        return next(iter(json.loads(out).values())) if "--json" in words else out + err

    return call


def test_a_folder_a_list_and_parts_give_the_same_figures_also_in_training(command, data):
    folder = command("new people --threshold 0.3 --json")
    cosines, same = (
        cosines_of()[np.triu_indices(96, 1)],
        (LABELS[:, None] == LABELS)[np.triu_indices(96, 1)],
    )
    assert folder["far"] == pytest.approx(np.mean(cosines[~same] > 0.3))
    assert folder["frr"] == pytest.approx(np.mean(cosines[same] <= 0.3))
    assert folder["intervals"].keys() == {
        "eer",
        "far",
        "frr",
        *(f"tar_at_far_{10**-k:g}" for k in (1, 2, 3)),
    }
    for words in ("list.txt", "val --protocol all-pairs"):
        found = command(f"new {words} --threshold 0.3 --json")
        for key, (low, high) in folder["intervals"].items():
            assert low <= found[key] == folder[key] <= high
    settings = ValidationSettings(val_targets=("val", "people"), val_protocol="all-pairs")
    found = score_sets(
        open_validation(settings, data, 8, 3), EvalModel(embed, RankContext(), 8, 64)
    )
    assert {score.headline for score in found.values()} == {folder["tar_at_far_0.01"]}


@pytest.mark.parametrize("name", ["pairs.txt", "paths.csv", "cplfw.txt"])
def test_a_pair_list_keeps_its_names_and_people(command, tmp_path, name):
    found = command(f"new {name} --gallery-model old --scores {tmp_path}/s.csv --json")
    assert (found["resampled"], found["pairs"]) == ("people", 80)
    rows = list(csv.DictReader((tmp_path / "s.csv").read_text().splitlines()))
    cosines = cosines_of("old", "new")
    assert {(row["first"], row["second"]): float(row["cosine"]) for row in rows} == pytest.approx(
        {
            tuple(NAMES[k].replace("=", "'=", 1) for k in pair): cosines[tuple(pair)]
            for pair in PAIRS
        },
        abs=1e-5,
    )


def test_a_set_without_names_resamples_pairs_under_any_file_name(command, data, tmp_path):
    assert command("new faces.bin --json")["resampled"] == "pairs"
    (tmp_path / "faces.pkl").write_bytes((data / "faces.bin").read_bytes())
    assert registry.protocol_of(tmp_path / "faces.pkl") is ten_fold.PAIR_SET


def test_a_packed_list_of_pairs_is_scored_and_named_as_the_list_is(command, data, tmp_path):
    make_pairs(data / "pairs.txt", tmp_path / "first.bin", image_size=8)
    make_pairs(tmp_path / "first.bin", tmp_path / "pairs")
    options = f"--threshold 0.3 --groups groups.csv --json --scores {tmp_path}"
    listed = command(f"new pairs.txt {options}/listed.csv")
    packed = command(f"new {tmp_path}/pairs {options}/packed.csv")
    assert (packed["resampled"], packed["groups"]) == ("people", listed["groups"])
    assert packed["intervals"] == listed["intervals"]
    assert (tmp_path / "packed.csv").read_text() == (tmp_path / "listed.csv").read_text()
    make_pairs(data / "faces.bin", tmp_path / "first.bin", overwrite=True)
    assert not (tmp_path / "first.bin.paths").exists()


def test_a_held_out_pair_set_names_its_files(command, data, tmp_path):
    make_pairs(data / "pairs.txt", tmp_path / "data/val.bin", image_size=8)
    convert([data / "people"], tmp_path / "data", split="50,50", image_size=8, overwrite=True)
    found = command(f"new {tmp_path}/data/val.bin --scores {tmp_path}/s.csv --json")
    rows = list(csv.DictReader((tmp_path / "s.csv").read_text().splitlines()))
    assert (found["resampled"], found["pairs"]) == ("people", len(rows))
    cosines = cosines_of()
    for row in rows:
        pair = tuple(NAMES.index(row[side].lstrip("'")) for side in ("first", "second"))
        assert float(row["cosine"]) == pytest.approx(cosines[pair], abs=1e-5)


def test_groups_of_a_list_that_names_no_people_count_only_images(command, tmp_path):
    words = "new nameless.csv --threshold 0.3 --groups images.csv"
    group = command(f"{words} --json")["groups"]["half"]["0"]
    assert (group["people"], group["images"], group["matches"]) == (None, 40, 20)
    assert "half: 0       ?" in command(f"{words} --report {tmp_path}/r.html")


def test_of_too_many_pairs_the_hardest_are_written(command, tmp_path, monkeypatch):
    monkeypatch.setattr(scores, "MOST_PAIRS", 200)
    command(f"new people --scores {tmp_path}/s.csv")
    rows = list(csv.DictReader((tmp_path / "s.csv").read_text().splitlines()))
    assert [row["same"] for row in rows] == ["1"] * 144 + ["0"] * 200
    highest = np.sort(cosines_of()[LABELS[:, None] < LABELS])[::-1][:200]
    assert [float(row["cosine"]) for row in rows[144:]] == pytest.approx(highest, abs=1e-5)


@pytest.mark.parametrize(
    ("words", "verdict"),
    [("new people --against narrow", "better"), ("narrow people --against new", "worse"),
     ("new people --against new", "cannot tell"), ("new pairs.txt --against old", "cannot tell")],
)  # fmt: skip
def test_two_models_get_their_difference_and_a_verdict(command, words, verdict):
    found, (_, name, _, other) = command(f"{words} --json"), words.split()
    alone = command(f"{other} {name} --json")
    assert found["against"]["verdict"] == verdict
    for key, figure in found["against"]["figures"].items():
        assert figure["value"] == alone[key]
        assert figure["difference"] == pytest.approx(found[key] - alone[key])
        assert figure["interval"][0] <= figure["difference"] <= figure["interval"][1]


def test_each_model_has_its_own_threshold(command):
    found = command("new people --against old --threshold 0.3 --other-threshold 0.5 --json")
    pairs = np.triu_indices(96, 1)
    cosines, same = cosines_of("old", "old")[pairs], (LABELS[:, None] == LABELS)[pairs]
    figures = found["against"]["figures"]
    assert figures["far"]["value"] == pytest.approx(np.mean(cosines[~same] > 0.5))
    assert figures["frr"]["value"] == pytest.approx(np.mean(cosines[same] <= 0.5))
    assert (found["at_threshold"]["threshold"], found["against"]["threshold"]) == (0.3, 0.5)


def test_on_all_pairs_the_other_model_is_counted_exactly_at_its_own_threshold(command, monkeypatch):
    # This threshold lies far below those of the curve, where a small sample would miss the count.
    monkeypatch.setattr(sampler, "KEPT", 100)
    found = command("new people --against old --threshold 0.3 --other-threshold=-0.1 --json")
    cosines = cosines_of("old", "old")[LABELS[:, None] < LABELS]
    assert found["against"]["figures"]["far"]["value"] == np.mean(cosines > -0.1)


def plain_cosines():
    """What a user gets from `embed` with its defaults."""
    plain = embed(PIXELS).astype(float)
    plain /= np.linalg.norm(plain, axis=1, keepdims=True)
    return plain @ plain.T


def test_thresholds_are_also_given_for_embeddings_without_their_mirror_images(command):
    found = command("new people --threshold 0.3 --json")
    pairs, unmirrored = np.triu_indices(96, 1), found["unmirrored"]
    cosines, same = plain_cosines()[pairs], (LABELS[:, None] == LABELS)[pairs]
    threshold = np.sort(cosines[~same])[-int(0.01 * (~same).sum()) - 1]
    assert unmirrored["operating_points"]["0.01"]["threshold"] == pytest.approx(threshold, abs=1e-6)
    assert abs(found["operating_points"]["0.01"]["threshold"] - threshold) > 0.01
    assert unmirrored["far"] == pytest.approx(np.mean(cosines[~same] > 0.3))
    assert unmirrored["xnorm"] == pytest.approx(np.linalg.norm(embed(PIXELS), axis=1).mean())

    listed, matching = plain_cosines()[tuple(PAIRS.T)], np.arange(80) < 40
    best = max(np.mean((listed > each) == matching) for each in listed)
    threshold = command("new faces.bin --json")["unmirrored"]["threshold"]
    assert np.mean((listed > threshold) == matching) == best
    _, labelled = command("new faces.bin").split("Cosines without mirror images")
    assert f"cosine threshold {threshold:.3f}" in labelled


@pytest.mark.parametrize("gallery", ["new", "old"])
def test_thresholds_are_also_given_for_the_dot_products_of_raw_embeddings(command, gallery):
    products = embed(PIXELS, gallery).astype(float) @ embed(PIXELS).T
    option = "--gallery-model old" if gallery == "old" else ""
    found = command(f"new people {option} --json")
    pairs = ~np.eye(96, dtype=bool) if option else np.triu(np.ones((96, 96), bool), 1)
    same, point = LABELS[:, None] == LABELS, found["dot_product"]["operating_points"]["0.01"]
    others = np.sort(products[pairs & ~same])
    assert point["threshold"] == pytest.approx(others[-int(0.01 * len(others)) - 1], rel=1e-5)
    assert point["tar"] == pytest.approx(np.mean(products[pairs & same] > point["threshold"]))
    labels = [each["embed_options"] for each in (found, found["unmirrored"], found["dot_product"])]
    assert [(each["mirror"], each["normalise"]) for each in labels] == [(1, 1), (0, 1), (0, 0)]

    listed, matching = products[tuple(PAIRS.T)], np.arange(80) < 40
    best = max(np.mean((listed > each) == matching) for each in listed)
    found = command(f"new faces.bin {option} --json")["dot_product"]
    assert np.mean((listed > found["threshold"]) == matching) == best
    at_a_tenth = found["operating_points"]["0.1"]["threshold"]
    assert at_a_tenth == pytest.approx(np.sort(listed[40:])[-5], rel=1e-6)


def test_the_text_and_the_page_label_each_threshold_and_give_the_checksum(command, tmp_path):
    found = command("new faces.bin --json")
    text = command(f"new faces.bin --against new --tolerance 0.1 --report {tmp_path}/r.html")
    for shown in (text, (tmp_path / "r.html").read_text()):
        _, raw = shown.split("Dot products of raw embeddings")
        assert f"dot product {found['dot_product']['threshold']:.4g}" in raw
        assert found["checksum"] in shown
        assert "Gate passed" in shown


@pytest.mark.parametrize(
    ("words", "figure", "verdict"),
    [
        ("new people --against narrow --tolerance 0", "tar_at_far_0.01", "pass"),
        ("narrow people --against new --tolerance 0.02", "tar_at_far_0.01", "worse"),
        ("new people --against new --tolerance 0.005", "tar_at_far_0.01", "cannot tell"),
        ("new faces.bin --against new --tolerance 0.05", "accuracy", "pass"),
        ("new faces.bin --against new --tolerance 0.5 --far 0.2,1e-4", "tar_at_far_0.0001",
         "cannot tell"),
        ("new people --gallery people --against narrow --tolerance 0", "rank1", "pass"),
    ],
)  # fmt: skip
def test_only_a_gate_that_passes_exits_with_0(command, words, figure, verdict):
    status = int(verdict != "pass")
    found = command(f"{words} --json", status=status)
    gate = found["gate"]
    assert (gate["ok"], gate["figure"], gate["verdict"]) == (not status, figure, verdict)
    if gate["interval"]:
        sets = words.split("--against")[0].split(maxsplit=1)[1]
        theirs = command(f"{found['against']['model']} {sets} --json")["unmirrored"][figure]
        assert gate["difference"] == pytest.approx(found["unmirrored"][figure] - theirs)


def test_a_collapsed_model_does_not_pass_the_gate_by_accepting_everyone(command, monkeypatch):
    def open_model(source, *_):
        if source.path.name == "new":
            return Model(8, 32, embed)
        return Model(8, 32, lambda pixels: 1 + 1e-3 * np.sin(embed(pixels)))

    monkeypatch.setattr(job, "open_model", open_model)
    found = command("flat faces.bin --against new --tolerance 0.1 --far 0.2 --json", status=1)
    assert found["gate"]["difference"] < -0.5
    found = command("flat faces.bin --against flat --tolerance 0.5 --json", status=1)
    assert "collapsed" in found["gate"]["note"]


def test_each_model_is_scored_on_its_own_crop(command, monkeypatch):
    face = SimpleNamespace(landmarks=detector.TEMPLATE @ [1, 1j] / 14)
    monkeypatch.setattr(detector, "DetectorNetwork", lambda *_: SimpleNamespace(family="yunet"))
    monkeypatch.setattr(detector.Detector, "find", lambda _, photo: photo.decode_at(1) or (face, 1))
    words = "new people --against narrow --detector list.txt --json"
    usual = command(words)["against"]["figures"]["eer"]["difference"], command(words)["eer"]

    def framed_for(model, found):
        is_new = np.array_equal(model.embed(PIXELS), embed(PIXELS))
        return found.aligning_to(found.template + 70) if is_new else found

    monkeypatch.setattr(job, "framed_for", framed_for)
    moved = command(words)
    assert moved["eer"] > usual[1]
    narrow = moved["eer"] - moved["against"]["figures"]["eer"]["difference"]
    assert narrow == pytest.approx(usual[1] - usual[0])
    words = "old people --gallery-model new --detector list.txt"
    assert "must take the same crop" in command(words, status=2)


def test_a_model_that_is_good_only_with_mirror_images_fails_the_gate(command, monkeypatch):
    # A mirror image's embedding cancels this noise exactly.
    noise = 30 * np.random.default_rng(1).normal(size=(8, 8, 3, 32))
    lopsided = MATRICES["new"] + (noise - noise[:, ::-1]).reshape(192, 32)
    even = MATRICES["new"].reshape(8, 8, 3, 32)
    lopsided[:, 1:] = (even + even[:, ::-1]).reshape(192, 32)[:, 1:] / 2
    monkeypatch.setitem(MATRICES, "lopsided", lopsided)
    found = command("lopsided people --against new --tolerance 0.2 --json", status=1)
    assert found["against"]["figures"]["tar_at_far_0.01"]["difference"] == pytest.approx(0)
    assert found["gate"]["verdict"] == "worse"


def test_one_set_that_cannot_tell_fails_the_gate_and_asks_for_more_people(command):
    text = command("new people faces.bin --against new --tolerance 0.05", status=1)
    assert (
        text.index("Gate failed")
        < text.index("more people would decide it")
        < text.index("Gate passed")
    )


@pytest.mark.parametrize("name", ["people", "pairs.txt", "people --gallery people"])
def test_the_unmirrored_figures_cost_no_further_run_of_the_network(command, monkeypatch, name):
    batches = []

    def counted(pixels):
        batches.append(pixels.tobytes())
        return embed(pixels)

    monkeypatch.setattr(job, "open_model", lambda *_: Model(8, 32, counted))
    assert "unmirrored" in command(f"new {name} --json")
    assert len(batches) == len(set(batches))


def test_a_new_protocol_needs_only_its_own_code_and_one_entry(command, data, tmp_path, monkeypatch):
    @dataclass(frozen=True, kw_only=True)
    class SignScore(Score):
        hits: np.ndarray
        people: np.ndarray

        @property
        def headline(self):
            return float(self.hits.mean())

        def summary(self):
            return {"positive": self.headline}

        details = summary

        def figures(self):
            return [Figure("positive", mean(self.hits, self.people))]

        def sizes(self):
            return [f"{len(self.hits)} signs"]

    class SignSet(EvaluationSet):
        def score(self, model):
            extractor = Extractor(model)
            features = np.vstack(list(extractor.features(range(96), self.images.load)))
            health = extractor.health(self.name)
            return SignScore(hits=features[:, 0] > 0, people=self.images.labels, health=health)

    toy = Protocol(
        description="a toy",
        recognises=lambda path, reading: path.suffix == ".toy",
        open=lambda name, path, options: SignSet(
            name=name, images=open_images(path.read_text()), options=options
        ),
    )
    monkeypatch.setattr(registry, "PROTOCOLS", (toy, *registry.PROTOCOLS))
    (path := tmp_path / "signs.toy").write_text(str(data / "people"))
    expected = np.mean((embed(PIXELS) + embed(PIXELS[:, :, ::-1]))[:, 0] > 0)

    found = command(f"new {path} --against old --json --report {tmp_path}/r.html")
    assert found["intervals"]["positive"][0] < found["positive"] == expected
    assert found["against"]["figure"] == "positive"
    assert "<dt>Positive</dt>" in (tmp_path / "r.html").read_text()
    assert "signs: 96 signs\n  Positive" in command(f"new {path}")
    assert "signs is a toy. Leave out --far" in command(f"new {path} --far 0.1", status=2)
    sets = open_validation(ValidationSettings(val_targets=(str(path),)), None, 8)
    score = score_sets(sets, EvalModel(embed, RankContext(), 8, 64))["signs"]
    assert (score.headline, str(score)) == (expected, f"positive {expected:.4g}")


def test_bgr_is_neither_passed_on_nor_withheld_unasked(command, monkeypatch):
    monkeypatch.setattr(job, "records_colours", lambda path: path.name == "narrow")
    assert "--other-bgr or --other-rgb" in command("new faces.bin --bgr --against old", status=2)
    for other in ("old --other-rgb", "old --other-bgr", "narrow"):
        assert "Against" in command(f"new faces.bin --bgr --against {other}")


def test_people_two_folders_deep_are_scored_at_the_depth_that_is_given(command, data, tmp_path):
    for row, name in enumerate(NAMES):
        copy = tmp_path / f"site{row // 48}" / name
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.write_bytes((data / "people" / name).read_bytes())
    assert "--person-depth" in command(f"new {tmp_path}", status=2)
    found = command(f"new {tmp_path} --person-depth 2 --json")
    assert (found["people"], found["eer"]) == (24, command("new people --json")["eer"])


@pytest.mark.parametrize("name", ["people", "pairs.txt", "people --gallery people"])
def test_figures_that_would_miss_many_faces_are_refused(command, monkeypatch, name):
    class Detector:
        def aligned(self, photo, size, find):
            pixels = np.asarray(Image.open(io.BytesIO(photo)))
            if (pixels == PIXELS[:16]).all(axis=(1, 2, 3)).any():
                raise NoFaceError("no face was found")
            return pixels, 1

    monkeypatch.setattr(job, "open_detector", lambda *_: Detector())
    assert "add --max-missing 0." in command(f"new {name} --detector d", status=2)
    assert len(command(f"new {name} --detector d --max-missing 0.3 --json")["left_out"]) >= 16


def test_each_photo_is_searched_once_however_many_models_score_it(command, monkeypatch):
    searched = []

    def find(self, photo):
        searched.append(photo.scaled(1))
        if len(searched) == 1:
            raise NoFaceError("no face was found")
        return SimpleNamespace(landmarks=detector.TEMPLATE @ [1, 1j] / 14), 1

    monkeypatch.setattr(detector, "DetectorNetwork", lambda *_: SimpleNamespace(family="yunet"))
    monkeypatch.setattr(detector.Detector, "find", find)
    found = command("new people --against old --gallery-model old --detector list.txt --json")
    assert (len(searched), found["no_face"], found["unmirrored"]["images"]) == (96, 1, 95)


def test_our_own_pair_set_gets_no_warning_at_another_size(data, tmp_path, warnings_logged):
    convert([data / "people"], tmp_path, split="50,50", image_size=24)
    earlier = warnings_logged()
    open_validation(ValidationSettings(val_targets=("val",)), tmp_path, 8)
    assert "WARNING" not in warnings_logged().removeprefix(earlier)


def test_groups_of_a_pair_list_hold_the_pairs_that_lie_inside_them(command):
    found = command("new pairs.txt --threshold 0.3 --groups groups.csv --json")["groups"]["half"]
    accepted, halves = cosines_of()[tuple(PAIRS.T)] > 0.3, LABELS[PAIRS] // 10
    for half in (0, 1):
        inside, group = (halves == half).all(axis=1), found[str(half)]
        assert group["frr"] == pytest.approx(np.mean(~accepted[:40][inside[:40]]))
        assert group["far"] == pytest.approx(np.mean(accepted[40:][inside[40:]]))
    assert (found["2"]["far"], found["2"]["matches"]) == (None, 0)


@pytest.mark.parametrize("name", ["people", "pairs.txt", "people --gallery people"])
def test_every_option_works_with_the_others(command, tmp_path, name):
    files = f"--scores {tmp_path}/s.csv --report {tmp_path}/r.html"
    models = "--against old --gallery-model old --threshold 0.3 --other-threshold 0.2"
    text = command(f"new {name} {models} --groups groups.csv {files}")
    for words in (
        "Against old",
        "at cosine 0.2.",
        "half: 1",
        "The highest",
        "resampling people",
        "Enrolled by",
    ):
        assert words in text
    assert {path.name for path in tmp_path.iterdir()} == {"s.csv", "r.html"}


def test_a_photo_without_a_face_is_listed_and_its_pairs_are_counted(command, monkeypatch, data):
    class Detector:
        def aligned(self, photo, size, find):

            pixels = (
                np.asarray(Image.open(io.BytesIO(photo))) if isinstance(photo, bytes) else photo
            )
            if np.array_equal(pixels, PIXELS[4]):
                raise NoFaceError("no face was found")
            return pixels, 1 + np.array_equal(pixels, PIXELS[6])

    monkeypatch.setattr(job, "open_detector", lambda *_: Detector())
    listed, folder = (
        command(f"new {name} --detector d --json") for name in ("pairs.txt", "people")
    )
    assert (listed["pairs"], listed["left_out_pairs"]) == (78, {"matches": 1, "non_matches": 1})
    assert folder["pairs"] == 95 * 94 // 2
    for found in (listed, folder):
        assert (found["no_face"], found["several_faces"]) == (1, 1)
        assert found["left_out"] == [f"{data}/people/{NAMES[4]}: no face was found"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("val", "--protocol all-pairs"),
        ("val --threshold 0.3", "Add `--protocol all-pairs`, or leave out --threshold"),
        ("val --gallery-model old", "leave out --gallery-model"),
        ("faces.bin --protocol all-pairs", "faces is a pair set"),
        ("faces.bin --threshold 0 --groups groups.csv", "--groups needs pairs with names"),
        ("faces.bin --gallery people", "labelled images on both sides"),
        ("nameless.csv --threshold 0 --groups numbers.csv", "does not say who is who"),
        ("people --threshold 0 --groups groups.xlsx", "Save it as CSV"),
        ("people --against old --against narrow", "--against is given 2 times"),
        ("people --threshold 0.3 --threshold 0.4", "--threshold is given 2 times"),
        ("people --gallery-model=", "--gallery-model is empty"),
        ("people --groups groups.csv", "needs --threshold"),
        ("people --against old --threshold 0.3", "Give its own as --other-threshold"),
        ("people --gallery people --against old --threshold 0", "--other-threshold"),
        ("people --against old --other-threshold 0.3", "needs both --against and --threshold"),
        ("people --threshold 0.3 --other-threshold 0.3", "needs both --against and --threshold"),
        ("people --against old --threshold 0 --other-threshold 2", "from -1 to 1"),
        ("people --same-labels", "--same-labels needs a set for top-1"),
        ("people --tolerance 0.01", "Add --against OLD"),
        ("people --against old --tolerance 2", "Give a share below 1"),
        ("people --against old --tolerance nan", "Give a share below 1"),
        ("people --against old --tolerance=-0.1", "Give a share below 1"),
        ("people --other-rgb", "--other-rgb describes"),
        ("faces.bin --person-depth 2", "--person-depth is for"),
        ("people --against diverged", "NaN or infinity"),
        ("people --threshold nan", "from -1 to 1"),
        ("people --fpir 0.1", "--fpir needs a gallery"),
        ("people --gallery people --far 0.1", "there is --fpir"),
        ("people --gallery-model narrow", "32 numbers for a face, and --gallery-model 4"),
        ("people --other-bgr", "describes --against"),
        ("people --root people", "--root is for a list"),
        ("people --scores s.txt", "in .csv"),
        ("paths.csv --scores paths.csv --overwrite", "would replace the input"),
        ("pairs.txt --root val", "there is no image"),
    ],
)
def test_what_cannot_work_is_refused_by_name(command, words, message):
    assert message in command(f"new {words}", status=2)
