import json
import shutil

import numpy as np
import pytest
from PIL import Image

from oneflow_face.data.datasets.options import SourceOptions
from oneflow_face.data.formats.ofrecord.records import encode_record
from oneflow_face.data.formats.pairs import write_bin
from oneflow_face.errors import UserError
from oneflow_face.models.spec import ModelSpec
from oneflow_face.prepare.inspect.inspect import inspect
from oneflow_face.weights import checkpoint, run_files
from oneflow_face.weights.model_file import save_model
from tests.conftest import ROOT
from tests.data.samples import picture, write_parts, write_people, write_rec


@pytest.fixture
def parts(tmp_path):
    first = [(0, picture(0)), (0, picture(1)), (5, picture(2, (96, 112)))]
    return write_parts(tmp_path / "parts", [first, [(900, picture(3)[:-200])]])


def test_a_dataset_is_counted_and_its_gaps_are_shown(parts, program):
    facts = inspect(parts)
    assert (facts["images"], facts["classes"], facts["num_classes"]) == (4, 3, 901)
    assert facts["label_gaps"] == [[1, 4], [6, 899]]
    assert facts["images_per_class"] == {"min": 1, "median": 1, "max": 2}
    assert facts["images_per_part"] == {"min": 1, "median": 2, "max": 3}
    assert facts["sizes"] == {"112x112": 3, "96x112": 1}
    assert "1 to 4, 6 to 899" in program("inspect", parts).stdout


def test_verifying_names_each_broken_image_and_fails(parts, program):
    (broken,) = json.loads(program("inspect", parts, "--verify", "--json", status=2).stdout)[
        "unreadable"
    ]
    assert "part-00001, record 0" in broken["where"]


def test_images_and_metadata_are_counted_apart(tmp_path):
    records = [(at % 3, picture(at)) for at in range(10)] + [([1, 2],)] * 4
    facts = inspect(write_rec(tmp_path, records))
    assert (facts["images"], facts["classes"], facts["metadata_records"]) == (10, 3, 4)


def test_a_sheet_shows_the_images_and_is_not_overwritten_unasked(tmp_path):
    write_people(tmp_path / "faces", {"ann": 3, "bob": 1})
    inspect(tmp_path / "faces", sheet=tmp_path / "sheet.png")
    assert np.asarray(Image.open(tmp_path / "sheet.png")).mean() < 200
    with pytest.raises(UserError, match="--overwrite"):
        inspect(tmp_path / "faces", sheet=tmp_path / "sheet.png")


def test_a_pair_set_is_described_in_either_form(tmp_path):
    images, same = [picture(at) for at in range(6)], np.array([True, False, True])
    write_bin(tmp_path / "set.bin", images, same)
    records = ({"encoded": image, "issame": int(same[at // 2])} for at, image in enumerate(images))
    (tmp_path / "part-0").write_bytes(b"".join(map(encode_record, records)))
    for path in (tmp_path / "set.bin", tmp_path):
        facts = inspect(path, verify=True, sheet=tmp_path / "sheet.jpg", overwrite=True)
        assert (facts["images"], facts["pairs"], facts["matching"]) == (6, 3, 2)


def test_a_run_a_checkpoint_and_a_model_are_described(tmp_path):
    folder = run_files.checkpoint_folder(tmp_path, 7)
    folder.mkdir(parents=True)
    weights = {"fc.weight": np.ones((2, 3), "f"), "bn.running_mean": np.ones(3, "f")}
    save_model(folder / checkpoint.BACKBONE, ModelSpec("y1"), weights)
    for name in (checkpoint.OPTIMISER, checkpoint.head_file(0, 11)):
        (folder / name).write_bytes(b"state")
    files = {path.name: checkpoint.FileRecord.of(path.read_bytes()) for path in folder.iterdir()}
    manifest = checkpoint.Manifest(
        step=7,
        position=70,
        num_classes=11,
        model=ModelSpec("y1"),
        fingerprint="",
        settings={},
        files=files,
    )
    checkpoint.write_manifest(folder, manifest)

    model = inspect(folder / checkpoint.BACKBONE)
    assert (model["network"], model["parameters"]) == ("y1", 6)
    assert (inspect(folder)["classes"], inspect(folder)["step"]) == (11, 7)
    assert inspect(tmp_path, verify=True)["checkpoints"] == ["step-7"]
    (folder / checkpoint.OPTIMISER).write_bytes(b"other")
    with pytest.raises(UserError, match="checksum"):
        inspect(tmp_path, verify=True)


def test_a_runs_scores_are_shown_and_its_model_is_verified(tmp_path):
    run = shutil.copytree(ROOT / "tests/release/artefacts/run", tmp_path / "run")
    facts, best = inspect(run), inspect(tmp_path / "run:best")
    assert (facts["best"], facts["scores"]) == ("step-6", {"step-6": best["score"]})
    assert inspect(run / run_files.MODEL)["step"] == 6
    save_model(run / run_files.MODEL, ModelSpec("y1"), {"w": np.ones(1 << 17, "f")}, 6)
    with (run / run_files.MODEL).open("r+b") as file:
        file.seek(4096)
        file.write(bytes(256 << 10))
    for path in (run, run / run_files.MODEL):
        with pytest.raises(UserError, match="checksum"):
            inspect(path, verify=True)


def test_verifying_says_when_there_is_no_checksum(tmp_path, caplog):
    shutil.copy(ROOT / "tests/release/artefacts/run" / run_files.MODEL, tmp_path)
    assert inspect(tmp_path, verify=True)["verified"]
    assert "No checksum" in caplog.text


def test_our_own_onnx_file_is_described():
    pytest.importorskip("onnxruntime")
    facts = inspect(ROOT / "tests/release/artefacts/model.onnx", verify=True)
    assert (facts["format"], facts["image_size"], facts["embedding_size"]) == ("onnx", 32, 8)
    assert facts["network"] == "drawn_backbone:build"


def test_what_cannot_be_used_is_refused_by_name(parts, tmp_path):
    with pytest.raises(UserError, match="is for a list"):
        inspect(parts, reading=SourceOptions(root=tmp_path))
    (tmp_path / "a.onnx").write_bytes(bytes(9))
    with pytest.raises(UserError, match=r"cannot load .*a\.onnx"):
        inspect(tmp_path / "a.onnx")
