"""Measure what `audit` finds of planted faults, and how its cost grows with the dataset.

    python benchmarks/measure_audit.py planted SOURCE MODEL --seed 1
    python benchmarks/measure_audit.py growth --images 100000 200000 400000

Each prints JSON. SOURCE holds aligned faces, or faces that `--affine` aligns.
"""

import argparse
import csv
import io
import json
import tempfile
import time
import tracemalloc
from collections import defaultdict
from pathlib import Path
from unittest import mock

import numpy as np
from PIL import Image, ImageFilter

from oneflow_face.data.datasets.open import open_images
from oneflow_face.data.formats.pairs import write_bin
from oneflow_face.inference.embed import unit
from oneflow_face.prepare.audit.audit import Request, audit
from oneflow_face.prepare.audit.examine import examine
from oneflow_face.prepare.audit.people import nearest
from oneflow_face.prepare.audit.quality import junk_scores
from oneflow_face.prepare.audit.store import RECORD, SIGNATURE_SIDE, USABLE, Store

SHARE, SIZE = 0.02, 112
HELD_OUT = 0.1
"""This share of the people leaves the dataset, to be the test set and to give half the outliers."""

Face = tuple[str, Image.Image]


def read_people(source: Path, affine: list[float] | None) -> dict[str, list[Face]]:
    images, people = open_images(source), defaultdict(list)
    pixels = np.empty((SIZE, SIZE, 3), np.uint8)
    for row, label in enumerate(images.labels.tolist()):
        images.load(row, pixels)
        face = Image.fromarray(pixels.copy())
        if affine:
            back = np.linalg.inv(np.reshape([*affine, 0, 0, 1], (3, 3)))[:2].ravel().tolist()
            face = face.transform(
                face.size, Image.Transform.AFFINE, back, Image.Resampling.BILINEAR
            )
        people[f"p{label}"].append((f"{row}.jpg", face))
    return people


def jpeg(face: Image.Image, quality: int = 95) -> bytes:
    face.save(file := io.BytesIO(), "JPEG", quality=quality)
    return file.getvalue()


def copied(face: Image.Image, random: np.random.Generator) -> Image.Image:
    """Return the face as it is, resized, re-encoded, or both."""
    if random.random() < 0.6:
        side = int(random.integers(56, 225))
        face = face.resize((side, side), Image.Resampling(random.choice([1, 2, 3])))
    if random.random() < 0.6:
        face = Image.open(io.BytesIO(jpeg(face, int(random.integers(30, 90)))))
    return face


def degrade(face: Image.Image, way: int, random: np.random.Generator) -> Image.Image:
    pixels, corner = np.asarray(face), int(random.integers(20, 36))
    ways = [
        lambda: np.asarray(face.filter(ImageFilter.GaussianBlur(random.uniform(5, 10)))),
        lambda: np.asarray(face.resize((7, 7)).resize(face.size, Image.Resampling.NEAREST)),
        lambda: np.asarray(face.crop((0, 0, corner, corner)).resize(face.size)),
        lambda: pixels + random.normal(0, 150, pixels.shape),
        lambda: pixels * 0.015 + random.normal(0, 2, pixels.shape),
        lambda: pixels * 8.0 + 170,
        lambda: np.where(np.arange(SIZE)[:, None, None] > 30, random.integers(0, 256, 3), pixels),
        lambda: np.zeros_like(pixels) + random.integers(0, 256, 3),
    ]
    return Image.fromarray(ways[way % len(ways)]().clip(0, 255).astype(np.uint8))


