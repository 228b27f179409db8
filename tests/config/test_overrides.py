import shlex
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import settings as examples
from hypothesis import strategies as st

from oneflow_face.config.keys import FIELDS
from oneflow_face.config.load import load_settings
from oneflow_face.config.older_keys import ALIASES, NO_EFFECT
from oneflow_face.config.settings import Settings
from oneflow_face.errors import UserError


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("lr=0.2 --batch-size 8 --seed=3", {"lr": 0.2, "batch_size": 8, "seed": 3}),
        ("-wd 1e-3 -mom 0", {"weight_decay": 1e-3, "momentum": 0}),
        ("weight_decay=1 wd=2 weight_decay=3", {"weight_decay": 3}),
        ("--freeze_bn --tensorboard lr=1", {"freeze_bn": True, "tensorboard": True, "lr": 1}),
        ("--no-graph --mirror F shuffle=No", {"graph": False, "mirror": False, "shuffle": False}),
        ("--resume", {"resume": True}),
        ("--resume auto", {"resume": "auto"}),
        ("resume=False", {"resume": False}),
        ("--resume runs/a", {"resume": "runs/a"}),
        ("output=2024", {"output": "2024"}),
        ("output=1e5 sacred_mongo_db=True", {"output": "1e5", "sacred_mongo_db": "True"}),
        ("--output 'a b=c, d'", {"output": "a b=c, d"}),
        ("network=\\'r18\\'", {"network": "r18"}),
        ("total_steps=1e3 num_classes=10_000", {"total_steps": 1000, "num_classes": 10000}),
        ("--warmup_epoch -1 num_image=forget", {"warmup_epoch": 0, "num_image": None}),
        ("nccl_fusion_max_ops=0", {"nccl_fusion_max_ops": 64}),
        ("nccl_fusion_threshold_mb=0", {"nccl_fusion_threshold_mb": 16}),
        ("part_name_suffix_length=-1", {"part_name_suffix_length": None}),
        ("decay_epoch=8,14", {"decay_epoch": (8, 14)}),
        ("'decay_epoch=[8, 14,]'", {"decay_epoch": (8, 14)}),
        ("val_targets=[lfw,1e5]", {"val_targets": ("lfw", "1e5")}),
        ("val_targets=[]", {"val_targets": ()}),
        ("""'ssh_options=["-i", "a,b"]'""", {"ssh_options": ("-i", "a,b")}),
        ("--ssh_options A=b", {"ssh_options": ("A=b",)}),
        ("--node_ips 127.0.0.1,127.0.0.2", {"node_ips": ("127.0.0.1", "127.0.0.2")}),
    ],
)
def test_words_become_typed_settings(words, expected):
    settings = load_settings("base", shlex.split(words))
    assert {key: getattr(settings, key) for key in expected} == expected


def test_a_tilde_is_the_home_folder():
    assert load_settings("base", ["stage_dir=~/ram"]).stage_dir == str(Path.home() / "ram")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("sampel_rate=0.1", r"'sampel_rate' \(command line\). Did you mean sample_rate\?"),
        ("--grpah", "Did you mean graph"),
        ("lr 0.1", "'lr' on the command line is not a setting"),
        ("--lr --seed 1", "--lr on the command line has no value"),
        ("lr=fast", r"lr \(command line\) is 'fast', but it should be a valid number"),
        ("lr=nan", "finite"),
        ("sample_ratio=2", "sample_ratio .* less than or equal to 1"),
        ("batch_size=1.5", "integer"),
        ("--graph maybe", "true or false"),
        ("loss=arc", "'arc' is not one of .*arcface"),
        ("margin_list=1,0.5", "too few"),
        ("optimiser=adam", "'sgd', 'adamw' or 'muon'"),
        ("input_channel=256", "Set it to 512"),
        ("num_nodes=2", "node_ips lists 1"),
    ],
)
def test_mistakes_are_named(words, message):
    with pytest.raises(UserError, match=message):
        load_settings("base", words.split())


def test_a_mapping_may_hold_paths_and_numpy_values():
    given = {"output": Path("a/b"), "seed": np.int64(4), "lr_steps": np.arange(1, 3), "wd": 0}
    settings = load_settings("base", given)
    assert (settings.output, settings.seed, settings.lr_steps) == ("a/b", 4, (1, 2))
    with pytest.raises(UserError, match="should be a number"):
        load_settings("base", {"batch_size": True})


TRICKY = ["", "None", "0", "1", "-1", "0.5", "[", "[]", "1,2", "'", "['a',{}]", "1e999", "9" * 400]


@examples(max_examples=400)
@given(
    st.dictionaries(
        st.sampled_from([*FIELDS, *ALIASES, *NO_EFFECT]),
        st.sampled_from(TRICKY) | st.text(max_size=6),
        max_size=3,
    )
)
def test_any_words_give_settings_that_survive_json_or_a_user_error(values):
    try:
        settings = load_settings("base", [f"{key}={value}" for key, value in values.items()])
    except UserError:
        return
    assert Settings.model_validate(settings.model_dump(mode="json")) == settings
