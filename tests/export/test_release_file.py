"""An exported file says how to use it, and `compare` follows it."""

import io
import json
import shutil
from itertools import combinations
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from PIL import Image

import oneflow_face
from oneflow_face import UserError, load_model
from oneflow_face.data.images.align import TEMPLATE
from oneflow_face.data.images.photo import Photo
from oneflow_face.demo.faces import draw_face
from oneflow_face.evaluation.thresholds import find_threshold_set, measure_thresholds
from oneflow_face.inference.detector import open_detector
from oneflow_face.inference.framing import MeanFace, framed_for
from oneflow_face.inference.model import Model
from oneflow_face.weights.onnx_metadata import Threshold, Thresholds
from tests.weights.foreign.makers import FACES

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")

from tests.export.foreign_files import SIZE, write  # noqa: E402

ARTEFACTS = Path(__file__).parents[1] / "release" / "artefacts"
PEOPLE, EACH = 40, 3
PIXELS = np.stack(
    [Image.open(io.BytesIO(draw_face(n // EACH, n % EACH, SIZE))) for n in range(PEOPLE * EACH)]
)


@pytest.fixture(scope="module")
def people(tmp_path_factory):
    folder = tmp_path_factory.mktemp("secret_set")
    for row, pixels in enumerate(PIXELS):
        (person := folder / f"Someone{row // EACH}").mkdir(exist_ok=True)
        Image.fromarray(pixels).save(person / f"{row}.png")
    return folder


@pytest.fixture
def shipped(call, people):
    write("theirs.onnx")
    return call("export", "theirs.onnx", "shipped.onnx", "--thresholds-from", people)


def cosines_by_hand(path):
    feed = ((PIXELS - 127.5) / 127.5).transpose(0, 3, 1, 2).astype(np.float32)
    session = onnxruntime.InferenceSession(path)
    (rows,) = session.run(None, {session.get_inputs()[0].name: feed})
    rows = rows / np.linalg.norm(rows.astype(np.float64), axis=1, keepdims=True)
    return rows @ rows.T


def assert_rates_hold(path, points):
    first, second = np.array(list(combinations(range(len(PIXELS)), 2))).T
    cosines, same = cosines_by_hand(path)[first, second], first // EACH == second // EACH
    assert [point["far"] for point in points] == [0.01, 0.1]
    for point in points:
        accepted = cosines > point["threshold"]
        assert accepted[~same].mean() == pytest.approx(point["far"], abs=2 / (~same).sum())
        assert accepted[same].mean() == pytest.approx(point["tar"], abs=1.1 / same.sum())


def edit(path, change):
    model = onnx.load(path)
    change(model)
    onnx.save(model, path)


def set_metadata(**changes):
    return lambda model: onnx.helper.set_model_props(
        model, {each.key: each.value for each in model.metadata_props} | changes
    )


def test_stored_thresholds_give_their_rates_and_inspect_shows_them(call, shipped):
    assert_rates_hold("shipped.onnx", shipped["thresholds"])
    facts = call("inspect", "shipped.onnx", "--verify")
    assert facts["thresholds"] == shipped["thresholds"]
    assert (facts["threshold_set"]["people"], facts["version"]) == (
        PEOPLE,
        oneflow_face.__version__,
    )
    left_eye = json.loads(facts["metadata"]["landmark_template"])[0]
    assert left_eye == pytest.approx(np.array([38.2946, 51.6963]) * SIZE / 112, abs=1e-4)
    text = call("inspect", "shipped.onnx", as_json=False)
    assert facts["threshold_set"]["checksum"] in text
    assert f"{facts['thresholds'][0]['threshold']:.4f}" in text


def test_thresholds_are_measured_after_quantisation_and_never_outlive_a_change(
    call, shipped, people
):
    assert call("export", "shipped.onnx", "copy.onnx")["thresholds"] == shipped["thresholds"]
    int8 = ("--int8", "--calibration", people)
    for words in (int8, ("--input-mean", "120", "--input-std", "127.5")):
        assert (
            call("export", "shipped.onnx", "new.onnx", "--overwrite", *words)["thresholds"] is None
        )
        assert b"thresholds" not in Path("new.onnx").read_bytes()
    result = call("export", "shipped.onnx", "int8.onnx", *int8, "--thresholds-from", people)
    assert result["thresholds"] != shipped["thresholds"]
    assert result["int8"]["bytes"] == Path("int8.onnx").stat().st_size
    assert_rates_hold("int8.onnx", result["thresholds"])
    assert call("inspect", "int8.onnx", "--verify")["thresholds"] == result["thresholds"]


def halve_filters(model):
    tensor = model.graph.initializer[0]
    tensor.raw_data = (np.frombuffer(tensor.raw_data, np.float32) / 2).tobytes()


@pytest.mark.parametrize(
    "change",
    [
        halve_filters,
        lambda model: setattr(model.graph.node[1], "op_type", "Tanh"),
        set_metadata(input_mean="100"),
        set_metadata(colour_order="BGR"),
    ],
)
def test_another_tools_change_voids_the_thresholds(call, shipped, messages, change):
    edit("shipped.onnx", change)
    assert load_model("shipped.onnx").compare(*FACES[:2])["same"] is None
    assert "changed since its thresholds" in messages.text
    assert call("export", "shipped.onnx", "again.onnx")["thresholds"] is None
    with pytest.raises(UserError, match="changed since"):
        call("inspect", "shipped.onnx", "--verify")


def test_moving_the_weights_to_another_file_is_no_change(call, shipped):
    onnx.save(onnx.load("shipped.onnx"), "split.onnx", save_as_external_data=True, location="data")
    assert call("inspect", "split.onnx", "--verify")["thresholds"] == shipped["thresholds"]
    assert call("export", "split.onnx", "whole.onnx")["thresholds"] == shipped["thresholds"]


def test_no_path_or_name_is_passed_on(call, people):
    def annotate(model):
        graph = model.graph
        graph.name = "/home/secret/graph"
        for part in (model, graph, graph.node[0], graph.input[0], graph.initializer[0]):
            part.doc_string = "File /home/secret/train.py"
            part.metadata_props.add(key="author", value="Someone")

    edit(write("secret.onnx"), annotate)
    call("export", "secret.onnx", "out.onnx", "--thresholds-from", people)
    assert not [word for word in (b"secret", b"Someone") if word in Path("out.onnx").read_bytes()]


@pytest.mark.slow
def test_a_runs_file_records_its_origin_and_passes_it_on(call, tmp_path, people):
    shutil.copytree(ARTEFACTS, tmp_path, dirs_exist_ok=True)
    call("export", "run", "first.onnx", "--network", "drawn_backbone:build")
    written = Path("first.onnx").read_bytes()
    assert not [word for word in (str(tmp_path), ".py", "person1") if word.encode() in written]
    assert call("export", "first.onnx", "second.onnx", "--thresholds-from", people)["step"] == 6
    manifest = json.loads(Path("run/checkpoints/step-6/manifest.json").read_text())
    facts = call("inspect", "second.onnx")
    assert (facts["step"], facts["dataset_fingerprint"]) == (6, manifest["fingerprint"])
    assert load_model("second.onnx").step == 6
    with pytest.raises(UserError, match="was trained on"):
        call("export", "first.onnx", "third.onnx", "--thresholds-from", "data")


def test_a_later_format_is_refused(shipped):
    edit("shipped.onnx", set_metadata(metadata_version="3"))
    with pytest.raises(UserError, match="Upgrade"):
        load_model("shipped.onnx")


@settings(max_examples=15, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(data=st.data())
def test_thresholds_that_are_cut_short_are_called_damaged(shipped, data):
    model = onnx.load("shipped.onnx")
    (stored,) = (each for each in model.metadata_props if each.key == "thresholds")
    stored.value = stored.value[: data.draw(st.integers(0, len(stored.value) - 1))]
    onnx.save(model, "cut.onnx")
    with pytest.raises(UserError, match="damaged"):
        load_model("cut.onnx")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["out.pt", "--thresholds-from", "few"], "--thresholds-from writes ONNX"),
        (["out.onnx", "--thresholds-from", "few"], "too small"),
        (["out.onnx", "--thresholds-from", ""], "is empty"),
        (["out.onnx", "--detector", "yunet.onnx"], "only for the photos"),
    ],
)
def test_thresholds_that_cannot_be_stored_write_nothing(call, tmp_path, people, words, message):
    for name in ("Someone0", "Someone1"):
        shutil.copytree(people / name, tmp_path / "few" / name)
    write("theirs.onnx")
    with pytest.raises(UserError, match=message):
        call("export", "theirs.onnx", *words)
    assert len(list(tmp_path.iterdir())) == 2


def test_compare_judges_by_the_stored_threshold(call, shipped, people):
    cosines, model = cosines_by_hand("shipped.onnx")[0], load_model("shipped.onnx")
    strict, loose = shipped["thresholds"]
    verdicts = [model.compare(PIXELS[0], other, far=0.1) for other in PIXELS]
    np.testing.assert_allclose([each["cosine"] for each in verdicts], cosines, atol=1e-5)
    assert [each["same"] for each in verdicts] == list(cosines > loose["threshold"])
    assert {each["same"] for each in verdicts} == {True, False}

    files = people / "Someone0" / "0.png", people / "Someone0" / "1.png"
    result = call("compare", "shipped.onnx", *files)
    assert (result["far"], result["threshold"]) == (0.01, strict["threshold"])
    assert result["cosine"] == pytest.approx(cosines[1], abs=1e-5)
    assert "The same person" in call("compare", "shipped.onnx", files[0], files[0], as_json=False)
    with pytest.raises(UserError, match=r"no threshold for FAR 0\.001, only for 0\.01, 0\.1"):
        call("compare", "shipped.onnx", *files, "--far", "1e-3")

    bare = call("compare", "theirs.onnx", *files)
    assert (bare["cosine"], bare["threshold"], bare["same"]) == (result["cosine"], None, None)
    with pytest.raises(UserError, match="--thresholds-from"):
        call("compare", "theirs.onnx", *files, "--far", "0.1")
    with pytest.raises(UserError, match=r"absent\.png"):
        call("compare", "shipped.onnx", files[0], "absent.png")


def test_compare_takes_no_photo_for_a_crop(call):
    write("model.onnx")
    Image.fromarray(FACES[0]).save("crop.png")
    Image.fromarray(FACES[0]).resize((SIZE + 8, SIZE + 8)).save("photo.png")
    with pytest.raises(UserError, match=r"photo\.png is .* Add --detector"):
        call("compare", "model.onnx", "crop.png", "photo.png")
    assert call("compare", "model.onnx", "crop.png", "photo.png", "--whole-images")["cosine"] > 0.99


def test_compare_tells_real_people_apart_in_raw_photos(call, shared_data):
    models, folder = shared_data / "models", shared_data / "lfw_photos" / "people"
    one, two, *_ = sorted((folder / "Abdullah_Gul").iterdir())
    other = min(max(folder.iterdir()).iterdir())
    model = load_model(models / "edgeface_xs.onnx", detector=models / "yunet_s_dynamic.onnx")
    assert model.compare(one, two)["cosine"] > 0.5 > 0.25 > model.compare(one, other)["cosine"]
    with pytest.raises(UserError, match="no face"):
        model.compare(one, np.zeros((150, 150, 3), np.uint8))


def test_a_collapsed_model_gets_no_thresholds(people):
    collapsed = Model(SIZE, 4, lambda images: 1e6 + images[:, 0, :4, 0].astype(np.float32))
    with pytest.raises(UserError, match="collapsed"):
        measure_thresholds(collapsed, find_threshold_set(str(people)))


def test_the_mean_face_shows_no_person_however_many_images_they_have():
    brightness = np.array([255] * 900 + [0] * 30, np.uint8)
    people = iter([0] * 900 + list(range(1, 31)))
    mean = MeanFace(lambda images: np.eye(31)[[next(people) for _ in images]])
    mean(np.tile(brightness[:, None, None, None], (1, 8, 8, 3)))
    assert set(mean.pixels(0.5)) == {round(255 / 31)}


@pytest.mark.parametrize("lift", [0, 14])
def test_a_photo_is_cropped_as_the_set_of_the_thresholds_was(shared_data, lift, monkeypatch):
    detector = open_detector(shared_data / "models" / "yunet_s_dynamic.onnx")
    photos = sorted(shared_data.glob("lfw_photos/people/*/*"))[::30]
    mean = MeanFace(lambda images: np.eye(len(images)))
    wanted = TEMPLATE - (0, lift)
    cropper = detector.aligning_to(wanted)
    mean(np.stack([cropper.aligned(photo.read_bytes(), 112)[0] for photo in photos]))
    seen = []

    def embed(images):
        seen.extend(images.copy())
        return np.ones((len(images), 2), np.float32)

    point = Threshold(far=0.1, threshold=0.5, tar=1, far_interval=[], tar_interval=[])
    stored = Thresholds(
        function_sha256="", set={}, points=[point], mean_face=mean.pixels(0.5).hex()
    )
    monkeypatch.setattr("oneflow_face.api.open_model", lambda *_: Model(112, 2, embed, 1, stored))
    model = load_model(shared_data / "models" / "edgeface_xs.onnx", detector=detector.path)
    model.compare(*photos[:2])
    model.embed(photos[:8])
    assert np.array_equal(seen[:2], seen[2:4])
    found = np.median([detector.find(Photo(face))[0].landmarks.imag.mean() for face in seen])
    assert found == pytest.approx(wanted[:, 1].mean(), abs=4)

    blank = stored.model_copy(update={"mean_face": "80" * 32 * 32})
    with pytest.raises(UserError, match="not aligned faces"):
        framed_for(Model(112, 2, embed, None, blank), detector)
