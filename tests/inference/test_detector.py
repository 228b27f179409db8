import hashlib
import io
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

import oneflow_face
from oneflow_face.data.datasets.open import open_images
from oneflow_face.data.datasets.options import SourceOptions
from oneflow_face.data.formats.pairs import read_pair_set, write_bin
from oneflow_face.data.images.decode import decode
from oneflow_face.data.images.photo import Photo, TurnedPhoto
from oneflow_face.errors import UserError
from oneflow_face.inference import detector as module
from oneflow_face.inference.detector import DetectedImages, NoFaceError, open_detector
from oneflow_face.inference.detector_network import DetectorNetwork
from oneflow_face.inference.images import GivenImages
from oneflow_face.prepare.convert.convert import convert
from oneflow_face.prepare.make_pairs import make_pairs

PEOPLE = ("Abdullah_Gul", "Tara_Reid")


@pytest.fixture(scope="module")
def yunet(shared_data):
    return shared_data / "models" / "yunet_s_640_640.onnx"


@pytest.fixture(scope="module")
def detector(yunet):
    return open_detector(yunet)


@pytest.fixture(scope="module")
def model(shared_data, yunet):
    return oneflow_face.load_model(shared_data / "models" / "edgeface_xs.onnx", detector=yunet)


@pytest.fixture(scope="module")
def files(shared_data):
    """Two photos of one person, and one of another."""
    first, second = (sorted(shared_data.glob(f"lfw_photos/people/{n}/*")) for n in PEOPLE)
    return [*first[:2], second[0]]


@pytest.fixture(scope="module")
def portrait(files):
    return Image.open(files[2]).convert("RGB")


