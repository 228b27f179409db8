import shutil

import numpy as np
import pytest

from oneflow_face import load_model
from oneflow_face.bench.plan import plan_job
from oneflow_face.config.load import load_settings
from oneflow_face.config.settings import Settings
from oneflow_face.data.datasets.class_names import labelled_for
from oneflow_face.data.datasets.open import open_images
from oneflow_face.data.formats.dataset_folder import read_name_map, write_name_map
from oneflow_face.data.formats.ofrecord.records import encode_record
from oneflow_face.demo.faces import draw_face
from oneflow_face.distributed.context import RankContext
from oneflow_face.errors import UserError
from oneflow_face.launch.launcher import run_job
from oneflow_face.training import job
from oneflow_face.training.init.inputs import open_inputs
from oneflow_face.training.init.start import begin_job
from oneflow_face.weights.bfloat16 import to_float32
from oneflow_face.weights.checkpoint import read_manifest
from tests.distributed.threads import on_ranks
from tests.training.tiny import TINY, assert_same_state, saved_arrays

OLD = ["ann", "bob", "cy", "zoë", "eve"]
NOW = ["al", "eve", "bob", "fay"]
GROWN = [*OLD, "al", "fay"]


def faces(folder, names, labels=None):
    """Four images of each, for training and again for top-1. A number stands for no name."""
    labels = labels or range(len(names))
    for split in ("train", "val"):
        (folder / split).mkdir(parents=True)
        with (folder / split / "part-00000").open("wb") as part:
            for label, name in zip(labels, names, strict=True):
                for shot in range(4):
                    image = draw_face(sum(str(name).encode()), shot, 16)
                    part.write(encode_record({"encoded": image, "label": label}))
    if isinstance(names[0], str):
        rows = [(label, name, "", 4) for label, name in zip(labels, names, strict=True)]
        write_name_map(folder / "classes.csv", rows)
    return folder


def settings_for(output, data, source=None, **changes):
    keep = {"model_load_dir": str(source), "head_init": "keep"} if source else {}
    given = {"output": str(output), "ofrecord_path": str(data), "total_steps": 2, "lr": 1e-3}
    return Settings(**TINY | given | keep | changes)


def run(output, *arguments, **changes):
    job.train(settings_for(output, *arguments, **changes), RankContext(), {})
    return output


def centres(folder, step=2):
    return to_float32(saved_arrays(folder, step)["centres"])


def names_of(folder):
    return list(read_name_map(folder / "classes.csv").values())


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    folder = tmp_path_factory.mktemp("old")
    return run(folder / "run", faces(folder / "data", OLD), total_steps=2)


@pytest.fixture(scope="module")
def unnamed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unnamed")
    return run(folder / "run", faces(folder / "data", range(5)), sub_centres=2, head_storage="bf16")


@pytest.fixture
def data(tmp_path):
    return faces(tmp_path / "data", NOW)


def test_old_people_keep_their_centres_and_new_ones_start_from_their_mean(old, data, tmp_path):
    grown = run(tmp_path / "run", data, old, head_lr=1e-12)
    assert names_of(grown) == GROWN
    assert ": 2 kept, 2 new and 3 absent" in (grown / "train.log").read_text()
    np.testing.assert_allclose(centres(grown)[:5], centres(old), atol=1e-7)

    embeddings, _ = load_model(old).embed_folder(data / "train", normalise=True)
    means = embeddings.reshape(4, 4, -1).mean(1)[[0, 3]]
    means *= (
        np.median(np.linalg.norm(centres(old), axis=1)) / np.linalg.norm(means, axis=1)[:, None]
    )
    np.testing.assert_allclose(centres(grown)[5:], means, atol=1e-5)


