"""What version 0.1.0 (commit 8315770) released keeps working. Additions pass; removals fail.

`expected/` holds what that commit answered to these very tests, so never record it again. Only the
command line and public names are used here. That commit also wrote `artefacts/`, from its demo's
drawn faces, four of each of 13 people in `faces` and of 6 in `others`:

    convert faces data --image-size 32 --num-parts 2 --split 0.75,0.25 --split-by image
    pairs others data/unseen.bin --count 40 --image-size 32
    train recipe.py device_num_per_node=2 max_steps=6 output=run
    export run model.onnx --network drawn_backbone:build

The run's log, report and earlier checkpoint were then deleted.
"""

import inspect
import json
import logging
import os
import shutil
from functools import cache
from importlib.util import find_spec
from itertools import combinations
from pathlib import Path
from pkgutil import resolve_name

import pytest
import torch
from safetensors.numpy import load_file
from typer.main import get_command

import oneflow_face
from oneflow_face.cli.app import app, main

HERE = Path(__file__).parent
NETWORK = "drawn_backbone:build"
BENCH = "bench recipe.py --steps 1 --warm-up 1"


@cache
def expected(topic):
    return json.loads((HERE / "expected" / f"{topic}.json").read_text())


def assert_holds(now, then, where):
    """Mappings may have gained keys, and the floats of values.json may differ as CPUs do."""
    if isinstance(then, dict):
        for key in then:
            assert key in now, f"{where} has lost {key}"
            assert_holds(now[key], then[key], f"{where}: {key}")
    elif isinstance(then, list):
        assert len(now) == len(then), where
        for index, pair in enumerate(zip(now, then, strict=True)):
            assert_holds(*pair, f"{where}[{index}]")
    elif isinstance(then, float) and where.startswith("values"):
        assert now == pytest.approx(then, rel=1e-3, abs=1e-4), where
    else:
        assert now == then, where


def assert_as_released(topic, name, now):
    assert_holds(now, expected(topic)[name], f"{topic}: {name}")


def fields(value):
    """JSON with types in place of values, which may depend on the machine."""
    if isinstance(value, dict):
        return {key: fields(item) for key, item in value.items()}
    if isinstance(value, list):
        return [fields(item) for item in value[:1]]
    return {bool: "switch", int: "number", float: "number", str: "text"}.get(type(value))


def read_json(path):
    return json.loads(Path(path).read_text())


@pytest.fixture(autouse=True)
def in_a_copy_of_the_artefacts(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(HERE / "artefacts", tmp_path / "copy"))


@pytest.fixture
def call(capsys, monkeypatch):
    """Run a command in this process, and leave logging as it was."""
    logger = logging.getLogger("oneflow_face")
    monkeypatch.setattr(logger, "handlers", [])
    monkeypatch.setattr(logger, "propagate", logger.propagate)
    level = logger.level

    def run(line):
        with pytest.raises(SystemExit) as end:
            main(line.split())
        return end.value.code, capsys.readouterr()

    yield run
    logger.setLevel(level)


@pytest.fixture
def command(call):
    """The JSON of a command that succeeds."""

    def run(line):
        status, printed = call(f"{line} --json")
        assert not status, f"{line}: {printed.err}"
        return json.loads(printed.out)

    return run


# The command line


def usage(parameter):
    if parameter.required:
        return {"required": True, "many": parameter.nargs != 1}
    return {
        "default": json.loads(json.dumps(parameter.default, default=str)),
        "many": parameter.nargs != 1 or parameter.multiple,
        "switch": getattr(parameter, "is_flag", False),
    }


@pytest.mark.parametrize("name", expected("commands"))
def test_a_command_keeps_its_arguments_flags_and_defaults(name):
    """But for `embed --max-bad-images`, whose default of 100 gave way to `--max-missing`."""
    program = get_command(app)
    now, position = {}, 0
    for parameter in (program if name == "oneflow-face" else program.commands[name]).params:
        if parameter.param_type_name == "argument":
            position += 1
            now[f"argument {position}"] = usage(parameter)
        else:
            now |= dict.fromkeys(parameter.opts, usage(parameter))
            now |= dict.fromkeys(parameter.secondary_opts, usage(parameter) | {"negates": True})
    assert_as_released("commands", name, now)
    added = now.keys() - expected("commands")[name].keys()
    assert not [key for key in added if now[key].get("required")]


@pytest.mark.parametrize(
    ("line", "choices"),
    [
        ("convert absent out --to", "ofrecord rec folders"),
        ("convert absent out --split 0.5,0.5 --split-by", "identity image"),
        ("bench absent --only", "head data"),
        ("eval absent --device", "auto cpu"),
        ("embed absent data out.npy --device", "auto cpu"),
        ("export absent out --format", "onnx arcface_torch oneflow safetensors"),
    ],
)
def test_a_released_choice_gets_as_far_as_opening_the_input(call, line, choices):
    for choice in choices.split():
        status, printed = call(f"{line} {choice}")
        assert status == 2
        assert "absent" in printed.err


