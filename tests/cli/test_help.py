"""Help and parsing go through typer and click, whose versions do not all fit each other."""

import pkgutil

import pytest
from typer.testing import CliRunner

from oneflow_face import __version__
from oneflow_face.cli import commands
from oneflow_face.cli.app import app


@pytest.mark.parametrize("name", [found.name for found in pkgutil.iter_modules(commands.__path__)])
def test_every_command_prints_its_help(name):
    result = CliRunner().invoke(app, [name, "--help"], catch_exceptions=False)
    assert result.exit_code == 0
    assert result.output.startswith("Usage:")
    assert "--json" in result.output


def test_the_version_is_printed():
    assert CliRunner().invoke(app, ["--version"]).output == f"{__version__}\n"


@pytest.mark.parametrize(
    ("words", "message"),
    [(["export"], "Missing argument"), (["train", "speed", "--node-rank", "x"], "Invalid value")],
)
def test_a_wrong_command_line_gets_the_usage(words, message):
    result = CliRunner().invoke(app, words, catch_exceptions=False)
    assert result.exit_code == 2
    assert message in result.output
