"""Each case is a base.py, a file and a command line, then the result and the keys named as idle."""

from pathlib import Path

import pytest

from oneflow_face.config.load import load_settings
from oneflow_face.errors import UserError

SAMPLED = {"sample_rate": 0.1, "partial_fc": True, "model_parallel": True}
UNSAMPLED = {"sample_rate": 1, "partial_fc": False}
TRACE = {"nvprof_start_batch": 3, "nvprof_stop_batch": 5}


def loss(name, *numbers):
    keys = ("loss", "loss_s", "loss_m1", "loss_m2", "loss_m3")
    return dict(zip(keys, (name, *numbers), strict=True))


def trace(start, stop, unit="step"):
    return {"profile_start": start, "profile_stop": stop, "profile_unit": unit}


CASES = [
    ({"partial_fc": 0}, {"sample_rate": 0.1}, "", SAMPLED, ""),
    ({}, {"partial_fc": 0, "sample_rate": 1}, "sample_rate=0.1", SAMPLED, ""),
    ({}, {"partial_fc": 0, "sample_rate": 0.1}, "", UNSAMPLED, "sample_rate"),
    ({}, {"sample_rate": 0.1}, "partial_fc=0", UNSAMPLED, "sample_rate"),
    ({}, {}, "partial_fc=1", UNSAMPLED, "partial_fc"),
    ({}, {"model_parallel": 0}, "sample_rate=0.1", SAMPLED, "model_parallel"),
    ({}, {"sample_rate": 0.1}, "model_parallel=0", UNSAMPLED, "sample_rate"),
    ({}, {"fp16": True}, "precision=fp32", {"precision": "fp32", "fp16": None}, "fp16"),
    ({}, {"precision": "bf16"}, "use_fp16=0", {"precision": "fp32"}, ""),
    ({"precision": "fp32"}, {"fp16": True}, "", {"precision": "auto"}, ""),
    ({}, {}, "margin_list=1,0.3,0.2", loss("combined", 64, 1, 0.3, 0.2), ""),
    ({"loss": "arcface"}, {"margin_list": (1, 0, 0.35)}, "", loss("cosface", 64, 1, 0, 0.35), ""),
    ({}, {"loss": "cosface"}, "loss_s=30", loss("cosface", 30, 1, 0, 0.4), ""),
    ({}, {"loss_m2": 0.3}, "loss=cosface", loss("cosface", 64, 1, 0, 0.4), "loss_m2"),
    ({}, {"margin_list": (1, 0.5, 0)}, "loss=softmax", loss("softmax", 1, 1, 0, 0), "margin_list"),
    ({}, {"total_steps": 9}, "num_epoch=2", {"total_steps": None, "num_epoch": 2}, ""),
    ({}, {"total_steps": 9, "num_epoch": 2}, "", {"total_steps": 9}, "num_epoch"),
    ({}, {"lr_steps": [9]}, "decay_epoch=2", {"lr_steps": (), "decay_epoch": (2,)}, ""),
    ({}, {"decay_epoch": [2]}, "lr_steps=[]", {"lr_steps": (), "decay_epoch": ()}, ""),
    ({}, {"val_every": 9, "val_targets": ["lfw"]}, "val_every_epochs=2", {"val_every": None}, ""),
    ({"checkpoint_every": 9}, {"checkpoint_every_epochs": 2}, "", {"checkpoint_every": None}, ""),
    ({}, {"decay_epoch": [2]}, "lr_schedule=cosine", {"decay_epoch": ()}, "decay_epoch"),
    ({}, {}, "lr_power=2", {"lr_schedule": "step"}, "lr_power"),
    ({}, {"lr_steps": [1, 2], "scales": [0.1, 0.01]}, "lr_steps=5", {"scales": ()}, ""),
    ({}, {"lr_steps": [1], "scales": [1, 0.5]}, "decay_epoch=5", {"scales": (1, 0.5)}, ""),
    (
        {"eval_ofrecord_path": "a"},
        {"val_dataset_dir": "b"},
        "",
        {"val_dataset_dir": "a"},
        "val_dataset_dir",
    ),
    ({}, {"eval_ofrecord_path": "a"}, "val_dataset_dir=b", {"val_dataset_dir": "b"}, ""),
    ({"use_synthetic_data": False}, {"rec": "synthetic"}, "", {"use_synthetic_data": True}, ""),
    ({}, {"rec": "synthetic"}, "synthetic=0", {"use_synthetic_data": False}, ""),
    ({}, {"output": None}, "ofrecord_path=/d/my/train", {"output": "runs/r50-arcface-my"}, ""),
    ({}, {"output": "a"}, "models_root=m", {"output": "m/r50-arcface"}, ""),
    ({}, {"model_load_dir": ""}, "", {"model_load_dir": None}, ""),
    ({"fc_type": "FC"}, {"network": "mbf"}, "", {"fc_type": None}, "fc_type"),
    ({}, {"nvprof_on": True, **TRACE}, "nvprof_stop_epoch=-1", trace(3, 5), ""),
    ({}, TRACE, "nvprof_on=0", trace(None, None), "nvprof_start_batch nvprof_stop_batch"),
    ({}, {}, "--nvprof_on", trace(11, 20), ""),
    ({}, {}, "nvprof_start_epoch=2 nvprof_stop_epoch=3", trace(2, 3, "epoch"), ""),
    ({}, {"rec": "a"}, "", {"ofrecord_path": "a"}, ""),
    ({"ofrecord_path": None}, {"rec": "a"}, "", {"ofrecord_path": "a"}, ""),
    ({}, {"rec": "a", "ofrecord_path": "b"}, "", {"ofrecord_path": "b"}, "rec"),
    ({}, {"rec": "a"}, "ofrecord_path=b", {"ofrecord_path": "b"}, "rec"),
    ({}, {"ofrecord_path": "b"}, "rec=a", {"ofrecord_path": "a"}, ""),
    ({}, {"loss": "adaface"}, "loss_s=32", loss("adaface", 32, 1, 0, 0), ""),
    ({}, {"loss_m2": 0.3}, "loss=adaface", loss("adaface", 64, 1, 0, 0), "loss_m2"),
    ({}, {"adaface_m": 0.3, "adaface_h": 0}, "", {"loss": "arcface"}, "adaface_m adaface_h"),
    ({}, {"num_subcenters": 3}, "", {"sub_centres": 3}, ""),
    ({}, {"sub_centers": 3}, "loss=softmax", {"sub_centres": 1}, "sub_centers"),
    ({}, {"margin_warmup_epoch": 1}, "loss=nsoftmax", {}, "margin_warmup_epoch"),
    ({}, {"loss": "cosface"}, "margin_gradient=straight", {}, "margin_gradient"),
    ({}, {"adam_eps": 1e-6}, "", {"optimizer": "sgd"}, "adam_eps"),
    ({}, {"optimiser": "adamw", "adam_eps": 1e-6}, "momentum=0.8", {"momentum": 0.8}, ""),
    ({}, {"weight_decay_mode": "l2"}, "optimizer=adamw", {}, "weight_decay_mode"),
    ({}, {"muon_lr": 0.01}, "", {"optimizer": "sgd"}, "muon_lr"),
    ({}, {"optimizer": "muon", "muon_lr": 0.01}, "optimizer=adamw", {}, "muon_lr"),
    ({}, {"muon_lr": 0.01, "adam_eps": 1e-6}, "optimizer=muon", {"muon_lr": 0.01}, ""),
    ({}, {"weight_decay_mode": "l2"}, "optimizer=muon", {}, "weight_decay_mode"),
    ({}, {"muon_weight_decay": 0.2}, "", {}, "muon_weight_decay"),
    ({}, {}, "optimizer=muon", {"lr": 0.004}, ""),
    ({"lr": 0.1}, {"optimizer": "muon"}, "", {"lr": 0.004}, "lr"),
    ({"lr": 0.1}, {}, "optimizer=muon lr=0.1", {"lr": 0.1}, ""),
    ({}, {"optimizer": "adamw", "lr": 0.001}, "optimizer=muon", {"lr": 0.001}, ""),
    ({}, {"head_lr": 0.4}, "optimizer=muon", {"head_lr": None}, "head_lr"),
    ({}, {"head_lr": 0.4, "head_optimizer": "plain"}, "optimizer=muon", {"head_lr": 0.4}, ""),
    ({}, {"lr_reference_batch": 512}, "optimizer=muon", {}, "lr_reference_batch"),
    ({}, {"optimizer": "muon", "lr": 0.002}, "optimizer=sgd", {"lr": 0.1}, "lr"),
    ({}, {"optimizer": "muon", "weight_decay": 0.1}, "optimizer=sgd", {}, "weight_decay"),
    ({}, {"optimizer": "muon"}, "lr=0.001 muon_lr=0.02", {"lr": 0.001}, ""),
    ({}, {"class_balance": 1}, "use_synthetic_data=1 shuffle=0", {}, "class_balance"),
    ({}, {"source_weights": [3, 1]}, "", {"source_weights": (3, 1)}, ""),
    ({}, {"source_weights": {"a": 3, "b": 1}}, "", {"source_weights": ("a:3", "b:1")}, ""),
    ({}, {"source_weights": [3, 1]}, "source_weights=", {"source_weights": ()}, ""),
    ({}, {"sync_bn": True}, "--freeze_bn", {}, "sync_bn"),
    ({}, {"aug_level": 3, "aug_strength": 1}, "aug_level=0", {}, "aug_strength"),
    ({}, {"fc_type": "E"}, "network=vit_t", {"fc_type": None}, "fc_type"),
    ({}, {"gradient_acc": 4}, "train_batch_size=64", {"batch_size": 16, "global_batch": 64}, ""),
]


