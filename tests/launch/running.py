"""Starting commands in the background, and waiting for what they do."""

import subprocess
import sys
import time
from contextlib import suppress

import psutil

from tests.distributed.threads import PATIENCE

PROGRAM = [sys.executable, "-m", "oneflow_face"]


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
    return value


def alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


class Background:
    """A command whose output goes to files. On leaving, all that it started is killed."""

    def __init__(self, stem, command, **options):
        self._out, self._err = stem.with_suffix(".out"), stem.with_suffix(".err")
        with self._out.open("w") as out, self._err.open("w") as err:
            streams = {"stdin": subprocess.DEVNULL, "stdout": out, "stderr": err}
            self.process = psutil.Popen(list(map(str, command)), **streams | options)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self.process.poll() is None:
            for process in [self.process, *self.process.children(recursive=True)]:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            self.process.wait()

    @property
    def stdout(self):
        return self._out.read_text()

    @property
    def stderr(self):
        return self._err.read_text()

    def until(self, condition):
        def met():
            running = self.process.poll() is None
            value = condition()
            assert value or running, self.stderr
            return value

        return until(met)

    def ends_with(self, status):
        assert self.process.wait(PATIENCE) == status, self.stdout + self.stderr
        assert "Traceback" not in self.stderr, self.stderr
        return self