def test_with_rowwise_no_centre_starts_as_if_it_had_seen_nothing(old, data, tmp_path):
    def accumulators(source, output):
        settings = settings_for(output, data, source, head_optimizer="rowwise")
        start = begin_job(settings, open_inputs(settings, RankContext()), RankContext(), [])
        return start.engine.rows(0, 7)["accumulator"]

    assert accumulators(old, tmp_path / "a").ravel().tolist() == [8] * 5 + [4] * 2
    grown = run(tmp_path / "a", data, old, head_optimizer="rowwise")
    assert (accumulators(grown, tmp_path / "b") == saved_arrays(grown, 2)["accumulator"]).all()


def test_top_1_is_scored_by_name_on_new_data_and_on_old(old, data, tmp_path):
    before = old.parent / "data" / "val"
    settings = settings_for(tmp_path / "run", data, old, val_targets=("val", str(before)))
    scores = job.train(settings, RankContext(), {})["scores"]
    model, folder = load_model(tmp_path / "run"), tmp_path / "run/checkpoints/step-2"
    unit = centres(tmp_path / "run") / np.linalg.norm(centres(tmp_path / "run"), axis=1)[:, None]
    for score, path, people in zip(
        scores.values(), (data / "val", before), (NOW, OLD), strict=True
    ):
        ids = np.repeat([GROWN.index(name) for name in people], 4)
        order = np.argsort(-model.embed_folder(path, mirror=True)[0] @ unit.T, axis=1)
        assert score["top1"] == (order[:, 0] == ids).mean()
        assert score["top5"] == (order[:, :5] == ids[:, None]).any(1).mean()
        assert (labelled_for(folder, read_manifest(folder), open_images(path)).labels == ids).all()


def test_a_frozen_head_resumes_exactly_without_the_old_run_and_grows_again(old, data, tmp_path):
    source = shutil.copytree(old, tmp_path / "old")
    options = {"freeze_kept_centres": True, "total_steps": 4, "sample_rate": 0.8}
    whole = run(tmp_path / "whole", data, source, **options)
    cut = run(tmp_path / "cut", data, source, **options, max_steps=2, resume="auto")
    shutil.rmtree(source)
    assert plan_job(load_settings(str(cut / "config.json")))["num_classes"] == len(GROWN)
    moved = run(tmp_path / "moved", data, source, **options, resume=str(cut))
    run(cut, data, source, **options, resume="auto")
    for other in (cut, moved):
        assert_same_state(other, whole, 4)
        assert names_of(other) == GROWN
    assert (centres(cut, 4)[:5] == centres(old)).all()
    assert (centres(cut, 4)[5:] != centres(cut, 2)[5:]).any(1).all()

    later = faces(tmp_path / "later", ["gus", "fay", "zoe\u0308"])
    again = run(tmp_path / "again", later, cut, freeze_kept_centres=True)
    assert names_of(again) == [*GROWN, "gus"]
    assert (centres(again)[:7] == centres(cut, 4)).all()

    with pytest.raises(UserError, match=r"has 'gus', for whom .* has no class"):
        run(cut, later, source, resume=True)
    with pytest.raises(UserError, match="Resume it with head_init=keep"):
        run(cut, data, resume=True)


@pytest.mark.parametrize(
    ("people", "labels", "same", "counts", "names"),
    [
        ([4, 5, 6], [4, 5, 6], True, "1 kept, 2 new and 4 absent", None),
        ([5, 6], [5, 6], None, "0 kept, 2 new and 5 absent", None),
        (["al"], None, False, "0 kept, 1 new and 5 absent", {5: "al"}),
        (["al", "3"], None, True, "1 kept, 1 new and 4 absent", {5: "al"}),
    ],
)
def test_people_without_names_go_by_their_labels(
    unnamed, tmp_path, people, labels, same, counts, names
):
    data = faces(tmp_path / "data", people, labels)
    options = {"sub_centres": 2, "freeze_kept_centres": True, "head_optimizer": "rowwise"}
    grown = run(
        tmp_path / "run", data, unnamed, **options, same_labels=same, resume="auto", max_steps=1
    )
    run(grown, data, unnamed, **options, resume="auto")
    assert counts in (grown / "train.log").read_text()
    assert load_model(grown).class_names == (names or {})
    assert (centres(grown)[:5] == centres(unnamed)).all()


