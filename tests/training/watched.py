"""`oneflow-face` as one rank that a test watches and steers, through files in $WATCHED.

It notes the images of each step. Before step N it waits while there is a file `hold-N`, and before
it writes a head file of step N to a store, while there is a file `hold-save-N`.
"""

import json
import os
import time
import zlib
from pathlib import Path

from oneflow_face.cli.app import main
from oneflow_face.system.bucket import Bucket
from tests.training.faults import before_each_step

FOLDER = Path(os.environ["WATCHED"])


def hold(name):
    while (FOLDER / f"hold-{name}").exists():
        (FOLDER / f"held-{name}-{os.environ['RANK']}").touch()
        time.sleep(0.02)


def note(batch):
    hold(batch.step)
    images = [zlib.crc32(image) for image in batch.images[batch.weights > 0]]
    line = {"step": batch.step, "images": images}
    line |= {name: int(os.environ[name]) for name in ("RANK", "WORLD_SIZE")}
    with (FOLDER / "steps.jsonl").open("a") as file:
        file.write(json.dumps(line) + "\n")
    time.sleep(float(os.environ.get("STEP_SECONDS", 0)))


def write(bucket, name, pieces, real=Bucket.write):
    if "/head-" in name:
        hold(f"save-{name.split('/')[1].removeprefix('step-')}")
    real(bucket, name, pieces)


if __name__ == "__main__":
    Bucket.write = write
    with before_each_step(note):
        main()