@pytest.mark.parametrize(("base", "file", "words", "expected", "idle"), CASES)
def test_the_higher_level_wins_and_the_loser_is_named(
    flat, caplog, base, file, words, expected, idle
):
    flat("base", **base)
    settings = load_settings(flat(**file), words.split())
    assert {key: getattr(settings, key) for key in expected} == expected
    lines = [line for message in caplog.messages for line in message.splitlines()[1:]]
    named = [key for line in lines for key in line.strip().split(":")[0].split(", ")]
    assert named == idle.split()


@pytest.mark.parametrize(
    ("file", "words", "message"),
    [
        ({"sample_rate": 0.1, "model_parallel": 0}, "", "needs a split head"),
        ({"class_balance": 0.5}, "shuffle=False", "class_balance draws .* shuffle is off"),
        ({"shuffle_run": 256}, "source_weights=1,1", "source_weights draws .* shuffle_run=1"),
        ({}, "source_weights=1,-1", "holds -1.0. Give weights of 0 or more"),
        ({}, "source_weights=a:1,b:nan", "holds 'b:nan'"),
        ({}, "source_weights=a,b", "holds 'a'"),
        ({}, "source_weights=1,b:2", "Name all or none"),
        ({}, "source_weights=0,0", "all 0"),
        ({"loss": "softmax"}, "loss_m2=0.5", "no scale or margin"),
        ({"loss": "adaface"}, "margin_list=1,0.5,0", "with adaface_m"),
        ({"loss": "softmax"}, "sub_centres=3", "sub_centres works on cosines"),
        ({"loss": "softmax", "interclass_filtering_threshold": 0.4}, "", "works on cosines"),
        ({"loss": "softmax", "loss_s": 30}, "", r"loss_s \(.*line 4\)"),
        ({"lr_steps": [1, 2], "scales": [0.5, 0.2]}, "lr_steps=5", "Set scales as well"),
        ({"wd": 0.1, "weight_decay": 0.2}, "", "one setting, with two values"),
        ({"dataset": "emore"}, "--dataset webface", "already chosen"),
        ({"device_num_per_node": 3}, "train_batch_size=64", "multiple of 3"),
        (TRACE | {"nvprof_start_epoch": 4}, "", "two units"),
    ],
)
def test_contradictions_are_refused(flat, file, words, message):
    with pytest.raises(UserError, match=message):
        load_settings(flat(**file), words.split())


