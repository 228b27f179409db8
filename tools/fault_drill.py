"""Kill ranks with SIGKILL at seeded random moments, and check that no run's weights change.

    python tools/fault_drill.py --kills 30

A small job with sampling, dropout and bf16 is first run unbroken. It is then run again and again
with `max_restarts`, several kills to a run, and must end with the same bytes in every file of
weights, centres and momentum.
"""

import argparse
import json
import os
import random
import re
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from oneflow_face.weights import run_files

STEPS = 48
JOB = [
    *["base", "network=y1", "net_blocks=[1,1,1,1]", "image_size=16", "embedding_size=16"],
    *["batch_size=4", "graph=False", "device=cpu", "precision=bf16", "dropout=0.2"],
    *["use_synthetic_data=True", "num_image=100", "num_classes=50000", "sample_rate=0.02"],
    *[f"total_steps={STEPS}", "lr_schedule=cosine", "checkpoint_every=4", "log_every=1"],
]
PATIENCE_SECONDS = 900


@dataclass(frozen=True)
class Kill:
    rank: int
    moment: str
    """`start-up`, `step` or `save`."""
    step: int
    """The step to wait for, unless the moment is start-up."""
    delay: float
    """A further wait, from 0 to 1 of the moment's usual length."""


def draw_kills(chance: random.Random, count: int, ranks: int) -> list[Kill]:
    """Of every five, two are in saves, two in steps and one in start-up."""
    moments = [("save", "step", "start-up", "save", "step")[k % 5] for k in range(count)]
    chance.shuffle(moments)
    steps = sorted(chance.randint(1, STEPS - 8) for _ in moments)
    return [
        Kill(chance.randrange(ranks), moment, step, chance.random())
        for moment, step in zip(moments, steps, strict=True)
    ]


class Run:
    """One launch of the job."""

    def __init__(self, folder: Path, ranks: int, restarts: int) -> None:
        self.folder, self._log = folder, folder.with_suffix(".log")
        options = [f"output={folder}", f"device_num_per_node={ranks}", f"max_restarts={restarts}"]
        with self._log.open("w") as log:
            self.launcher = subprocess.Popen(
                [sys.executable, "-m", "oneflow_face", "train", *JOB, *options],
                stdout=log,
                stderr=log,
                env=os.environ | {"OMP_NUM_THREADS": "1"},
            )

    def attempts(self) -> list[str]:
        """What each attempt has printed."""
        return re.split(r"Restart \d+ of", self._log.read_text())

    def strike(self, kill: Kill) -> bool:
        """False if the job ended first."""
        earlier = len(self.attempts())
        with suppress(psutil.NoSuchProcess):
            if not (victim := self._wait_for(lambda: self._process(kill.rank))):
                return False
            if kill.moment != "start-up":
                self._wait_for(lambda: self._step() >= kill.step)
            if kill.moment != "save":
                time.sleep(kill.delay * (2 if kill.moment == "start-up" else 0.1))
            elif not self._wait_for(lambda: self._freeze_in_save(victim, kill.delay), 0.001):
                return False
            victim.kill()
        return bool(self._wait_for(lambda: len(self.attempts()) > earlier))

    def final_files(self) -> dict[str, bytes]:
        if self.launcher.wait(PATIENCE_SECONDS):
            sys.exit(f"The job failed:\n{self._log.read_text()}")
        last = run_files.checkpoint_folder(self.folder, STEPS)
        paths = [self.folder / run_files.MODEL, *last.glob("*.safetensors")]
        return {path.name: path.read_bytes() for path in paths}

    def _freeze_in_save(self, victim: psutil.Process, delay: float) -> bool:
        """True only if a checkpoint is half-written while the victim stands still."""
        if draft := next(self.folder.glob(f"{run_files.CHECKPOINTS}/*.partial"), None):
            time.sleep(delay * 0.01)
            victim.suspend()
            self._wait_for(lambda: victim.status() == psutil.STATUS_STOPPED, 0.001)
            if draft.exists():
                return True
            victim.resume()
        return False

    def _step(self) -> int:
        return max(map(int, re.findall(r"^step +(\d+)/", self.attempts()[-1], re.M)), default=0)

    def _process(self, rank: int) -> psutil.Process | None:
        for child in psutil.Process(self.launcher.pid).children():
            with suppress(psutil.Error):
                if child.environ().get("LOCAL_RANK") == str(rank):
                    return child
        return None

    def _wait_for(self, condition: Callable[[], Any], period: float = 0.02) -> Any:
        """The condition's first true value, or None if the job ends first."""
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not (value := condition()):
            if self.launcher.poll() is not None:
                return None
            if time.monotonic() > deadline:
                self.launcher.kill()
                sys.exit(f"The job hangs:\n{self._log.read_text()}")
            time.sleep(period)
        return value


def drill(work: Path, kills: int, per_run: int, ranks: int, seed: int) -> dict[str, object]:
    expected = Run(work / "unbroken", ranks, 0).final_files()
    chance, landed, runs, half_written = random.Random(seed), Counter[str](), 0, 0
    while landed.total() < kills:
        runs += 1
        planned = draw_kills(chance, min(per_run, kills - landed.total()), ranks)
        run = Run(work / f"run-{runs}", ranks, len(planned))
        for kill in planned:
            if run.strike(kill):
                landed[kill.moment] += 1
                print(f"run {runs}: {kill}", file=sys.stderr)
        if run.final_files() != expected:
            sys.exit(f"Run {runs} of seed {seed} did not end with the unbroken run's weights.")
        half_written += "".join(run.attempts()).count("half-written")
    return {"kills": landed, "identical_runs": runs, "half_written_passed_over": half_written}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=30)
    parser.add_argument("--per-run", type=int, default=5, help="kills that hit one run")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--seed", type=int, default=0)
    with tempfile.TemporaryDirectory(prefix="fault-drill-") as work:
        print(json.dumps(drill(Path(work), **vars(parser.parse_args()))))


if __name__ == "__main__":
    main()
