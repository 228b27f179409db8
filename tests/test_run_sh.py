"""What a fresh run.sh asks of pip, beside a stand-in driver. Nothing is installed."""

import os
import platform
import shutil
import subprocess
import sys

import pytest

from tests.conftest import ROOT
from tests.system.drivers import build_driver

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="the GPUs are x86's")

# -S leaves only the standard library, as in a new environment.
PYTHON = f"""#!/bin/sh
case "$1 $2" in
    "-m venv") install -D "$0" "$3/bin/python" && ln -s /bin/true "$3/bin/oneflow-face" ;;
    "-m pip") echo "$*" >>pip.log; case "$*" in *index-url*) exit "${{INDEX_STATUS:-0}}" ;; esac ;;
    *) exec "{sys.executable}" -S "$@" ;;
esac
"""


def install(folder, capabilities, driver, **variables):
    for name in ("run.sh", "pyproject.toml", "constraints.txt"):
        shutil.copy(ROOT / name, folder)
    (folder / "oneflow_face").symlink_to(ROOT / "oneflow_face")
    (folder / "python").write_text(PYTHON)
    (folder / "python").chmod(0o755)
    build_driver(folder, capabilities or [0], driver, status=0 if capabilities else 100)
    env = os.environ | {"PYTHON": str(folder / "python"), "LD_LIBRARY_PATH": str(folder)}
    options = {"cwd": folder, "env": env | variables, "capture_output": True, "text": True}
    done = subprocess.run(["./run.sh", "plan"], **options)
    assert (done.returncode, done.stdout) == (0, ""), done.stderr
    assert "Traceback" not in done.stderr
    *torch, project = (folder / "pip.log").read_text().splitlines()
    assert "--editable" in project
    return torch, done.stderr


@pytest.mark.parametrize(
    ("capabilities", "driver", "tag"),
    [
        ([], 12040, None),
        ([90, 90], 13000, None),
        ([70], 13000, "cu126"),
        ([89, 61], 13000, "cu126"),
        ([80], 12020, "cu126"),
        ([120], 12080, "cu129"),
        ([80], 11080, None),
    ],
    ids=["no GPU", "H100", "V100", "mixed", "driver 535", "Blackwell on 570", "nothing fits"],
)
def test_torch_is_chosen_for_the_driver_and_the_gpus(tmp_path, capabilities, driver, tag):
    torch, _ = install(tmp_path, capabilities, driver)
    words = f"torch==2.13.0+{tag} --extra-index-url https://download.pytorch.org/whl/{tag}"
    assert torch == ([f"-m pip install --quiet {words}"] if tag else [])


def test_gpus_that_are_hidden_for_now_count(tmp_path):
    (torch,), _ = install(tmp_path, [70], 13000, CUDA_VISIBLE_DEVICES="")
    assert "+cu126" in torch


def test_an_index_out_of_reach_leaves_a_warning_and_pypis_torch(tmp_path):
    _, said = install(tmp_path, [70], 13000, INDEX_STATUS="1")
    assert "warning:" in said
    assert "pip install torch==2.13.0+cu126" in said