@pytest.mark.parametrize("word", ["val_every=5", "stage_dir=/dev/shm", "ssh_user=me"])
def test_a_key_that_this_job_has_no_use_for_is_named(word, caplog):
    load_settings("speed", [word])
    assert word.partition("=")[0] in caplog.text


def test_cuda_graphs_with_activation_checkpointing_is_refused():
    with pytest.raises(UserError, match="Turn one off"):
        load_settings("speed", ["cuda_graphs=1", "activation_checkpointing=1"])


@pytest.mark.parametrize(
    ("words", "value"),
    [
        ([], "auto"),
        (["cuda_graphs=Auto", "activation_checkpointing=1"], "auto"),
        (["--cuda_graphs", "auto"], "auto"),
        (["--cuda_graphs"], True),
        (["cuda_graphs=off"], False),
    ],
)
def test_cuda_graphs_is_a_switch_or_auto(words, value):
    assert load_settings("speed", words).cuda_graphs == value


@pytest.mark.parametrize("word", ["ofrecord_path=faces", "rec=faces"])
def test_a_dataset_is_not_passed_over_for_a_files_random_images(flat, word):
    with pytest.raises(UserError, match="Set use_synthetic_data=False"):
        load_settings(flat(synthetic=True), [word])
    assert load_settings(flat(synthetic=True), [word, "synthetic=False"]).ofrecord_path == "faces"
    assert load_settings(flat(synthetic=True), [word, "synthetic=True"]).use_synthetic_data


