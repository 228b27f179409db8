"""Time convert on plain WebDataset shards beside a tarfile loop that only reads them.

    python benchmarks/measure_containers.py /dev/shm --realistic 200000 --tiny 200000 2000000

It prints one JSON object for each dataset, with the medians of --runs interleaved runs. All files
go in a temporary folder inside FOLDER.
"""

import argparse
import json
import shutil
import statistics
import sys
import tarfile
import tempfile
from pathlib import Path

from measure_data import PROGRAM, REAL_SIDE, TINY_SIDE, timed

from oneflow_face.bench.loading import draw_jpegs

SHARD_IMAGES = 12_500
IMAGES_PER_PERSON = 50
READ = """
import pathlib, sys, tarfile
for shard in sorted(pathlib.Path(sys.argv[1]).iterdir()):
    with tarfile.open(shard) as tar:
        for member in tar:
            tar.extractfile(member).read()
"""


def write_shards(folder: Path, images: int, side: int, *, pax: bool) -> None:
    """With `pax`, a member has the second header that webdataset's writer gives it for its time."""

    def header(name: str, size: int) -> bytes:
        member = tarfile.TarInfo(name)
        member.size, member.mtime = size, 0.5 if pax else 0
        return member.tobuf()

    folder.mkdir()
    jpegs = draw_jpegs(64, side)
    for first in range(0, images, SHARD_IMAGES):
        with (folder / f"faces-{first // SHARD_IMAGES:04}.tar").open("wb") as shard:
            for row in range(first, min(first + SHARD_IMAGES, images)):
                files = {"cls": b"%d" % (row // IMAGES_PER_PERSON), "jpg": jpegs[row % len(jpegs)]}
                for suffix, data in files.items():
                    shard.write(header(f"{row:08}.{suffix}", len(data)))
                    shard.write(data + bytes(-len(data) % tarfile.BLOCKSIZE))
            shard.write(bytes(2 * tarfile.BLOCKSIZE))


def measure(folder: Path, side: int, runs: int, *, beside_loop: bool) -> dict[str, object]:
    """Time the shards in `folder/shards`."""
    shards, packed = folder / "shards", folder / "packed"
    commands = {"convert": (*PROGRAM, "convert", shards, packed, "--image-size", side)}
    if beside_loop:
        commands["tarfile"] = (sys.executable, "-c", READ, shards)
    results: dict[str, list[dict[str, float]]] = {name: [] for name in commands}
    for _ in range(runs):
        for name, command in commands.items():
            results[name].append(timed(*command))
        shutil.rmtree(packed)
    return {
        "size_mb": round(sum(shard.stat().st_size for shard in shards.iterdir()) / 2**20),
        **{
            name: {key: statistics.median(run[key] for run in each) for key in each[0]}
            for name, each in results.items()
        },
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path, metavar="FOLDER")
    parser.add_argument("--realistic", type=int, nargs="*", default=[200_000], help="112x112 sets")
    parser.add_argument(
        "--tiny", type=int, nargs="*", default=[200_000, 2_000_000], help="16x16 sets, for growth"
    )
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--pax", action="store_true", help="write headers as webdataset does")
    given = parser.parse_args()
    if not given.folder.is_dir():
        parser.error(f"{given.folder} is not a folder")
    if min(given.runs, *given.realistic, *given.tiny, 1) < 1:
        parser.error("every count must be at least 1")
    for side, counts in ((REAL_SIDE, given.realistic), (TINY_SIDE, given.tiny)):
        for images in counts:
            with tempfile.TemporaryDirectory(prefix="measure-shards-", dir=given.folder) as name:
                write_shards(Path(name, "shards"), images, side, pax=given.pax)
                figures = measure(Path(name), side, given.runs, beside_loop=side == REAL_SIDE)
                print(json.dumps({"images": images, "side": side, **figures}), flush=True)


if __name__ == "__main__":
    main()
