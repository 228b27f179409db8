import pkgutil
import re
import subprocess
import sys

from oneflow_face.cli import commands


def test_help_lists_every_command_in_the_order_of_the_work(program):
    listed = re.findall(r"^  (\w+) ", program("--help").stdout.partition("Commands:")[2], re.M)
    assert sorted(listed) == [found.name for found in pkgutil.iter_modules(commands.__path__)]
    assert listed.index("convert") < listed.index("train") < listed.index("export")


def test_the_program_starts_without_its_heavy_libraries():
    code = "import sys, oneflow_face.cli.app; print({'torch', 'numpy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