@pytest.mark.parametrize("key", ["stage_dir", "sacred_dir", "models_root"])
@pytest.mark.parametrize(
    "url", ["s3://bucket/run", "gs://b", "https://me:hunter2@host/run", Path("s3://bucket/run")]
)
def test_a_url_is_no_destination(flat, key, url):
    for config, overrides in ((flat(**{key: str(url)}), {}), ("base", {key: url})):
        with pytest.raises(UserError, match=f"^{key} .*is a URL") as refusal:
            load_settings(config, overrides)
        assert "hunter2" not in str(refusal.value)


@pytest.mark.parametrize("key", ["output", "ofrecord_path", "resume", "teacher", "val_targets"])
@pytest.mark.parametrize(
    "url",
    ["s3://key:hun/ter2@bucket/run", "https://host/a?token=hunter2", "https://hunter2@host/a"],
)
def test_a_url_with_a_secret_is_refused_and_not_shown(key, url):
    with pytest.raises(UserError, match=f"^{key} .*holds a password or a query") as refusal:
        load_settings("base", {key: url})
    assert "ter2" not in str(refusal.value)


@pytest.mark.parametrize("url", ["s3://bucket/run/", "S3://bucket/run", Path("s3://bucket/run")])
def test_an_output_url_has_one_spelling(url):
    assert load_settings("base", {"output": url}).output == "s3://bucket/run"


def test_a_run_in_a_local_folder_named_like_a_url_still_opens(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("s3:/bucket/checkpoints").mkdir(parents=True)
    Path("s3:/bucket/config.json").write_text('{"format_version": 1, "output": "s3://bucket"}')
    assert load_settings("./s3:/bucket/config.json").output == str(tmp_path / "s3:" / "bucket")


@pytest.mark.parametrize(("before", "now"), [("same", "rowwise"), ("rowwise", "plain")])
def test_a_head_lr_is_not_inherited_by_a_rule_of_another_scale(flat, before, now):
    file = flat(head_optimizer=before, head_lr=0.5)
    with pytest.raises(UserError, match=f"head_lr=0.5 was set for head_optimizer={before}"):
        load_settings(file, {"head_optimizer": now})
    assert load_settings(file, {"head_optimizer": before}).head_lr == 0.5
    for rate in (None, 0.5):
        assert load_settings(file, {"head_optimizer": now, "head_lr": rate}).head_lr == rate


def test_a_lower_lr_alone_cannot_leave_muons_matrices_at_their_full_rate():
    with pytest.raises(UserError, match=r"muon_lr=0\.05\. Set muon_lr as well"):
        load_settings("small_faces", ["lr=0.0004"])
    assert load_settings("small_faces", ["lr=0.004"]).muon_lr == 0.05
