"""Kill ranks with SIGKILL at seeded random moments, and check that no run's weights change.

    python tools/fault_drill.py --kills 30

A small job with sampling, dropout, bf16 and validation is first run unbroken. It is then run again
and again with `max_restarts`, several kills to a run, and must end with the same bytes in every
file of weights, centres and momentum.

The moments are in `MOMENTS`. For all but the first two, the rank is frozen, and is killed only if
the job is then seen to be at that moment.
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

from oneflow_face.data.formats.pairs import write_bin
from oneflow_face.demo.faces import draw_face
from oneflow_face.weights import run_files

STEPS, SAVE_EVERY, VALIDATE_EVERY = 60, 4, 6
JOB = [
    *["base", "network=y1", "net_blocks=[1,1,1,1]", "image_size=16", "embedding_size=16"],
    *["batch_size=4", "graph=False", "device=cpu", "precision=bf16", "dropout=0.2"],
    *["use_synthetic_data=True", "num_image=100", "num_classes=50000", "sample_rate=0.02"],
    *[f"total_steps={STEPS}", "lr_schedule=cosine", f"checkpoint_every={SAVE_EVERY}"],
    *[f"val_every={VALIDATE_EVERY}", "val_targets=pairs", "log_every=1"],
]
MOMENTS = {
    "start-up": "in a rank's first two seconds",
    "step": "soon after a step",
    "save": "while a checkpoint is half-written",
    "validation": "after a step that validates, and before its score",
    "loading": "in resumption, as a rank opens a file of the checkpoint",
    "resumption": "after loading, while the run folder is put in order, and before the next step",
}
TURNS = ["save", "validation", "loading", "resumption", "step"]
TURNS += ["save", "validation", "resumption", "save", "start-up"]
AFTER_A_STEP = "step", "save", "validation"
PATIENCE_SECONDS = 900

# Loading is too brief to catch from outside, so a rank that finds its trap set freezes itself.
SITECUSTOMIZE = """
import os, signal, sys

def freeze(event, arguments):
    if event == "open" and arguments[1] == "r" and str(arguments[0]).endswith(".safetensors"):
        trap = os.path.join(os.path.dirname(__file__), "trap-" + os.environ["LOCAL_RANK"])
        if os.path.exists(trap):
            os.kill(os.getpid(), signal.SIGSTOP)

if "LOCAL_RANK" in os.environ:
    sys.addaudithook(freeze)
"""


@dataclass(frozen=True)
class Kill:
    rank: int
    moment: str
    step: int
    """The step to wait for, if the moment comes after one."""
    delay: float
    """A further wait, from 0 to 1 of the moment's usual length."""


def draw_kills(chance: random.Random, done: int, count: int, ranks: int) -> list[Kill]:
    """A run's first kill comes after a checkpoint, so that the others have one to resume from."""
    moments = [TURNS[turn % len(TURNS)] for turn in range(done, done + count)]
    chance.shuffle(moments)
    first = next((moment for moment in moments if moment in AFTER_A_STEP), None)
    moments.remove(first or moments[0])
    moments.insert(0, first or "step")
    steps = sorted(chance.randint(2 * SAVE_EVERY + 1, STEPS - 4 * VALIDATE_EVERY) for _ in moments)
    return [
        Kill(chance.randrange(ranks), moment, step, chance.random())
        for moment, step in zip(moments, steps, strict=True)
    ]


