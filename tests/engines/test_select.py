import ast
import subprocess
import sys
from pathlib import Path
from typing import get_args

import pytest

import oneflow_face
from oneflow_face.config.settings import EngineSettings, Settings
from oneflow_face.distributed.context import RankContext
from oneflow_face.engines.select import BACKENDS, backend_for

PACKAGE = Path(oneflow_face.__file__).parent


def name_tests(source):
    """List the lines that compare or match something called `engine`."""
    tested = [
        side
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.Compare | ast.Match)
        for side in ast.iter_child_nodes(node)
        if isinstance(side, ast.expr)
    ]
    endings = ("engine", "['engine']")
    return [side.lineno for side in tested if ast.unparse(side).endswith(endings)]


def test_no_module_outside_engines_compares_the_engines_name():
    sample = 's.engine == "a"\n"a" != s["engine"]\nmatch engine:\n case "a": 1'
    assert sorted(name_tests(sample)) == [1, 2, 3]
    outside = [path for path in PACKAGE.rglob("*.py") if PACKAGE / "engines" not in path.parents]
    assert len(outside) > 100
    assert not {path: lines for path in outside if (lines := name_tests(path.read_text()))}


def test_every_engine_that_the_settings_accept_has_a_backend():
    assert set(BACKENDS) == set(get_args(EngineSettings.model_fields["engine"].annotation))


def test_planning_and_checking_a_oneflow_job_loads_no_framework():
    code = """
import sys
import oneflow_face.bench.job, oneflow_face.doctor.job, oneflow_face.training.job
from oneflow_face.bench.plan import plan_job
from oneflow_face.config.settings import Settings
from oneflow_face.engines.select import backend_for

settings = Settings(engine="oneflow", num_classes=10**9)
assert plan_job(settings, memory=2**30)["remedies"]
backend_for(settings).open_checks(settings, None).build()
print(sorted(sys.modules.keys() & {"torch", "oneflow"}))
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.stdout == "[]\n", done.stderr


@pytest.mark.parametrize("key", ["enable_fuse_model_update_ops", "enable_fuse_add_to_output"])
def test_the_torch_engine_names_a_switch_that_only_oneflow_has(key, messages):
    settings = Settings(device="cpu", graph=False, **{key: False})
    with messages.at_level("INFO", "oneflow_face"):
        backend_for(settings).open_checks(settings, RankContext()).device()
    assert key in messages.text
