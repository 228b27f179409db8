"""Measure `--detector` on PHOTOS/people/, a folder for each, and PHOTOS/pairs.txt, as LFW has it.

    python benchmarks/measure_detector.py speed PHOTOS DETECTOR
    python benchmarks/measure_detector.py accuracy PHOTOS DETECTOR MODEL [--pasted]
    python benchmarks/measure_detector.py turns FOLDER DETECTOR MODEL

`speed` times one thread from file bytes to the aligned face, in CPU time, beside OpenCV's own
YuNet, and compares their landmarks. `--pasted` first pastes each photo, scaled and tilted, into
a 12-megapixel JPEG that is stored on its side or upside down. These are made as they are read.

`turns` takes any folder of upright photos, and stores each turned by 0, 90, 180 and 270 degrees,
without an EXIF tag. A face is right if MODEL finds it to be the face of the upright photo.
"""

import argparse
import io
import json
import time
from collections import Counter
from pathlib import Path
from unittest.mock import patch

import numpy as np
from PIL import Image
from simplejpeg import encode_jpeg

from oneflow_face.data.datasets.open import open_images
from oneflow_face.data.formats.lists.pair_list import read_pair_list
from oneflow_face.data.images.align import TEMPLATE
from oneflow_face.data.images.decode import decode
from oneflow_face.data.images.photo import Photo
from oneflow_face.inference.detector import Detector, NoFaceError, open_detector
from oneflow_face.inference.detector_network import DetectorNetwork
from oneflow_face.inference.embed import unit
from oneflow_face.inference.model import open_model
from oneflow_face.weights.source import ModelSource

WIDTH, HEIGHT = 4032, 3024
SAME_FACE = 0.8
QUARTER_TURNS = {3: 2, 6: 1, 8: 3}
"""For an EXIF orientation, how far anticlockwise the picture is stored."""


def pasted(photo: bytes, seed: int, backgrounds: dict[int, np.ndarray]) -> bytes:
    """1 to 8 times as large, tilted up to 30 degrees, in the middle half of the picture."""
    random = np.random.default_rng(seed)
    turn = int(random.choice(list(QUARTER_TURNS)))
    if turn not in backgrounds:
        blotches = np.random.default_rng(turn).integers(40, 216, (48, 64, 3), np.uint8)
        smooth = Image.fromarray(blotches).resize((WIDTH, HEIGHT), Image.Resampling.BICUBIC)
        backgrounds[turn] = np.asarray(smooth)
    small = Image.open(io.BytesIO(photo)).convert("RGBA")
    side = round(small.width * 8 ** random.random())
    angle = random.uniform(-30, 30) + 90 * QUARTER_TURNS[turn]
    patch = small.resize((side, side), Image.Resampling.BICUBIC)
    patch = np.asarray(patch.rotate(angle, Image.Resampling.BILINEAR, expand=True))
    top, left = (
        int(np.clip(whole * random.uniform(0.25, 0.75) - len(patch) / 2, 0, whole - len(patch)))
        for whole in (HEIGHT, WIDTH)
    )
    stored = backgrounds[turn].copy()
    under = stored[top : top + patch.shape[0], left : left + patch.shape[1]]
    np.copyto(under, patch[..., :3], where=patch[..., 3:] > 127)
    jpeg, exif = encode_jpeg(stored, quality=90, colorsubsampling="420"), Image.Exif()
    exif[0x0112] = turn
    segment = exif.tobytes()
    return jpeg[:2] + b"\xff\xe1" + (len(segment) + 2).to_bytes(2, "big") + segment + jpeg[2:]


def accuracy(folder: Path, detector: Detector, model_path: Path, paste: bool, every: int) -> dict:
    """Ten folds, with the mirror image added. A pair with a faceless photo counts as an error."""
    pairs, model = (
        read_pair_list(folder / "pairs.txt", folder / "people")[::every],
        open_model(ModelSource(model_path)),
    )
    files = sorted({file for pair in pairs for file in (pair.first, pair.second)})
    features, backgrounds, several, seconds = {}, {}, 0, 0.0
    for seed, file in enumerate(files):
        photo = pasted(file.read_bytes(), seed, backgrounds) if paste else file.read_bytes()
        start = time.process_time()
        try:
            face, count = detector.aligned(photo, model.image_size)
        except NoFaceError:
            continue
        finally:
            seconds += time.process_time() - start
        several += count > 1
        features[file] = unit(model.embed(np.stack([face, face[:, ::-1]])).sum(0)[None])[0]
    same = np.array([pair.same for pair in pairs])
    lost = np.array([not {pair.first, pair.second} <= features.keys() for pair in pairs])
    cosines = np.array(
        [np.sum(features.get(p.first, 0) * features.get(p.second, 0)) for p in pairs]
    )
    right = ((cosines > np.linspace(-1, 1, 401)[:, None]) == same) & ~lost  # (thresholds, pairs)
    fold = np.arange(len(pairs)) % 10
    scores = [right[right[:, fold != k].sum(1).argmax(), fold == k].mean() for k in range(10)]
    return {
        "accuracy": float(np.mean(scores)),
        "photos": len(files),
        "no_face": len(files) - len(features),
        "several_faces": several,
        "photos_per_s": len(files) / seconds,
    }


