import logging
import os
import site
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import settings

pytest_plugins = ["tests.system.flaky"]

ROOT = Path(__file__).resolve().parents[1]

# Workers and ranks outnumber the cores, and threads that spin would slow them several times over.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def shared_data():
    """Files written by the real MXNet, OneFlow and InsightFace, and real faces."""
    folder = Path(os.environ.get("ONEFLOW_FACE_TEST_DATA", ROOT.parent / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip(f"no test data at {folder}; set ONEFLOW_FACE_TEST_DATA")
    return folder.resolve()


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session", autouse=True)
def private_home(tmp_path_factory):
    """Jobs keep their token there. Packages that were installed with --user are still found."""
    os.environ["PYTHONUSERBASE"] = site.getuserbase()
    os.environ["HOME"] = str(tmp_path_factory.mktemp("home"))
    os.environ.pop("ONEFLOW_FACE_TOKEN", None)


@pytest.fixture(scope="session")
def program():
    """Run `oneflow-face` as a user would, and check its exit status."""

    def run(*arguments, status=0, **options):
        command = [sys.executable, "-m", "oneflow_face", *map(str, arguments)]
        done = subprocess.run(command, capture_output=True, text=True, timeout=900, **options)
        assert done.returncode == status, done.stdout + done.stderr
        assert "Traceback" not in done.stderr, done.stderr
        return done

    return run


@pytest.fixture(scope="session")
def oneflow_python():
    """A torch-free interpreter with the real OneFlow."""
    default = ROOT / ".venv-oneflow" / "bin" / "python"
    python = Path(os.environ.get("ONEFLOW_FACE_ONEFLOW_PYTHON", default))
    if not python.exists():
        pytest.skip("no OneFlow environment; run ./run.sh setup-oneflow")
    return python


@pytest.fixture
def messages(caplog, monkeypatch):
    """The package's log, even after another test has sent it to the console."""
    monkeypatch.setattr(logging.getLogger("oneflow_face"), "propagate", True)
    return caplog