def plant(people: dict[str, list[Face]], folder: Path, seed: int) -> dict[str, list[set[str]]]:
    """Write `faces/` and `test.bin`. Each fault is the set of names that a finding may give."""
    random, truth = np.random.default_rng(seed), defaultdict(list)
    names = random.permutation([name for name in people if len(people[name]) > 1]).tolist()
    tested = [people.pop(names.pop()) for _ in range(round(HELD_OUT * len(people)))]
    impostors = [faces[0] for faces in tested]
    each = round(SHARE * sum(map(len, people.values())))
    for _ in range(round(SHARE * len(people))):
        for kind in ("alias", "overlap"):
            name = names.pop()
            faces = [people[name][at] for at in random.permutation(len(people[name]))]
            people[name], taken = faces[len(faces) // 2 :], faces[: len(faces) // 2]
            if kind == "alias":
                people[f"{name}b"] = taken
            else:
                tested.append(taken)
            truth[kind].append({name, f"{name}b"})

    # A fault is as likely in one image as in another. No image has two.
    places = [(name, face) for name in names for face in people[name]]
    places = [places[at] for at in random.permutation(len(places))]
    for number in range(each):
        name, (file, face) = places.pop()
        owner = places.pop()[0] if number % 4 == 0 else name
        people[owner].append((f"copy_{file}", copied(face, random)))
        truth["duplicate"].append({f"{name}/{file}", f"{owner}/copy_{file}"})

        name, (file, face) = places.pop()
        people[name].remove((file, face))
        people[name].append((file, degrade(face, number, random)))
        truth["quality"].append({f"{name}/{file}"})

        if number % 2 and impostors:
            name, (file, face) = "", impostors.pop()
        else:
            name, (file, face) = places.pop()
            people[name].remove((file, face))
        while (owner := places.pop()[0]) == name:
            pass
        people[owner].append((file, face))
        truth["outlier"].append({f"{owner}/{file}"})

    write_people(people, folder / "faces")
    pairs = [(faces[0], face) for faces in tested for face in faces[1:4] or faces]
    write_bin(
        folder / "test.bin", [jpeg(f) for pair in pairs for _, f in pair], [True] * len(pairs)
    )
    return truth


def write_people(people: dict[str, list[Face]], folder: Path) -> None:
    for name, faces in people.items():
        (folder / name).mkdir(parents=True)
        for file, face in faces:
            (folder / name / file).write_bytes(jpeg(face))


def tally(findings: Path, truth: dict[str, list[set[str]]]) -> dict[str, dict[str, float]]:
    """Compute recall and precision. A finding of another kind, or a real fault, is false."""
    with findings.open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    result = {}
    for kind, faults in truth.items():
        named = [row["image"] or row["person"] for row in rows if row["kind"] == kind]
        acted = [
            row["image"] or row["person"] for row in rows if row["kind"] == kind and row["action"]
        ]
        found = sum(not fault.isdisjoint(named) for fault in faults)
        result[kind] = {
            "planted": len(faults),
            "findings": len(named),
            "with_action": len(acted),
            "planted_with_action": sum(not fault.isdisjoint(acted) for fault in faults),
            "recall": round(found / len(faults), 3),
            "precision": round(found / max(len(named), 1), 3),
        }
    return result


def planted(options: argparse.Namespace, folder: Path) -> None:
    truth = plant(read_people(options.source, options.affine), folder, options.seed)
    paths = str(folder / "faces"), str(folder / "audit"), options.model
    result = audit(Request(*paths, [str(folder / "test.bin")], batch_size=16))
    print(json.dumps(tally(Path(result["findings"]), truth) | {"audit": result}))


def synthetic(folder: Path, images: int, each: int, width: int) -> Store:
    """Make a store with genuine cosines of 0.6, and `SHARE` each of misfiled and copied images."""
    random = np.random.default_rng(0)
    store = Store(folder, np.arange(images, dtype=np.int32) // each, width)
    store.prepare({}, np.zeros((1, width)))
    for chunk in store.chunks():
        people, count = store.people[chunk] - store.people[chunk.start], chunk.stop - chunk.start
        people = np.where(random.random(count) < SHARE, random.permutation(people), people)
        centres = random.standard_normal((people.max() + 1, width), np.float32)
        embeddings = centres[people] + 0.82 * random.standard_normal((count, width), np.float32)
        signatures = random.integers(-100, 100, (count, SIGNATURE_SIDE**2), np.int8)
        copies, originals = random.integers(count, size=(2, round(SHARE * count)))
        embeddings[copies], signatures[copies] = embeddings[originals], signatures[originals] + 1
        records = np.zeros(count, RECORD)
        records["pixels"], records["state"] = range(chunk.start, chunk.stop), USABLE
        embeddings = unit(embeddings, np.float32).astype(np.float16)
        store.write(chunk.start, signatures=signatures, embeddings=embeddings, records=records)
    return store


def growth(options: argparse.Namespace, folder: Path) -> None:
    """Print the CPU seconds and the memory that the work after the scan takes."""
    degraded = unit(np.random.default_rng(1).normal(size=(72, options.width)), np.float32)
    for images in options.images:
        store = synthetic(folder / str(images), images, options.per_person, options.width)
        searches = {}

        def timed_search(title: str, queries, gallery, searches=searches, **more):
            started, found = time.process_time(), nearest(title, queries, gallery, **more)
            seconds = round(time.process_time() - started, 2)
            searches[title] = {"dot_products": len(queries) * len(gallery), "seconds": seconds}
            return found

        if options.memory:
            tracemalloc.start()
        started = time.process_time()
        with mock.patch("oneflow_face.prepare.audit.examine.nearest", timed_search):
            found = examine(store, junk_scores(store, degraded, np.full(len(degraded), -1)))
        rest = time.process_time() - started - sum(one["seconds"] for one in searches.values())
        result = {"images": images, "people": len(store.labels), "other_seconds": round(rest, 2)}
        if options.memory:
            result["peak_mb"] = tracemalloc.get_traced_memory()[1] >> 20
            tracemalloc.stop()
        print(json.dumps(result | searches | {one.kind: len(one.findings) for one in found}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--keep", type=Path, help="work in this new folder, and leave it")
    commands = parser.add_subparsers(required=True)
    faults = commands.add_parser("planted")
    faults.add_argument("source", type=Path)
    faults.add_argument("model")
    faults.add_argument("--seed", type=int, default=1)
    faults.add_argument("--affine", type=float, nargs=6, help="a 2x3 map onto the template")
    faults.set_defaults(run=planted)
    sizes = commands.add_parser("growth")
    sizes.add_argument("--images", type=int, nargs="+", required=True)
    sizes.add_argument("--per-person", type=int, default=21)
    sizes.add_argument("--width", type=int, default=512)
    sizes.add_argument("--memory", action="store_true", help="trace allocations, which is slower")
    sizes.set_defaults(run=growth)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if options.keep:
            options.keep.mkdir(parents=True)
        options.run(options, options.keep or Path(folder))


if __name__ == "__main__":
    main()
