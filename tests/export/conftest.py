import json
import logging

import pytest

from oneflow_face.cli.app import app


@pytest.fixture
def call(capsys, monkeypatch, tmp_path):
    """Run a command in this process and in `tmp_path`, and return its JSON or its text."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(logging.getLogger("oneflow_face"), "handlers", [])

    def run(*words, as_json=True):
        capsys.readouterr()
        app([*map(str, words), *["--json"] * as_json], standalone_mode=False)
        printed = capsys.readouterr().out
        return json.loads(printed) if as_json else printed

    return run
