import json

import numpy as np
import pytest
from PIL import Image

from oneflow_face.data.formats.ofrecord.records import encode_record
from oneflow_face.data.formats.pairs import write_bin
from oneflow_face.distributed.context import RankContext
from oneflow_face.errors import UserError
from oneflow_face.evaluation.interface import SetOptions
from oneflow_face.evaluation.protocols.registry import protocol_of
from oneflow_face.evaluation.thresholds import find_threshold_set, measure_thresholds
from oneflow_face.inference.model import Model
from tests.evaluation.release_simulation import threshold_coverage
from tests.evaluation.simulation import World

RANDOM = np.random.default_rng(0)
LABELS = np.arange(120) // 3
PIXELS = RANDOM.normal(128, 25, (40, 8, 8, 3))[LABELS] + RANDOM.normal(0, 25, (120, 8, 8, 3))
PIXELS = PIXELS.clip(0, 255).astype(np.uint8)
MATRIX = RANDOM.normal(size=(192, 32))
PAIRS = np.array([(row, row + step) for step in (1, 4) for row in range(0, 114, 3)] * 2)
PAIRS[76:] += 1


def embed(pixels):
    return ((pixels.reshape(len(pixels), -1) - 128.0) @ MATRIX).astype(np.float32)


def measure(path, embed=embed):
    return measure_thresholds(Model(8, 32, embed), find_threshold_set(str(path)))


def write_people(folder, labels=LABELS, prefix="person"):
    paths = [folder / f"{prefix}{label}" / f"{row}.png" for row, label in enumerate(labels)]
    for path, pixels in zip(paths, PIXELS, strict=False):
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(path)
    return paths


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    root = tmp_path_factory.mktemp("sets")
    paths, same = write_people(root / "people"), np.equal(*LABELS[PAIRS.T])
    write_bin(root / "pairs.bin", [paths[row].read_bytes() for row in PAIRS.ravel()], same)
    lines = (f"{paths[a]},{paths[b]},{int(LABELS[a] == LABELS[b])}" for a, b in PAIRS)
    (root / "pairs.csv").write_text("\n".join(lines))
    (root / "val").mkdir()
    records = (
        encode_record({"encoded": path.read_bytes(), "label": row // 3})
        for row, path in enumerate(paths)
    )
    (root / "val" / "part-0").write_bytes(b"".join(records))
    return root


@pytest.mark.parametrize(
    ("name", "fars", "people"),
    [("people", [0.01, 0.1], 40), ("val", [0.01, 0.1], 40), ("pairs.bin", [0.1], None),
     ("pairs.csv", [0.1], 39)],
)  # fmt: skip
def test_thresholds_are_those_of_one_views_cosines(data, name, fars, people):
    features = embed(PIXELS).astype(float)
    features /= np.linalg.norm(features, axis=1, keepdims=True)
    first, second = PAIRS.T if "pairs" in name else np.triu_indices(120, 1)
    cosines, same = (features @ features.T)[first, second], LABELS[first] == LABELS[second]
    found = measure(data / name)
    assert (found["matches"], found["non_matches"]) == (same.sum(), (~same).sum())
    assert ([each["far"] for each in found["thresholds"]], found["people"]) == (fars, people)
    for each in found["thresholds"]:
        threshold = np.sort(cosines[~same])[-int(each["far"] * (~same).sum()) - 1]
        assert each["threshold"] == pytest.approx(threshold, abs=1e-6)
        assert each["tar"] == pytest.approx(np.mean(cosines[same] > threshold))
        assert each["far_interval"][0] < each["far"] < each["far_interval"][1]
    text = json.dumps(found, allow_nan=False)
    assert "person" not in text
    assert data.name not in text


def test_what_gives_no_threshold_is_refused(data, tmp_path):
    write_people(tmp_path / "few", LABELS[:24])
    with pytest.raises(UserError, match="too small for a threshold"):
        measure(tmp_path / "few")
    (tmp_path / "IJBC" / "meta").mkdir(parents=True)
    with pytest.raises(UserError, match="IJB's 1:1 protocol, whose thresholds are not"):
        find_threshold_set(str(tmp_path / "IJBC"))
    with pytest.raises(UserError, match="NaN or infinity"):
        measure(data / "people", lambda pixels: embed(pixels) * np.nan)


def checksum(path, context=None):
    protocol = protocol_of(path, val_protocol="all-pairs")
    return protocol.open("set", path, SetOptions(image_size=8)).checksum(context or RankContext())


def test_a_checksum_follows_the_content_and_not_its_names_or_packing(data, tmp_path, on_ranks):
    own = checksum(data / "people")
    paths = write_people(tmp_path / "renamed", 39 - LABELS, prefix="other")
    assert checksum(tmp_path / "renamed") == checksum(data / "val") == own
    assert on_ranks(3, lambda context: checksum(data / "people", context)) == [own] * 3
    assert checksum(data / "pairs.bin") == checksum(data / "pairs.csv") != own

    Image.fromarray(PIXELS[0] ^ 1).save(paths[0])
    write_people(tmp_path / "relabelled", np.roll(LABELS, 1))
    assert own not in (checksum(tmp_path / "renamed"), checksum(tmp_path / "relabelled"))


def test_the_checksum_that_files_store_keeps_its_definition(tmp_path):
    for row in range(3):
        (tmp_path / f"p{row // 2}").mkdir(exist_ok=True)
        (tmp_path / f"p{row // 2}" / f"{row}.pgm").write_bytes(b"P5 8 8 255\n" + bytes([row] * 64))
    assert checksum(tmp_path) == "803af838ca9ddc23426563a31f4bb486"


@pytest.mark.slow
def test_the_intervals_hold_the_rates_of_other_people():
    coverage = threshold_coverage(World(50, 5, 0.1, 0.4), 200)
    assert coverage.keys() == {0.01, 0.1}
    for true_far, new_far, new_tar in coverage.values():
        assert true_far >= 0.95
        assert 0.92 <= min(new_far, new_tar) <= 0.99