def test_the_package_runs_as_a_program(program):
    assert program("--version").stdout.strip() == oneflow_face.__version__
    assert "Usage:" in program("-h").stdout


# Settings


@pytest.fixture
def resolved(command):
    """A config's settings, from the ssh command that a dry run prints. Nothing is started."""

    def resolve(words):
        config, _, overrides = words.partition(" ")
        nodes = "num_nodes=2 node_ips=127.0.0.1,127.0.0.2"
        line = command(f"train {config} {nodes} {overrides} --dry-run")["commands"][0]
        return json.JSONDecoder().raw_decode(line.partition('"settings": ')[2])[0]

    Path("empty.py").write_text("config = {}\n")
    return resolve


def test_every_key_keeps_its_default(resolved):
    """But for `cuda_graphs`, `forward_env` and `max_bad_images`, whose defaults were improved."""
    assert_as_released("settings", "defaults", resolved("empty.py"))


def test_every_key_alias_and_choice_keeps_its_meaning(resolved):
    for words, changes in expected("keys").items():
        then = expected("settings")["defaults"] | changes
        assert_holds(resolved(f"empty.py {words}"), then, words)


@pytest.mark.parametrize("preset", expected("presets"))
def test_a_preset_keeps_its_settings(resolved, preset):
    """But for `small_faces` and `small_faces_long`, which were given better recipes."""
    then = expected("settings")["defaults"] | expected("presets")[preset]
    assert_holds(resolved(preset), then, preset)


@pytest.mark.parametrize("preset", ["small_faces", "small_faces_long"])
def test_a_rebuilt_preset_keeps_its_name_its_ranks_and_its_validation_set(resolved, preset):
    then = {"device_num_per_node": 2, "val_targets": ["lfw_dev"]}
    assert_holds(resolved(preset), then, preset)


@pytest.mark.slow
def test_every_network_keeps_its_name(command):
    names = """r18 r34 r50 r100 r200 y1 mbf mbf_large inception_v3 vit_t vit_t_dp005_mask0 vit_s
        vit_s_dp005_mask_0 vit_b vit_b_dp005_mask_005 vit_l_dp005_mask_005 vit_h"""
    for name in names.split():
        assert command(f"plan speed network={name} device=cpu")["complete"], name


# Python


@pytest.mark.parametrize("name", expected("signatures"))
def test_a_call_that_was_valid_stays_valid(name):
    now, position = {}, 0
    for parameter in inspect.signature(resolve_name(name)).parameters.values():
        if parameter.kind is parameter.VAR_KEYWORD:
            now["**"] = {}
        elif parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            facts = now[parameter.name] = {}
            if parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
                facts["position"] = position = position + 1
            if parameter.default is not parameter.empty:
                facts["default"] = repr(parameter.default)
    assert_as_released("signatures", name, now)
    added = now.keys() - expected("signatures")[name].keys() - {"**"}
    assert all("default" in now[key] for key in added)


def test_the_public_names_stay():
    names = {"FaceModel", "JobError", "PartialFC", "UserError", "load_model", "train"}
    assert names <= set(oneflow_face.__all__)
    assert issubclass(oneflow_face.JobError, Exception)
    assert find_spec("oneflow_face.config.reference")
    with pytest.raises(oneflow_face.UserError):
        oneflow_face.load_model("missing")


def test_partial_fc_takes_the_same_steps():
    head = oneflow_face.PartialFC(7, 4, 3, sample_rate=0.6, scale=8)
    embeddings = torch.arange(12.0).cos().reshape(3, 4).requires_grad_()
    for _ in range(2):
        loss = head(embeddings, torch.tensor([0, 5, 2]))
        loss.backward()
        head.step(0.1)
    now = {name: value.tolist() for name, value in head.state_dict().items()}
    now |= {"classes": list(head.classes), "loss": loss.item(), "grad": embeddings.grad.tolist()}
    assert_as_released("values", "PartialFC", now)


# JSON fields


@pytest.mark.parametrize(
    "line",
    [
        "convert data again --split 0.7,0.3 --image-size 32",
        "pairs data pairs.bin --count 20 --image-size 32",
        "stage data staged",
        "plan recipe.py --memory 1MiB",
        "train recipe.py --dry-run",
        f"{BENCH} --dry-run",
        f"{BENCH} --baseline",
        "eval model.onnx data/unseen.bin",
        "embed model.onnx data embeddings.npy",
        f"export run again.safetensors --network {NETWORK}",
        *(
            pytest.param(line, marks=pytest.mark.slow)
            for line in (
                f"export run again.onnx --network {NETWORK}",
                f"{BENCH} --only data",
                f"{BENCH} --only head",
                f"{BENCH} --only head --baseline --sweep 100 --heads split",
                "demo total_steps=1",
            )
        ),
    ],
)
def test_a_command_keeps_its_json_fields(command, line):
    assert_as_released("fields", line, fields(command(line)))