def turns(folder: Path, detector: Detector, model_path: Path, every: int) -> dict:
    """Count the outcomes at each angle, and the network's runs and pixels for each photo."""
    model, images = open_model(ModelSource(model_path)), open_images(folder)
    photos = [decode(images.image(row)) for row in range(0, len(images), every)]
    pixels, run = [], DetectorNetwork.__call__

    def counted(network: DetectorNetwork, picture: np.ndarray) -> list:
        pixels.append(picture.shape[0] * picture.shape[1])
        return run(network, picture)

    def outcome(photo: np.ndarray, upright: np.ndarray | None) -> tuple[str, np.ndarray | None]:
        try:
            face = detector.aligned(photo, model.image_size)[0]
        except NoFaceError:
            return "left_out", None
        if upright is None:
            return "found", face
        if np.abs(face.astype(int) - upright).mean() < 1:
            return "right", face
        one, other = unit(model.embed(np.stack([face, upright])))
        return "right" if one @ other >= SAME_FACE else "wrong", face

    results, uprights = {}, [None] * len(photos)
    with patch.object(DetectorNetwork, "__call__", counted):
        for turn in range(4):
            pixels.clear()
            turned = (np.ascontiguousarray(np.rot90(photo, turn)) for photo in photos)
            outcomes, faces = zip(*map(outcome, turned, uprights), strict=True)
            uprights = uprights if turn else faces
            results[90 * turn] = Counter(outcomes) | Counter(
                runs=len(pixels) / len(photos), pixels=sum(pixels) // len(photos)
            )
    return results


def speed(folder: Path, detector: Detector, every: int) -> dict:
    import cv2

    cv2.setNumThreads(1)
    photos = [file.read_bytes() for file in sorted(folder.glob("people/*/*.jpg"))[::every]]
    theirs = cv2.FaceDetectorYN.create(str(detector.path), "", (150, 150), 0.6)
    template = np.float32(TEMPLATE)
    seconds, distances = {"ours": 0.0, "opencv": 0.0}, []
    for photo in photos:
        start = time.process_time()
        detector.aligned(photo, 112)
        middle = time.process_time()
        pixels = cv2.imdecode(np.frombuffer(photo, np.uint8), cv2.IMREAD_COLOR)
        theirs.setInputSize(pixels.shape[1::-1])
        if (found := theirs.detect(pixels)[1]) is not None:
            faces = found[:, 4:14].reshape(-1, 5, 2)
            points = min(faces, key=lambda face: np.abs(face - len(pixels) / 2).mean())
            cv2.warpAffine(pixels, cv2.estimateAffinePartial2D(points, template)[0], (112, 112))
        seconds["ours"] += middle - start
        seconds["opencv"] += time.process_time() - middle
        if found is not None:
            ours = detector.find(Photo(photo))[0].landmarks
            distances.append(np.abs(ours - points @ (1, 1j)).mean())
    return {f"{name}_photos_per_s": len(photos) / total for name, total in seconds.items()} | {
        "median_pixels_between_landmarks": float(np.median(distances)),
        "other_face_than_opencv": int(np.sum(np.array(distances) > 20)),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["speed", "accuracy", "turns"])
    parser.add_argument("photos", type=Path)
    parser.add_argument("detector")
    parser.add_argument("model", type=Path, nargs="?")
    parser.add_argument("--pasted", action="store_true")
    parser.add_argument("--every", type=int, default=1, help="Take only every nth pair or photo.")
    given = parser.parse_args()
    opened = open_detector(given.detector, "cpu")
    if given.what == "speed":
        print(json.dumps(speed(given.photos, opened, given.every)))
    elif given.what == "turns":
        print(json.dumps(turns(given.photos, opened, given.model, given.every)))
    else:
        print(json.dumps(accuracy(given.photos, opened, given.model, given.pasted, given.every)))
