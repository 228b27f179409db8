"""A trained model on ORL and LFW's photos, against plain NumPy and scikit-learn."""

from functools import cache

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from oneflow_face.config.settings import ValidationSettings
from oneflow_face.evaluation.interface import EvalModel
from oneflow_face.evaluation.validation import open_validation, score_sets
from oneflow_face.inference.model import open_model
from oneflow_face.weights.source import ModelSource
from tests.evaluation.test_all_pairs import assert_equals_reference, every_pair

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def embed(shared_data):
    """Each picture goes through the network once, however often it is scored."""
    pytest.importorskip("onnxruntime")
    model = open_model(ModelSource(shared_data / "models" / "edgeface_xs.onnx"), device="cpu")
    one = cache(lambda data: model.embed(np.frombuffer(data, np.uint8).reshape(1, 112, 112, 3)))
    return lambda images: np.concatenate([one(image.tobytes()) for image in images])


def scored(path, embed, on_ranks):
    """The set, its float64 features, and its scores on one rank and on three."""
    sets = open_validation(ValidationSettings(val_targets=(str(path),)), None, 112)
    images = sets[0].images
    pixels = np.empty((len(images), 112, 112, 3), np.uint8)
    for row, out in enumerate(pixels):
        images.load(row, out)
    features = embed(pixels).astype(float) + embed(pixels[:, :, ::-1])

    def work(context):
        return score_sets(sets, EvalModel(embed, context, 112, 64))

    return sets[0], features, [on_ranks(ranks, work)[0][sets[0].name] for ranks in (1, 3)]


@pytest.mark.parametrize("folder", ["orl", "lfw_photos/people"])
def test_all_pairs(shared_data, embed, on_ranks, folder):
    opened, features, scores = scored(shared_data / folder, embed, on_ranks)
    people = np.array([opened.images.name(row).split("/")[0] for row in range(len(features))])
    for score in scores:
        assert_equals_reference(score.details(), *every_pair(people, features))


def test_a_list_of_pairs(shared_data, embed, on_ranks):
    path = shared_data / "lfw_photos" / "pairs.txt"
    opened, features, scores = scored(path, embed, on_ranks)
    names = map(opened.images.name, range(len(features)))
    unit = dict(zip(names, features / np.linalg.norm(features, axis=1, keepdims=True), strict=True))
    cosines, same = [], []
    for cells in map(str.split, path.read_text().splitlines()[1:]):
        sides = [cells[:2], cells[2:] if len(cells) == 4 else cells[::2]]
        cosines.append(np.dot(*(unit[f"{name}/{name}_{int(k):04}.jpg"] for name, k in sides)))
        same.append(len(cells) == 3)
    for score in scores:
        assert np.sort(score.cosines) == pytest.approx(np.sort(cosines), abs=1e-6)
        assert score.summary()["auc"] == pytest.approx(roc_auc_score(same, cosines), abs=1e-12)
