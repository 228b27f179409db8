import json
import resource
import shutil

import numpy as np
import pytest
import safetensors.numpy
from PIL import Image

from oneflow_face.cli.app import main
from oneflow_face.config.settings import Settings
from oneflow_face.data.datasets.open import open_images
from oneflow_face.data.formats.dataset_folder import write_name_map
from oneflow_face.data.formats.ofrecord.records import encode_record
from oneflow_face.data.formats.pairs import write_bin
from oneflow_face.data.images.decode import decode
from oneflow_face.data.images.normalise import encode
from oneflow_face.export.model import _WRITERS
from oneflow_face.models.spec import ModelSpec
from oneflow_face.weights import checkpoint, run_files
from oneflow_face.weights.foreign.torch_weights import write_torch_weights
from oneflow_face.weights.model_file import save_model
from tests.models.trained import embed, trained_weights

SPEC = ModelSpec("y1", embedding_size=16, net_blocks=(1, 1, 1, 1), image_size=16)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A finished run whose centres are the embeddings of its 12 labelled images."""
    root = tmp_path_factory.mktemp("eval")
    data, run = root / "data", root / "run"
    random = np.random.default_rng(0)
    images = [encode(image) for image in random.integers(0, 256, (40, 16, 16, 3), np.uint8)]
    pairs = [images[k + side * (k % 2) * 20] for k in range(20) for side in (0, 1)]
    write_bin(data / "faces.bin", pairs, np.arange(20) % 2 == 0)
    (data / "val").mkdir()
    records = [encode_record({"encoded": images[k], "label": k}) for k in range(12)]
    (data / "val" / "part-0").write_bytes(b"".join(records))
    shutil.copytree(data / "val", data / "train")
    with (data / "train" / "part-0").open("ab") as part:
        part.write(encode_record({"encoded": images[12], "label": 0}))

    weights, folder = trained_weights(SPEC), run_files.checkpoint_folder(run, 5)
    pixels = np.stack([decode(image) for image in images[:12]])
    centres = embed(SPEC, weights, pixels) + embed(SPEC, weights, pixels[:, :, ::-1].copy())
    folder.mkdir(parents=True)
    save_model(folder / checkpoint.BACKBONE, SPEC, weights)
    save_model(run / "model.safetensors", SPEC, weights)
    safetensors.numpy.save_file({}, folder / checkpoint.OPTIMISER)
    for start, stop in [(0, 5), (5, 12)]:
        rows = {"centres": centres[start:stop], "velocity": 0 * centres[start:stop]}
        safetensors.numpy.save_file(rows, folder / checkpoint.head_file(start, stop))
    settings = Settings(ofrecord_path="data/train", val_targets=("faces",))
    (run / "config.json").write_text(settings.model_dump_json())
    files = {path.name: checkpoint.FileRecord.of(path.read_bytes()) for path in folder.iterdir()}
    facts = {"step": 5, "position": 0, "num_classes": 12, "model": SPEC}
    facts["fingerprint"] = open_images(data).fingerprint
    manifest = checkpoint.Manifest(**facts, settings=settings.model_dump(), files=files)
    checkpoint.write_manifest(folder, manifest)
    return run


@pytest.fixture
def command(capsys, monkeypatch):
    """The program in this process, which saves importing torch for each call."""
    monkeypatch.setattr("oneflow_face.cli.app.show_messages", lambda: None)

    def call(*arguments, status=0):
        with pytest.raises(SystemExit) as ended:
            main([*map(str, arguments)])
        out, err = capsys.readouterr()
        assert ended.value.code == status, err
        return json.loads(out) if "--json" in arguments else out + err

    return call


def test_a_run_its_checkpoint_and_its_model_file_score_alike_on_sets_found_by_name(run, command):
    result = command("eval", run, "faces", "val", "--json")
    assert result["faces"]["auc"] == 1
    assert {"accuracy", "std", "threshold"} <= result["faces"].keys()
    assert result["val"]["top1"] == 1
    for model in (run / "checkpoints" / "step-5", run / "model.safetensors"):
        assert command("eval", model, "faces", "val", "--json") == result


def test_with_no_set_named_the_runs_own_are_scored_and_drawn(run, command, tmp_path):
    plot = tmp_path / "plots" / "roc.png"
    text = command("eval", run, "--plot", plot, "--far", "1e-4,0.2")
    assert "cosine threshold" in text
    assert "0.0001  the set is too small" in text
    assert Image.open(plot).format == "PNG"
    assert "--overwrite" in command("eval", run, "--plot", plot, status=2)


def test_an_onnx_export_scores_as_its_checkpoint_does(run, command, tmp_path):
    pytest.importorskip("onnxruntime")
    faces = run.parent / "data" / "faces.bin"
    command("export", run, tmp_path / "model.onnx")
    ours, exported = (
        command("eval", model, faces, "--json")["faces"] for model in (run, tmp_path / "model.onnx")
    )
    for key in ("accuracy", "threshold", "auc", "xnorm", "spread"):
        assert exported[key] == pytest.approx(ours[key], rel=1e-3)
    assert exported["step"] == 5
    rescale = ("export", tmp_path / "model.onnx", tmp_path / "b.onnx", "--input-mean", 0)
    assert "records the scaling" in command(*rescale, "--input-std", 255, status=2)
    assert "has none" in command("eval", tmp_path / "model.onnx", faces.parent / "val", status=2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["facse"], "Did you mean 'faces'"),
        (["--far", "2"], "between 0 and 1"),
        (["--folds", "30"], "too few for 30 folds"),
        (["--plot", "roc.txt"], ".png"),
        (["--device", "tpu"], "tpu"),
    ],
)
def test_a_mistake_is_one_message(run, command, arguments, message):
    assert message in command("eval", run, *arguments, status=2)


def test_no_training_settings_are_built(run, command, monkeypatch):
    monkeypatch.setattr(Settings, "_problems", lambda _: pytest.fail("Settings were built"))
    with pytest.raises(pytest.fail.Exception):
        Settings()
    assert command("eval", run, "faces", "val", "--json").keys() == {"faces", "val"}


def test_a_config_of_a_later_format_is_not_read(run, command, tmp_path, warnings_logged):
    shutil.copy(run / "model.safetensors", tmp_path)
    data = run.parent / "data"
    later = {"val_targets": ["faces"], "val_dataset_dir": str(data), "ofrecord_path": None}
    (tmp_path / "config.json").write_text(json.dumps({"format_version": 99, **later}))
    assert "format_version 99" in command("eval", tmp_path, status=2)
    assert "no set at faces" in command("eval", tmp_path, "faces", status=2)
    assert command("eval", tmp_path, data / "faces.bin", "--json")["faces"]["auc"] == 1
    assert "format_version 99" in warnings_logged()


def test_a_head_from_another_step_than_the_model_is_refused(run, command, tmp_path):
    copy = shutil.copytree(run, tmp_path / "run")
    later = {key: array + 1 for key, array in trained_weights(SPEC).items()}
    save_model(copy / "model.safetensors", SPEC, later, step=6)
    assert "another step" in command("eval", copy, run.parent / "data" / "val", status=2)


@pytest.mark.slow
def test_two_ranks_score_and_fail_a_gate_as_one_does(run, command, program):
    gate = "--against", run, "--tolerance", 0.1
    arguments = "eval", run, "faces", "val", *gate, "--device", "cpu", "--json"
    one = command(*arguments, status=1)
    two = json.loads(program(*arguments, "--devices", 2, status=1).stdout)
    assert all(two[name]["gate"]["more_people"] for name in two)
    assert [two[name]["gate"] for name in two] == [one[name]["gate"] for name in two]
    assert [two[name]["checksum"] for name in two] == [one[name]["checksum"] for name in two]
    for name, key in [
        ("faces", "accuracy"),
        ("faces", "xnorm"),
        ("val", "top1"),
        ("val", "spread"),
    ]:
        assert two[name][key] == pytest.approx(one[name][key], rel=1e-4)


def test_the_sets_of_a_run_on_a_rec_file_lie_beside_that_file(run, command, tmp_path):
    settings = Settings(ofrecord_path=str(run.parent / "data/train.rec"), val_targets=("faces",))
    (tmp_path / "config.json").write_text(settings.model_dump_json())
    shutil.copy(run / "model.safetensors", tmp_path)
    assert command("eval", tmp_path, "--json")["faces"]["auc"] == 1


@pytest.mark.parametrize(
    "words",
    [
        "export {run} {out}.safetensors",
        "export {run} {out}.pt",
        "export {run} --format oneflow {out}",
        "embed {run} {run}/../data/val {out}.npy",
        "eval {run} --plot {out}.png",
    ],
)
def test_a_result_that_does_not_fit_is_named_and_leaves_nothing(
    run, command, tmp_path, monkeypatch, words
):
    if words.endswith(".pt"):  # arcface_torch has no network this small.
        monkeypatch.setitem(_WRITERS, "arcface_torch", lambda to, _, w: write_torch_weights(to, w))
    arguments = [word.format(run=run, out=tmp_path / "out") for word in words.split()]
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (500, limits[1]))
    try:
        message = command(*arguments, status=2)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert f"error: {arguments[-1]} could not be written: File too large. Make room" in message
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("suffix", "step"), [("", 9), (":best", 5)])
def test_each_command_takes_the_latest_or_the_best_step_and_says_which(
    run, command, tmp_path, suffix, step
):
    copy = shutil.copytree(run, tmp_path / "run")
    best, latest = (run_files.checkpoint_folder(copy, step) for step in (5, 9))
    manifest = checkpoint.read_manifest(best)
    checkpoint.write_manifest(best, manifest.model_copy(update={"score": 0.9}))
    backbone = shutil.copytree(best, latest) / checkpoint.BACKBONE
    save_model(backbone, SPEC, {key: array * 2 for key, array in trained_weights(SPEC).items()})
    files = manifest.files | {backbone.name: checkpoint.FileRecord.of(backbone.read_bytes())}
    later = {"step": 9, "score": 0.8, "files": files}
    checkpoint.write_manifest(latest, manifest.model_copy(update=later))

    model, val, out = f"{copy}{suffix}", run.parent / "data" / "val", tmp_path / "out.safetensors"
    assert command("eval", model, val, "--json")["val"]["step"] == step
    assert command("embed", model, val, tmp_path / "out.npy", "--json")["step"] == step
    assert f"step {step}" in command("export", model, out)
    assert f"step {step}" in command("embed", out, val, tmp_path / "again.npy")
    assert f"step {step}" in command("eval", out, val.parent / "faces.bin")
    assert (tmp_path / "out.npy").read_bytes() == (tmp_path / "again.npy").read_bytes()
    source = run_files.checkpoint_folder(copy, step) / checkpoint.BACKBONE
    np.testing.assert_equal(safetensors.numpy.load_file(out), safetensors.numpy.load_file(source))


def test_top_1_is_refused_where_a_label_has_gone_to_someone_else(run, command, tmp_path):
    copy = shutil.copytree(run.parent, tmp_path / "copy")
    for folder in ("run", "data"):
        write_name_map(
            copy / folder / "classes.csv", [(k, f"person {k}", "", 1) for k in range(12)]
        )
    arguments = "eval", copy / "run", copy / "data" / "val"
    assert command(*arguments, "--json")["val"]["top1"] == 1
    shifted = [(k, f"person {k + (k >= 3)}", "", 1) for k in range(12)]
    write_name_map(copy / "data" / "classes.csv", shifted)
    assert "label 3 is 'person 3'" in command(*arguments, status=2)


@pytest.mark.parametrize("names", [None, "{}", "person {}"])
@pytest.mark.parametrize("alone", [False, True])
def test_top_1_on_another_datasets_numbers_needs_the_users_word(
    run, command, tmp_path, names, alone
):
    other = shutil.copytree(run.parent / "data", tmp_path / "other")
    shutil.rmtree(other / "train")
    if not alone:
        shutil.copytree(other / "val", other / "train")
    if names:  # The run has no names to compare these with.
        write_name_map(other / "classes.csv", [(k, names.format(k), "", 1) for k in range(12)])
    assert "add --same-labels" in command("eval", run, other / "val", status=2)
    assert command("eval", run, other / "val", "--same-labels", "--json")["val"]["top1"] == 1


def test_a_runs_own_set_needs_no_option_until_its_dataset_is_replaced(run, command, tmp_path):
    copy = shutil.copytree(run.parent, tmp_path / "copy")
    settings = Settings(ofrecord_path=str(copy / "data"), val_targets=("val",))
    (copy / "run" / "config.json").write_text(settings.model_dump_json())
    shutil.rmtree(copy / "data" / "train")
    assert command("eval", copy / "run", "--json")["val"]["top1"] == 1
    shutil.copytree(copy / "data" / "val", copy / "data" / "train")
    assert "add --same-labels" in command("eval", copy / "run", status=2)


@pytest.mark.parametrize(("other", "named"), [("data/faces.bin", []), ("faces.bin", ["faces"])])
def test_a_name_that_could_be_two_sets_is_refused(
    run, command, tmp_path, monkeypatch, other, named
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").mkdir()
    assert command("eval", run, *named, "--json")["faces"]["pairs"] == 20
    image = encode(np.zeros((16, 16, 3), np.uint8))
    write_bin(tmp_path / other, [image] * 60, np.arange(30) % 2 == 0)
    message = command("eval", run, *named, status=2)
    assert str(tmp_path / other) in message
    assert str(run.parent / "data/faces.bin") in message
    assert command("eval", run, f"./{other}", "--json")["faces"]["pairs"] == 30


@pytest.mark.parametrize("url", ["s3://bucket/out", "https://user:secret@host.invalid/out"])
@pytest.mark.parametrize(
    "words",
    [
        "export {run} {url}.safetensors",
        "export {run} {url} --format oneflow",
        "embed {run} {run}/../data/val {url}.npy",
        "eval {run} --plot {url}.png",
        "eval {run} --scores {url}.csv",
        "eval {run} --report {url}.html",
    ],
)
def test_a_url_is_no_destination(run, command, tmp_path, monkeypatch, words, url):
    monkeypatch.chdir(tmp_path)
    message = command(*words.format(run=run, url=url).split(), status=2)
    assert "is a URL" in message
    assert "secret" not in message
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "words",
    [
        "embed run x.names.txt x.npy",
        "embed run link.txt x.npy",
        "embed run people x.npy --landmarks x.names.txt",
        "export run run/model.safetensors",
        "export run:best run/checkpoints/step-5/backbone.safetensors",
        "eval run people --plot people/p0/0.png",
        "eval run x.names.txt --plot people/p1/1.png",
        "eval run people --gallery x.names.txt --scores g.csv --threshold 0 --groups g.csv",
        "eval run faces data/val --scores data/classes.csv",
        "eval run faces --scores run/classes.csv",
    ],
)
def test_no_command_writes_over_its_own_input(run, command, tmp_path, monkeypatch, words):
    monkeypatch.chdir(root := shutil.copytree(run.parent, tmp_path / "copy"))
    best = run_files.checkpoint_folder(root / "run", 5)
    scored = checkpoint.read_manifest(best).model_copy(update={"score": 0.9})
    checkpoint.write_manifest(best, scored)
    names = [f"people/p{k // 2}/{k % 2}.png" for k in range(4)]
    for shade, name in enumerate(names):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (16, 16), 60 * shade).save(name)
    (root / "x.names.txt").write_text("".join(f"{name} {name[8]}\n" for name in names))
    (root / "link.txt").symlink_to("x.names.txt")
    (root / "g.csv").write_text("person,site\np0,north\n")
    for folder in ("run", "data"):
        write_name_map(root / folder / "classes.csv", [(k, f"p{k}", "", 1) for k in range(12)])
    before = {path: path.read_bytes() for path in root.rglob("[!.]*") if path.is_file()}
    assert "would replace the input" in command(*words.split(), "--overwrite", status=2)
    assert {path: path.read_bytes() for path in before} == before


@pytest.mark.parametrize(
    "words", ["embed {run} photos out.npy", "eval {run} photos", "eval {run} pairs.csv --folds 2"]
)
def test_whole_photos_are_refused_unless_they_are_meant(run, command, tmp_path, monkeypatch, words):
    monkeypatch.chdir(tmp_path)
    for k in range(4):
        (tmp_path / f"photos/p{k // 2}").mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (60 + 20 * k, 90), 60 * k).save(f"photos/p{k // 2}/{k}.png")
    pairs = [(0, 1), (0, 2), (2, 3), (1, 3)]
    lines = (
        f"photos/p{a // 2}/{a}.png,photos/p{b // 2}/{b}.png,{int(b == a + 1)}" for a, b in pairs
    )
    (tmp_path / "pairs.csv").write_text("\n".join(lines))
    arguments = words.format(run=run).split()
    assert "--whole-images" in command(*arguments, status=2)
    assert "Choose one" in command(*arguments, "--whole-images", "--detector", "d", status=2)
    command(*arguments, "--whole-images")


def test_two_runs_are_compared_by_top_1(run, command):
    against = command("eval", run, "val", "--against", run, "--json")["val"]["against"]
    assert (against["figure"], against["verdict"]) == ("top1", "cannot tell")
    assert (against["figures"]["top1"]["value"], against["figures"]["top1"]["difference"]) == (1, 0)
