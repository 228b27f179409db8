import pytest

from oneflow_face.config.load import load_settings
from oneflow_face.errors import UserError


def picked(settings, expected):
    return {key: getattr(settings, key) for key in expected}


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("", {"network": "r50", "net_blocks": None, "output": "m/big-mine-few", "loss_m2": 0.1}),
        ("", {"weight_decay_mode": "decoupled", "sample_rate": 1, "model_parallel": False}),
        ("", {"num_epoch": 3, "val_every_epochs": 2, "total_steps": None, "val_every": None}),
        ("--network y1", {"embedding_size": 128, "net_blocks": (1, 2, 3, 1)}),
        ("--loss softmax", {"loss": "softmax", "loss_m2": 0}),
        ("--dataset many", {"sample_rate": 0.1, "partial_fc": True}),
        ("--partial_fc", {"sample_rate": 0.1, "model_parallel": True}),
        ("--train_unit batch --train_iter 50", {"total_steps": 50, "val_every": 2}),
        ("--train_unit batch num_epoch=1", {"total_steps": None, "num_epoch": 1}),
        ("--device_num_per_node 2", {"batch_size": 16, "global_batch": 32}),
        ("--device_num_per_node 2 --train_batch_size 100", {"batch_size": 50}),
        ("--val_batch_size 20", {"val_batch_size": 5}),
        ("--val_batch_size_per_device 20", {"val_batch_size": 20}),
        ("--do_validation_while_train False", {"val_targets": ()}),
        ("--lfw_dataset_dir /v/lfw", {"val_targets": ("/v/lfw", "cfp_fp")}),
        ("--lr_steps 5,6", {"lr_steps": (5, 6), "scales": ()}),
        ("--bn_is_training no --save_last_snapshot True --log_dir x", {"freeze_bn": True}),
    ],
)
def test_rows_and_flags_keep_their_meaning(table, words, expected):
    assert picked(load_settings(table, words.split()), expected) == expected


def test_a_missing_row_lists_those_there_are(table):
    with pytest.raises(UserError, match=r"no network 'r9'.*big, y1"):
        load_settings(table, ["--network", "r9"])


def test_a_failure_in_generate_config_names_its_line(table):
    table.write_text("def generate_config(*rows):\n    {}['x']\n" + table.read_text())
    with pytest.raises(UserError, match="line 2: KeyError"):
        load_settings(table)


EMORE = {
    "network": "r100",
    "fc_type": "E",
    "loss_m2": 0.5,
    "num_classes": 85744,
    "global_batch": 512,
    "num_epoch": 17,
    "total_steps": None,
    "lr_steps": (100000, 140000, 160000),
    "scales": (0.1, 0.01, 0.001),
    "checkpoint_every_epochs": 5000,
    "weight_decay": 5e-4,
    "weight_decay_mode": "decoupled",
    "model_parallel": False,
    "sample_rate": 1,
    "precision": "fp32",
    "output": "models/r100-arcface-emore",
}
GLINT = {
    "network": "r100",
    "fc_type": "FC",
    "loss_m3": 0.4,
    "total_steps": 600000,
    "val_every": 5000,
    "scales": (0.1, 0.01, 0.001, 0.0001),
    "sample_rate": 0.1,
}
FLAT = {
    "loss": "cosface",
    "num_epoch": 25,
    "warmup_epoch": 0,
    "decay_epoch": (11, 17, 22),
    "weight_decay_mode": "l2",
    "precision": "auto",
    "model_load_dir": None,
    "output": "ms1mv3_arcface_r50",
}


@pytest.mark.parametrize(
    ("name", "words", "expected"),
    [
        ("table", "--network r100 --dataset emore --loss arcface", EMORE),
        ("table", "--network r100_glint360k --dataset glint360k_8GPU --loss cosface", GLINT),
        ("flat", "", FLAT),
    ],
)
def test_real_files_load_unchanged(shared_data, name, words, expected):
    settings = load_settings(shared_data / "user_configs" / f"{name}_config.py", words.split())
    assert picked(settings, expected) == expected


def test_a_real_table_has_each_idle_key_named_once(shared_data, caplog):
    load_settings(shared_data / "user_configs" / "table_config.py")
    implied, message = caplog.messages
    assert "implies weight_decay_mode=decoupled" in implied
    for key in ("log_dir", "data_format", "net_blocks", "lfw_total_images_num", "sample_ratio"):
        assert message.count(key) == 1


@pytest.mark.parametrize(
    ("total", "words", "per_rank"),
    [
        (40, [], 10),
        (40, ["device_num_per_node=2"], 10),
        (40, ["val_batch_size=8"], 2),
        (40, ["val_batch_size_per_device=3"], 3),
        (99, [], 10),
    ],
)
def test_a_file_may_give_both_validation_batches(table, caplog, total, words, per_rank):
    both = f"default.val_batch_size_per_device = 10\ndefault.val_batch_size = {total}\n"
    table.write_text(table.read_text() + both)
    assert load_settings(table, words).val_batch_size == per_rank
    assert ("val_batch_size=99" in caplog.text) == (total == 99)