class Run:
    """One launch of the job."""

    def __init__(self, folder: Path, ranks: int, restarts: int) -> None:
        self.folder, self._log, work = folder, folder.with_suffix(".log"), folder.parent
        options = [f"output={folder}", f"device_num_per_node={ranks}", f"max_restarts={restarts}"]
        options += [f"val_dataset_dir={work}"]
        search_path = os.pathsep.join(filter(None, [str(work), os.environ.get("PYTHONPATH")]))
        with self._log.open("w") as log:
            self.launcher = subprocess.Popen(
                [sys.executable, "-m", "oneflow_face", "train", *JOB, *options],
                stdout=log,
                stderr=log,
                env=os.environ | {"OMP_NUM_THREADS": "1", "PYTHONPATH": search_path},
            )

    def attempts(self) -> list[str]:
        """What each attempt has printed."""
        return re.split(r"Restart \d+ of", self._log.read_text())

    def strike(self, kill: Kill) -> bool:
        """False if the job ended first."""
        earlier = len(self.attempts())
        victim = self._wait_for(lambda: self._process(kill.rank))
        try:
            if not (victim and self._wait_for_moment(victim, kill)):
                return False
            victim.kill()
        except psutil.NoSuchProcess:
            return False
        return bool(self._wait_for(lambda: len(self.attempts()) > earlier))

    def final_files(self) -> dict[str, bytes]:
        if self.launcher.wait(PATIENCE_SECONDS):
            sys.exit(f"The job failed:\n{self._log.read_text()}")
        last = run_files.checkpoint_folder(self.folder, STEPS)
        paths = [self.folder / run_files.MODEL, *last.glob("*.safetensors")]
        return {path.name: path.read_bytes() for path in paths}

    def _wait_for_moment(self, victim: psutil.Process, kill: Kill) -> bool:
        if kill.moment in AFTER_A_STEP and not self._wait_for(lambda: self._step() >= kill.step):
            return False
        if kill.moment in ("start-up", "step"):
            time.sleep(kill.delay * (2 if kill.moment == "start-up" else 0.1))
            return True
        if kill.moment == "loading":
            trap = self.folder.with_name(f"trap-{kill.rank}")
            trap.touch()
            frozen = self._wait_for(lambda: victim.status() == psutil.STATUS_STOPPED)
            trap.unlink()
            return bool(frozen)
        seen = {"save": self._saving, "validation": self._validating, "resumption": self._resuming}
        return bool(self._wait_for(lambda: self._freeze(victim, seen[kill.moment], kill), 0.002))

    def _freeze(self, victim: psutil.Process, seen: Callable[[], bool], kill: Kill) -> bool:
        """True only if the moment is still seen while the victim stands still."""
        if seen():
            time.sleep(kill.delay * (0.01 if kill.moment == "save" else 0.03))
            victim.suspend()
            self._wait_for(lambda: victim.status() == psutil.STATUS_STOPPED, 0.001)
            if seen():
                return True
            victim.resume()
        return False

    def _saving(self) -> bool:
        return any(self.folder.glob(f"{run_files.CHECKPOINTS}/step-*.partial"))

    def _validating(self) -> bool:
        step = self._step()
        if (
            not step
            or step % VALIDATE_EVERY
            or f"step {step}/{STEPS}  pairs" in self.attempts()[-1]
        ):
            return False
        # A step that also saves does that first.
        saved = run_files.checkpoint_folder(self.folder, step)
        return bool(step % SAVE_EVERY) or saved.exists() or self._saving()

    def _resuming(self) -> bool:
        printed = self.attempts()[-1]
        return "Resuming from" in printed and not re.search(r"^step .* loss ", printed, re.M)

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


def write_inputs(work: Path) -> None:
    (work / "sitecustomize.py").write_text(SITECUSTOMIZE)
    same = [pair % 2 == 0 for pair in range(100)]
    people = [person for pair, match in enumerate(same) for person in (pair, pair + (not match))]
    faces = [draw_face(person, shot, 16) for shot, person in enumerate(people)]
    write_bin(work / "pairs.bin", faces, same)


def drill(work: Path, kills: int, per_run: int, ranks: int, seed: int) -> dict[str, Any]:
    began = time.monotonic()
    write_inputs(work)
    expected = Run(work / "unbroken", ranks, 0).final_files()
    chance, landed = random.Random(seed), Counter(dict.fromkeys(MOMENTS, 0))
    runs = identical = half_written = 0
    while landed.total() < kills:
        runs += 1
        planned = draw_kills(chance, landed.total(), min(per_run, kills - landed.total()), ranks)
        run = Run(work / f"run-{runs}", ranks, len(planned))
        for kill in planned:
            if run.strike(kill):
                landed[kill.moment] += 1
                print(f"{time.monotonic() - began:.0f} s, run {runs}: {kill}", file=sys.stderr)
        if run.final_files() == expected:
            identical += 1
        else:
            print(f"Run {runs} of seed {seed} ended with other weights.", file=sys.stderr)
        half_written += "".join(run.attempts()).count("half-written")
    return {
        "kills": landed,
        "total_kills": landed.total(),
        "runs": runs,
        "identical_runs": identical,
        "half_written_passed_over": half_written,
        "seconds": round(time.monotonic() - began),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=30)
    parser.add_argument("--per-run", type=int, default=10, help="kills that hit one run")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--seed", type=int, default=0)
    with tempfile.TemporaryDirectory(prefix="fault-drill-") as work:
        counts = drill(Path(work), **vars(parser.parse_args()))
    print(json.dumps(counts))
    sys.exit(counts["identical_runs"] != counts["runs"])


if __name__ == "__main__":
    main()
