"""The kernels that a GPU would run, generated here and compiled to its binaries."""

import json
import os
import re
import subprocess
import sys
from importlib.util import find_spec

import pytest

from tests.conftest import ROOT

TRITON = ROOT / ".venv-triton"
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        not (TRITON.is_dir() or find_spec("triton")), reason="no Triton; .ci/run installs it"
    ),
]


def generate(case, *arguments, **changes):
    command = [sys.executable, "-m", "tests.engines.torch.cuda_source"]
    done = subprocess.run(
        [*command, json.dumps([case, arguments, changes])],
        capture_output=True,
        text=True,
        cwd=ROOT,
        env=os.environ | ({} if find_spec("triton") else {"PYTHONPATH": str(TRITON)}),
    )
    assert done.returncode == 0, done.stderr[-4000:]
    made = json.loads(done.stdout)
    assert all(min(kernel["cubin_bytes"]) > 0 for kernel in made["kernels"])
    return made


def assert_tuning_copies_nothing(kernels):
    """The autotuner copies every argument that a kernel changes."""
    changing = [kernel for kernel in kernels if kernel["mutates"]]
    assert changing
    assert not any(kernel["tuned"] for kernel in changing)


@pytest.mark.parametrize(
    "changes",
    [{}, {"head_storage": "bf16", "optimizer": "adamw", "loss": "adaface", "sub_centres": 2}],
    ids=["plain", "everything"],
)
def test_a_shard_past_2_to_the_31_values_is_addressed_in_64_bits_and_never_copied(changes):
    classes, each = 5_000_000, changes.get("sub_centres", 1)
    made = generate("head", classes, **changes)
    kernels = made["kernels"]
    on_shard = [
        k for k in kernels if re.search(rf"\b{(classes + 1) * each}\b.*\n.* \+ ", k["source"])
    ]
    addressing = [k["ttir"] for k in on_shard if "512*tmp" in k["source"]]
    assert len(addressing) >= 4
    for ttir in addressing:
        narrow_products = set(re.findall(r"(%\S+) = arith\.muli .*i32\b", ttir))
        assert not narrow_products & set(re.findall(r"arith\.extsi (%\S+)", ttir))
        assert not re.search(r"tt\.addptr .*i32>? loc", ttir)
    assert made["largest"] <= 1024 * 32768 * each
    assert_tuning_copies_nothing([k for k in kernels if k in on_shard])


def test_a_small_head_compiles():
    assert_tuning_copies_nothing(generate("head", 64, loss="cosface")["kernels"])


def test_the_backbones_update_compiles():
    assert_tuning_copies_nothing(generate("optimiser")["kernels"])


@pytest.mark.parametrize("network", ["r50", "mbf", "vit_t", "inception_v3"])
def test_a_block_of_each_family_compiles_forward_and_backward(network):
    made = generate("block", network)
    assert made["graphs"] == 2
    assert len(made["kernels"]) > 2
