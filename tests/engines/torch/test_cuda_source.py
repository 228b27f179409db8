"""The kernels that a GPU would run, generated here and compiled to its binaries."""

import json
import math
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


def allocations(wrapper):
    """The number of values in each tensor that a region allocates."""
    shapes = re.findall(r"empty_strided_cuda\(\((.*?)\)", wrapper)
    return [math.prod(map(int, re.findall(r"\d+", shape))) for shape in shapes]


def address_arithmetic(ttir):
    """The lines of Triton's IR that addresses are computed by, back to the values loaded."""
    lines = dict(re.findall(r"(%\w+) = ((?!tt\.load).*)", ttir))
    waiting, found = [name for name in lines if lines[name].startswith("tt.addptr")], []
    while waiting:
        found.append(lines.pop(waiting.pop(), ""))
        waiting += re.findall(r"%\w+", found[-1])
    return "\n".join(found)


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
        products = re.findall(r"arith\.muli .*x(i\d+)> loc", address_arithmetic(ttir))
        assert set(products) == {"i64"}
        assert not re.search(r"tt\.addptr .*i32>? loc", ttir)
    assert max(allocations("".join(made["wrappers"]))) <= 1024 * 32768 * each
    # The update needs the logits' gradient and the centres'. It copies no tile of rows.
    (update,) = (wrapper for wrapper in made["wrappers"] if "index_put" in wrapper)
    assert sum(size >= 512 * 32768 for size in allocations(update)) == 2
    # Stochastic rounding's noise has other bits if it is mixed in 64.
    shifts = re.findall(r"arith\.shrsi .*x(i\d+)>", "".join(k["ttir"] for k in on_shard))
    assert set(shifts) == ({"i32"} if changes.get("head_storage") == "bf16" else set())
    assert_tuning_copies_nothing([k for k in kernels if k in on_shard])


def test_a_small_head_compiles():
    assert_tuning_copies_nothing(generate("head", 64, loss="cosface")["kernels"])


@pytest.mark.parametrize("rule", ["adamw", "muon"])
def test_the_backbones_update_compiles(rule):
    assert_tuning_copies_nothing(generate("optimiser", rule)["kernels"])


@pytest.mark.parametrize("network", ["r50", "mbf", "vit_t", "inception_v3"])
def test_a_block_of_each_family_compiles_forward_and_backward(network):
    made = generate("block", network)
    assert len(made["wrappers"]) == 2
    assert len(made["kernels"]) > 2
    # cuDNN keeps images channels-last, and the kernels around it are made for that layout.
    results = r"assert_size_stride\(\w+, \(2, .*\), \(\d+, (\d+), .*aten\.convolution"
    channel_strides = set(re.findall(results, "".join(made["wrappers"])))
    assert channel_strides == (set() if network == "vit_t" else {"1"})