@pytest.mark.parametrize(
    ("people", "changes", "message"),
    [
        ([0, 1], {}, "are the same people or others"),
        (["bob", "bob"], {}, "are called 'bob'"),
        (["al", "al"], {}, "are called 'al'"),
        (NOW, {"sub_centres": 2}, "Set sub_centres=1"),
        (NOW, {"embedding_size": 8}, "Set embedding_size=16"),
        (NOW, {"model_load_dir": None}, "needs model_load_dir"),
        (NOW, {"resume": True}, "whose head kept no centres"),
    ],
)
def test_what_cannot_be_matched_is_refused_before_any_work(old, tmp_path, people, changes, message):
    with pytest.raises(UserError, match=message):
        run(tmp_path / "run", faces(tmp_path / "data", people), old, **changes)
    assert not (tmp_path / "run").exists()


def test_a_source_without_its_head_or_its_names_is_refused(old, data, tmp_path):
    alone = shutil.copy(old / "model.safetensors", tmp_path)
    with pytest.raises(UserError, match=r"has none.*head_init=mean"):
        run(tmp_path / "run", data, alone)
    alone = shutil.copytree(old / "checkpoints/step-2", tmp_path / "step-2")
    with pytest.raises(UserError, match=r"Put its run's classes\.csv there"):
        run(tmp_path / "run", data, alone)


def test_namesakes_may_stay_where_the_table_only_got_longer(tmp_path):
    first = run(tmp_path / "first", faces(tmp_path / "a", ["0", "1", "0"]))
    grown = run(
        tmp_path / "run", faces(tmp_path / "b", ["0", "1", "0", "1"]), first, same_labels=True
    )
    assert "3 kept, 1 new and 0 absent" in (grown / "train.log").read_text()


def test_the_memory_check_counts_absent_people(old, data, tmp_path, monkeypatch):
    counts = []
    monkeypatch.setattr(job, "check_memory", lambda _, classes, *rest: counts.append(classes))
    run(tmp_path / "run", data, old)
    assert counts == [7]


def test_ranks_that_see_nothing_of_the_old_run_get_their_rows(old, data, tmp_path, monkeypatch):
    class Rows:
        def __init__(self, *_):
            self.centres = np.full((7, 16), np.nan, np.float32)

        def load_weights(self, weights):
            assert weights

        def embed(self, images):
            return images.reshape(len(images), -1)[:, 300:316].astype(np.float32)

        def rows(self, start, stop):
            return {"centres": self.centres[start:stop].copy()}

        def load_rows(self, start, rows):
            self.centres[start : start + len(rows["centres"])] = rows["centres"]

    def start(context):
        source = old if context.rank == 0 else "not on this node"
        settings = settings_for(tmp_path / "run", data, source)
        inputs = open_inputs(settings, context)
        assert inputs.training_data.labels(np.arange(0, 16, 4)).tolist() == [5, 4, 1, 6]
        assert bool(inputs.growth.names) == (context.rank == 0)
        held = begin_job(settings, inputs, context, []).engine.centres
        assert np.isfinite(held).all(1).sum() == len(inputs.shard)
        return held[inputs.shard.start : inputs.shard.stop]

    monkeypatch.setattr("oneflow_face.training.init.start.open_engine", Rows)
    monkeypatch.setattr("os.access", lambda *_: False)
    alone = start(RankContext())
    assert (alone[:5] == centres(old)).all()
    for size in (2, 5):
        np.testing.assert_allclose(np.concatenate(on_ranks(size, start)), alone, rtol=1e-6)


@pytest.mark.slow
def test_a_head_grows_on_three_ranks(old, data, tmp_path):
    options = {"device_num_per_node": 3, "freeze_kept_centres": True, "val_targets": ("val",)}
    run_job(job.train, settings_for(tmp_path / "run", data, old, **options), {})
    assert (centres(tmp_path / "run")[:5] == centres(old)).all()
    assert names_of(tmp_path / "run") == GROWN