def test_ijb_keeps_its_json_fields(command):
    command("convert data people --to folders")
    Path("ijb/meta").mkdir(parents=True)
    Path("people").rename("ijb/loose_crop")
    faces = sorted(Path("ijb/loose_crop").glob("*/*.jpg"))[:9]
    names = [face.relative_to("ijb/loose_crop") for face in faces]
    tables = {
        "name_5pts_score": [f"{name} 11 15 21 15 16 20 12 26 20 26 1" for name in names],
        "face_tid_mid": [f"{name} {row} {row}" for row, name in enumerate(names)],
        "template_pair_label": [
            f"{a} {b} {int(a // 3 == b // 3)}" for a, b in combinations(range(9), 2)
        ],
    }
    for name, lines in tables.items():
        Path(f"ijb/meta/ijbc_{name}.txt").write_text("\n".join(lines) + "\n")
    assert_as_released("fields", "eval ijb", fields(command("eval model.onnx ijb --far 0.1")))


# What the release wrote


@pytest.mark.parametrize(
    "line",
    [
        "inspect data --verify",
        "inspect data/val --verify",
        "inspect data/unseen.bin --verify",
        "inspect run --verify",
        "inspect run/checkpoints/step-6 --verify",
        "inspect run/model.safetensors --verify",
        f"eval run --network {NETWORK}",
        "eval model.onnx data/unseen.bin",
    ],
)
def test_an_artefact_gives_the_same_figures(command, line):
    assert_as_released("values", line, command(line))


def test_the_index_is_used_as_it_is(command):
    index = Path("data/train/.part-00000.index")
    written = index.read_bytes()
    # git keeps no modification times, and the index checks its parts'.
    for name, _, time in json.loads(written.split(b"\n")[1])["parts"]:
        os.utime(index.with_name(name), ns=(time, time))
    assert command("plan recipe.py")["num_classes"] == 13
    assert index.read_bytes() == written


def test_the_run_config_gives_the_same_settings(resolved):
    then = read_json("run/config.json")
    for key in ("format_version", "num_nodes", "node_ips"):
        del then[key]
    assert_holds(resolved("run/config.json"), then, "config.json")


@pytest.mark.parametrize(
    "path", ["run", "run/checkpoints/step-6", "run/model.safetensors", "model.onnx"]
)
def test_a_model_gives_the_same_embeddings(path):
    is_onnx = path.endswith(".onnx")
    model = oneflow_face.load_model(path, network=None if is_onnx else NETWORK, device="cpu")
    embeddings, names = model.embed_folder("data/val")
    assert isinstance(model, oneflow_face.FaceModel)
    assert (model.image_size, model.embedding_size) == (32, 8)
    assert is_onnx or model.class_names[12] == "person12"
    assert_as_released("values", "embeddings", dict(zip(names, embeddings.tolist(), strict=True)))


def test_the_checkpoint_resumes_to_the_same_end(command):
    result = command("train run/config.json resume=True")
    assert_as_released("values", "train", result)

    lines = [json.loads(line) for line in Path("run/metrics.jsonl").read_text().splitlines()]
    metrics = {f"{line.get('set', 'train')} {line['step']}": line for line in lines}
    assert_as_released("fields", "metrics.jsonl", fields(metrics["train 12"]))
    for line in lines:
        line.update(images_per_s=None, data_wait=None)
    assert_as_released("values", "metrics.jsonl", metrics)

    last = Path("run/checkpoints/step-12")
    pieces = sorted(last.glob("head-*"), key=lambda path: int(path.name.split("-")[1]))
    centres = [row for piece in pieces for row in load_file(piece)["centres"].tolist()]
    assert_as_released("values", "centres", centres)
    manifest = read_json(last / "manifest.json")
    before = read_json(HERE / "artefacts/run/checkpoints/step-6/manifest.json")
    assert before.keys() <= manifest.keys()
    assert before["fingerprint"] == manifest["fingerprint"]


def test_python_resumes_the_checkpoint_on_one_rank():
    """That release halved the global batch here, and the upgrade step is to ask for that."""
    result = oneflow_face.train(
        "recipe.py", resume="run/checkpoints/step-6", output="alone", global_batch_size=4
    )
    assert_as_released("values", "oneflow_face.train", result)
    assert_as_released("settings", "config.json", read_json("alone/config.json"))