def scene(size, *pasted):
    canvas = Image.new("RGB", size, (90, 120, 100))
    for picture, side, (x, y) in pasted:
        canvas.paste(picture.resize((side, side)), (x - side // 2, y - side // 2))
    return canvas


def jpeg(picture, orientation=1):
    file, exif = io.BytesIO(), Image.Exif()
    exif[0x0112] = orientation
    picture.save(file, "JPEG", exif=exif, quality=92)
    return file.getvalue()


@pytest.fixture
def photos(tmp_path, files, portrait):
    root = tmp_path / "photos"
    for name in ("gul", "reid"):
        (root / name).mkdir(parents=True)
    for name, file in zip(("gul/1", "gul/2", "reid/1"), files, strict=True):
        alone = Image.open(file).crop((30, 20, 120, 130))
        (root / f"{name}.jpg").write_bytes(jpeg(alone))
    both = scene((400, 300), (portrait, 200, (200, 150)), (portrait, 110, (55, 60)))
    (root / "reid/2.jpg").write_bytes(jpeg(both))
    (root / "reid/wall.jpg").write_bytes(jpeg(scene((200, 100))))
    return root


@pytest.mark.parametrize(("side", "tilt"), [(130, 25), (2000, -35)])
def test_a_tilted_face_in_a_turned_12_megapixel_photo_is_the_same_face(model, portrait, side, tilt):
    leaning = portrait.rotate(tilt, Image.Resampling.BICUBIC)
    stored = scene((4032, 3024), (leaning.transpose(Image.Transpose.ROTATE_90), side, (2500, 1100)))
    large, small = model.embed([jpeg(stored, orientation=6), portrait], normalise=True)
    assert large @ small > 0.85


@pytest.mark.parametrize("turns", [1, 2, 3])
def test_a_photo_that_is_turned_without_a_tag_gives_the_upright_face(detector, shared_data, turns):
    files = sorted(shared_data.glob("lfw_photos/people/*/*.jpg"))
    # These heads lean, so a quarter turn leaves them within the detector's reach.
    leaning = [file for file in files if file.stem in ("Augustin_Calleri_0001", "Noah_Wyle_0002")]
    for file in files[::80] + leaning:
        pixels = decode(file.read_bytes())
        upright, turned = (detector.aligned(np.rot90(pixels, n), 112)[0] for n in (0, turns))
        assert np.abs(turned - upright.astype(int)).mean() < 2, file


@pytest.mark.parametrize("turns", [1, 2, 3])
def test_the_main_face_of_a_large_turned_photo_is_taken(model, files, portrait, turns):
    both = scene((1600, 1200), (portrait, 400, (900, 500)), (Image.open(files[0]), 250, (200, 900)))
    stored = jpeg(both.rotate(90 * turns, expand=True))
    turned, upright = model.embed([stored, portrait], normalise=True)
    assert turned @ upright > 0.9


@pytest.mark.parametrize("size", [(92, 112), (30, 36), (460, 560)])
def test_grey_close_ups_of_any_size_are_found_either_way_up(detector, shared_data, size):
    for name in ("s1/2", "s2/1", "s3/1", "s4/1"):
        pixels = np.asarray(Image.open(shared_data / f"orl/{name}.pgm").convert("RGB").resize(size))
        for turns in (0, 2):
            heights = detector.find(Photo(np.rot90(pixels, turns)))[0].landmarks.imag / size[1]
            # The eyes lie about half way down these photos, and the mouth about three quarters.
            expected = [0.46, 0.46, 0.62, 0.77, 0.77]
            assert (1 - heights if turns else heights) == pytest.approx(expected, abs=0.1), name


def test_a_face_that_is_the_same_either_way_up_is_left_out(detector, portrait):
    pixels = np.asarray(portrait)
    with pytest.raises(NoFaceError, match="no face"):
        detector.aligned(pixels // 2 + np.rot90(pixels, 2) // 2, 112)


def test_a_clear_upright_face_takes_two_runs_of_the_network(detector, portrait, monkeypatch):
    runs, run = [], DetectorNetwork.__call__
    monkeypatch.setattr(DetectorNetwork, "__call__", lambda *given: runs.append(1) or run(*given))
    detector.aligned(np.asarray(portrait), 112)
    assert len(runs) == 2


@pytest.mark.parametrize("turns", range(4))
def test_a_turned_photo_shows_what_turned_pixels_do(turns):
    pixels = np.random.default_rng(0).integers(256, size=(20, 30, 3), dtype=np.uint8)
    turned, expected = TurnedPhoto(Photo(pixels), turns), np.rot90(pixels, turns)
    assert np.array_equal(turned.scaled(1), expected)
    assert np.array_equal(turned.view(1, -2 - 3j, 16), expected[3:19, 2:18])


def test_faces_that_an_earlier_search_cached_are_not_reused(yunet, detector, monkeypatch):
    current = detector.digest
    assert current != hashlib.sha256(yunet.read_bytes()).hexdigest()
    monkeypatch.setattr(module, "VERSION", module.VERSION + 1)
    assert open_detector(yunet).digest != current


def test_a_face_that_fills_the_picture_is_found(model, portrait):
    tight = portrait.crop((42, 42, 108, 112)).resize((900, 950))
    crop, whole = model.embed([tight, portrait], normalise=True)
    assert crop @ whole > 0.7


@pytest.mark.parametrize(
    ("sides", "taken"), [((200, 200), 400), ((200, 240), 400), ((80, 240), 120)]
)
def test_the_large_central_face_is_taken(detector, portrait, sides, taken):
    both = scene((800, 400), (portrait, sides[0], (400, 200)), (portrait, sides[1], (120, 200)))
    face, count = detector.find(Photo(np.asarray(both)))
    assert abs(face.centre - complex(taken, 200)) < 20
    assert count == 2 or sides[0] < sides[1] / 2


def test_a_face_where_tiles_meet_counts_once(detector, portrait):
    face, count = detector.find(Photo(np.asarray(scene((1150, 200), (portrait, 64, (620, 100))))))
    assert count == 1
    assert abs(face.centre - (620 + 100j)) < 6


@pytest.mark.parametrize("shape", [(1, 1), (2, 900), (130, 20), (300, 200)])
def test_a_photo_with_no_face_is_never_used_whole(detector, shape):
    with pytest.raises(NoFaceError, match="no face"):
        detector.aligned(np.full((*shape, 3), 99, np.uint8), 112)


def test_a_tiny_face_is_refused(detector, portrait):
    with pytest.raises(NoFaceError, match="too small"):
        detector.aligned(np.asarray(scene((120, 120), (portrait, 42, (60, 60)))), 112)


def test_remembered_photos_are_searched_once_and_give_equal_pixels(detector, portrait, monkeypatch):
    # The search decodes the first photo more finely than a face of 32 pixels needs.
    photos = [jpeg(scene((900, 700), (portrait, 300, (450, 350)))), jpeg(scene((120, 120)))]
    expected = [detector.aligned(photos[0], size)[0] for size in (112, 32)]
    searched, find = [], detector.find
    monkeypatch.setattr(detector, "find", lambda photo: searched.append(photo) or find(photo))
    images = DetectedImages(GivenImages(photos), detector, remember=True)
    for face in expected:
        images.load(0, out := np.empty_like(face))
        assert np.array_equal(out, face)
        with pytest.raises(NoFaceError, match="no face was found"):
            images.load(1, out)
    assert (len(searched), images.no_face) == (2, {1})


def test_threads_wait_while_too_many_pixels_are_at_work(detector, portrait, monkeypatch):
    monkeypatch.setattr(module, "_PIXELS_AT_ONCE", 2.5 * module._WORKSPACE_PIXELS)
    alone, find = detector.aligned(np.asarray(portrait), 112)[0], detector.find
    seats = threading.Semaphore(2)

    def seated(photo):
        assert seats.acquire(blocking=False)
        try:
            return find(photo)
        finally:
            seats.release()

    monkeypatch.setattr(detector, "find", seated)
    with ThreadPoolExecutor(16) as pool:
        faces = list(pool.map(detector.aligned, [np.asarray(portrait)] * 32, [112] * 32))
    assert all(np.array_equal(face, alone) for face, _ in faces)


def test_convert_aligns_counts_and_lists(photos, detector, yunet, tmp_path):
    facts = convert([photos], tmp_path / "data", detector=yunet)
    assert [facts[key] for key in ("images", "no_face", "several_faces")] == [4, 1, 1]
    assert "wall.jpg,no face was found" in (tmp_path / "data/skipped.csv").read_text()
    dataset = open_images(tmp_path / "data")
    for row in range(4):
        face = detector.aligned((photos / dataset.name(row)).read_bytes(), 112)[0]
        assert np.abs(decode(dataset.image(row)) - face.astype(int)).mean() < 2


def test_packed_photos_are_aligned_too(photos, yunet, tmp_path):
    convert([photos], tmp_path / "whole", image_size=300)
    assert convert([tmp_path / "whole"], tmp_path / "data", detector=yunet)["no_face"] == 1
    assert "(reid/wall.jpg)" in (tmp_path / "data/skipped.csv").read_text()
    assert decode(open_images(tmp_path / "data").image(0)).shape == (112, 112, 3)


def test_embed_leaves_out_any_number_of_faceless_photos(program, shared_data, photos, yunet, model):
    out, edgeface = photos.with_name("e.npy"), shared_data / "models" / "edgeface_xs.onnx"
    done = program(
        "embed", edgeface, photos, out, "--detector", yunet, "--max-bad-images", 0, "--json"
    )
    result = json.loads(done.stdout)
    assert [result[key] for key in ("images", "left_out", "no_face", "several_faces")] == [
        4,
        1,
        1,
        1,
    ]
    assert "wall.jpg: no face was found" in done.stderr
    embeddings, names = model.embed_folder(photos)
    assert names == out.with_suffix(".names.txt").read_text().split()
    assert np.load(out) == pytest.approx(embeddings, abs=1e-4)
    with pytest.raises(UserError, match=r"wall\.jpg: no face"):
        model.embed([photos / "gul/1.jpg", photos / "reid/wall.jpg"])


@pytest.mark.parametrize("kind", ["folder", "list", "bin"])
def test_pairs_go_without_their_faceless_photos(photos, yunet, tmp_path, kind):
    names = ["gul/1", "gul/2", "gul/1", "reid/wall", "gul/1", "reid/1", "reid/1", "reid/2"]
    names, same = [f"{name}.jpg" for name in names], [1, 0, 0, 1]
    (photos / "list").write_text("\n".join(map("{} {} {}".format, names[::2], names[1::2], same)))
    write_bin(tmp_path / "raw.bin", [(photos / name).read_bytes() for name in names], same)
    source = {"folder": photos, "list": photos / "list", "bin": tmp_path / "raw.bin"}[kind]
    report = make_pairs(source, tmp_path / "out.bin", folds=1, detector=yunet)
    assert (report.pairs, report.resized) == (4 if kind == "folder" else 3, 0)
    assert report.detection == {"no_face": 1, "several_faces": 1}
    assert sum("no face was found" in line for line in report.skipped) == 1
    made = read_pair_set(tmp_path / "out.bin")
    assert {decode(image).shape for image in made.images} == {(112, 112, 3)}
    assert made.same.sum() == 2


@pytest.mark.parametrize("kind", ["convert", "folder", "list"])
def test_many_faceless_photos_need_max_missing(photos, yunet, tmp_path, kind):
    lines = ["gul/1.jpg gul/2.jpg 1", "gul/1.jpg reid/1.jpg 0"]
    for number in range(11):
        (photos / f"reid/wall{number}.jpg").write_bytes(jpeg(scene((40, 40))))
        lines.append(f"gul/1.jpg reid/wall{number}.jpg 0")
    (photos / "list").write_text("\n".join(lines))

    def run(**options):
        if kind == "convert":
            return convert([photos], tmp_path / "data", detector=yunet, **options)["no_face"]
        source = photos if kind == "folder" else photos / "list"
        report = make_pairs(source, tmp_path / "out.bin", folds=1, detector=yunet, **options)
        return report.detection["no_face"]

    with pytest.raises(UserError, match=r"No face was found in 1[12] .* --max-missing 0\.7"):
        run()
    assert run(reading=SourceOptions(max_missing=0.8)) == (11 if kind == "list" else 12)


def test_a_bgr_model_is_given_the_channels_reversed(shared_data, portrait):
    path, pixels = shared_data / "models" / "edgeface_xs.onnx", np.asarray(portrait)
    reversed_by_hand = oneflow_face.load_model(path).embed(pixels[..., ::-1].copy())
    assert oneflow_face.load_model(path, bgr=True).embed(pixels) == pytest.approx(reversed_by_hand)


@pytest.mark.slow
def test_lfw_photos_score_as_aligned_faces_should(program, shared_data, yunet):
    photos, edgeface = shared_data / "lfw_photos", shared_data / "models" / "edgeface_xs.onnx"
    options = ("--images", photos / "people", "--detector", yunet, "--json")
    done = program("eval", edgeface, photos / "pairs.txt", *options)
    (result,) = json.loads(done.stdout).values()
    assert result["accuracy"] >= 0.985
