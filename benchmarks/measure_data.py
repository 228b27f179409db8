"""Time convert, the index and a job's start-up as a dataset grows, and convert beside cp.

    python benchmarks/measure_data.py /dev/shm --records 500000 5000000 --realistic 200000

It prints one JSON object for each dataset. All files go in a temporary folder inside FOLDER.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from oneflow_face.bench.loading import draw_jpegs
from oneflow_face.data.formats.recordio.records import write_dataset

CLASSES = 100  # Fixed, so that start-up grows only with the records.
TINY_SIDE, REAL_SIDE = 16, 112
PROGRAM = (sys.executable, "-m", "oneflow_face")
OPEN = "import sys, oneflow_face.data.datasets.open as d; d.open_images(sys.argv[1])"


def timed(*command: object) -> dict[str, float]:
    """Wall time, with Python's own start, and the peak memory of the largest process."""
    with tempfile.TemporaryFile("w+") as output:
        started = time.perf_counter()
        process = subprocess.Popen([str(word) for word in command], stdout=output, stderr=output)
        _, status, usage = os.wait4(process.pid, 0)
        seconds, process.returncode = time.perf_counter() - started, status
        if status:
            output.seek(0)
            sys.exit(f"{process.args} failed:\n{output.read()}")
    return {"seconds": round(seconds, 2), "peak_memory_mb": round(usage.ru_maxrss / 1024)}


def write_source(folder: Path, records: int, side: int) -> None:
    jpegs = draw_jpegs(64, side)
    samples = ((n * CLASSES // records, jpegs[n % len(jpegs)]) for n in range(records))
    write_dataset(folder, samples, side)


def growth(folder: Path, records: int) -> dict[str, object]:
    source, packed = folder / "source", folder / "packed"
    write_source(source, records, TINY_SIDE)
    convert = timed(*PROGRAM, "convert", source, packed)
    shutil.rmtree(source)
    for path in (packed / "train").iterdir():
        if not path.name.startswith(("part-", "_SUCCESS")):
            path.unlink()  # The index that convert leaves.
    index = timed(sys.executable, "-c", OPEN, packed)
    job = [f"ofrecord_path={packed}", f"output={folder / 'run'}", f"image_size={TINY_SIDE}"]
    job += ["network=y1", "batch_size=8", "graph=False", "total_steps=1"]
    return {
        "convert": convert,
        "build_index": index,
        "open_indexed": timed(sys.executable, "-c", OPEN, packed),
        "train_one_step": timed(*PROGRAM, "train", "base", *job),
    }


def beside_cp(folder: Path, records: int) -> dict[str, object]:
    source = folder / "source"
    write_source(source, records, REAL_SIDE)
    size = (source / "train.rec").stat().st_size
    copy = timed("cp", "-r", "--reflink=never", source, folder / "copy")
    shutil.rmtree(folder / "copy")
    convert = timed(*PROGRAM, "convert", source, folder / "packed")
    ratio = round(convert["seconds"] / max(copy["seconds"], 0.01), 2)
    return {"size_mb": round(size / 2**20), "cp": copy, "convert": convert, "times_cp": ratio}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path, metavar="FOLDER")
    sizes = [50_000, 500_000, 5_000_000]
    parser.add_argument("--records", type=int, nargs="*", default=sizes, help="tiny-image sets")
    parser.add_argument("--realistic", type=int, nargs="*", default=[200_000], help="112x112 sets")
    given = parser.parse_args()
    if not given.folder.is_dir():
        parser.error(f"{given.folder} is not a folder")
    if any(count < CLASSES for count in given.records + given.realistic):
        parser.error(f"a set needs at least {CLASSES} records")
    for measure, counts in ((growth, given.records), (beside_cp, given.realistic)):
        for records in counts:
            with tempfile.TemporaryDirectory(prefix="measure-data-", dir=given.folder) as folder:
                print(
                    json.dumps({"records": records, **measure(Path(folder), records)}), flush=True
                )


if __name__ == "__main__":
    main()
