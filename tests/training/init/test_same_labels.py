"""Centres never go to other people because two datasets both count from 0."""

import shutil

import numpy as np
import pytest

from oneflow_face.config.load import load_settings
from oneflow_face.data.datasets.class_names import labelled_for
from oneflow_face.data.datasets.open import open_images
from oneflow_face.data.formats.dataset_folder import write_name_map
from oneflow_face.distributed.context import RankContext
from oneflow_face.errors import UserError
from oneflow_face.training import job
from oneflow_face.training.init.inputs import open_inputs
from oneflow_face.weights.checkpoint import read_manifest
from oneflow_face.weights.run_files import readable_manifests
from tests.training.init.test_growth import centres, faces, names_of, run, settings_for
from tests.training.tiny import assert_same_state

ASKS = r"same_labels=True.*same_labels=False"
SPELLINGS = {"none": None, "numbers": "{}", "padded": "{:03d}", "names": "person {}"}


def dataset(folder, people, spelling="none"):
    """The faces of `people`, who are labelled from 0 and named after their labels."""
    faces(folder, people)
    if name := SPELLINGS[spelling]:
        write_name_map(
            folder / "classes.csv", [(k, name.format(k), "", 4) for k in range(len(people))]
        )
    return folder


def class_ids(data, source, **changes):
    """The class that each label of `data` gets in a head that grows from `source`."""
    settings = settings_for(data.parent / "unused", data, source, **changes)
    images = open_inputs(settings, RankContext()).training_data
    return images.labels(np.arange(0, len(images), 4)).tolist()


def top_1_ids(folder, data, step=2):
    checkpoint = folder / f"checkpoints/step-{step}"
    labelled = labelled_for(checkpoint, read_manifest(checkpoint), open_images(data / "val"))
    return labelled.labels[::4].tolist()


def from_config(folder, **changes):
    job.train(load_settings(folder / "config.json", changes), RankContext(), {})


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """A run on three people for each spelling, with its dataset beside it."""
    folders = {spelling: tmp_path_factory.mktemp(spelling) for spelling in SPELLINGS}
    return {
        spelling: run(folder / "may", dataset(folder / "data", range(3), spelling))
        for spelling, folder in folders.items()
    }


UNDECIDED = [(a, b) for a in SPELLINGS for b in SPELLINGS if (a, b) != ("names", "names")]


@pytest.mark.parametrize(("before", "now"), UNDECIDED)
def test_growth_asks_unless_both_sides_have_names(runs, tmp_path, before, now):
    data = dataset(tmp_path / "data", range(10, 14), now)
    with pytest.raises(UserError, match=ASKS):
        class_ids(data, runs[before])
    assert class_ids(data, runs[before], same_labels=True) == [0, 1, 2, 3]
    assert class_ids(data, runs[before], same_labels=False) == [3, 4, 5, 6]


@pytest.mark.parametrize(("before", "now"), UNDECIDED)
def test_resuming_asks_unless_both_sides_have_names(runs, tmp_path, before, now):
    data = dataset(tmp_path / "data", range(10, 13), now)
    for answer, message in ((None, ASKS), (False, "head_init=keep")):
        with pytest.raises(UserError, match=message):
            run(tmp_path / "run", data, resume=str(runs[before]), same_labels=answer)
    assert not (tmp_path / "run" / "config.json").exists()


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_the_same_dataset_needs_no_answer_even_with_new_names(runs, tmp_path, spelling):
    data = dataset(tmp_path / "data", range(3), spelling)
    assert [class_ids(data, source) for source in runs.values()] == [[0, 1, 2]] * len(runs)
    run(tmp_path / "run", data, resume=str(runs["numbers"]))
    with pytest.raises(UserError, match="that very dataset"):
        class_ids(data, runs["none"], same_labels=False)


@pytest.mark.parametrize("now", ["none", "numbers"])
def test_a_resumed_runs_answer_holds_for_one_dataset_and_its_names_stay(runs, tmp_path, now):
    folder = tmp_path / "run"
    second = dataset(tmp_path / "second", range(10, 13), now)
    run(folder, second, resume=str(runs["names"]), same_labels=True, total_steps=3)
    from_config(folder, resume=True, total_steps=4)
    assert names_of(folder) == ["person 0", "person 1", "person 2"]
    run(folder, second, resume=True, same_labels=True, total_steps=5)
    third = dataset(tmp_path / "third", range(20, 23), now)
    with pytest.raises(UserError, match=ASKS):
        from_config(folder, resume=True, ofrecord_path=third)


@pytest.mark.parametrize(
    ("before", "now", "same", "ids"),
    [
        ("none", "none", False, [3, 4, 5, 6]),
        ("numbers", "numbers", False, [3, 4, 5, 6]),
        ("names", "numbers", True, [0, 1, 2, 3]),
        ("none", "names", True, [0, 1, 2, 3]),
    ],
)
def test_a_grown_run_remembers_its_answer_for_one_dataset(runs, tmp_path, before, now, same, ids):
    data = dataset(tmp_path / "data", range(10, 14), now)
    options = {"same_labels": same, "freeze_kept_centres": True, "val_targets": ("val",)}
    whole = run(tmp_path / "whole", data, runs[before], **options)
    cut = run(tmp_path / "cut", data, runs[before], **options, max_steps=1)
    again = shutil.copytree(cut, tmp_path / "again")
    from_config(cut, resume=True)
    run(again, data, runs[before], **options, resume="auto")
    for other in (cut, again):
        assert_same_state(other, whole, 2)
        assert names_of(other) == names_of(whole)
    assert (centres(cut)[:3] == centres(runs[before])).all()
    assert top_1_ids(cut, data) == ids

    later = dataset(tmp_path / "later", range(20, 22))
    for changes in ({"resume": True}, {"model_load_dir": whole, "output": tmp_path / "next"}):
        with pytest.raises(UserError, match=ASKS):
            from_config(whole, ofrecord_path=later, **changes)
    assert class_ids(later, whole, same_labels=True) == ids[:2]
    assert class_ids(later, whole, same_labels=False) == [ids[-1] + 1, ids[-1] + 2]


def test_after_new_people_took_the_labels_an_older_top_1_set_needs_names(runs, tmp_path):
    data, older = dataset(tmp_path / "data", range(10, 14)), runs["none"].parent / "data"
    grown = run(tmp_path / "run", data, runs["none"], same_labels=False)
    assert names_of(grown) == ["0 in may", "1 in may", "2 in may", "0", "1", "2", "3"]
    with pytest.raises(UserError, match="may be the same people or others"):
        top_1_ids(grown, older)
    older = shutil.copytree(older, tmp_path / "older")
    write_name_map(older / "classes.csv", [(k, f"{k} in may", "", 4) for k in range(3)])
    assert top_1_ids(grown, older) == [0, 1, 2]


def test_labels_cannot_stand_for_classes_that_were_matched_by_name(runs, tmp_path):
    grown = run(tmp_path / "run", faces(tmp_path / "named", ["al", "person 0"]), runs["names"])
    with pytest.raises(UserError, match="cannot be matched"):
        class_ids(dataset(tmp_path / "data", range(10, 12)), grown, same_labels=True)


def test_a_runs_edited_names_count_only_if_the_user_vouches_for_them(runs, tmp_path):
    data = faces(tmp_path / "data", ["cy", "ann"])
    rows = [(label, name, "", 4) for label, name in enumerate(["ann", "bob", "cy"])]
    for spelling in ("none", "numbers", "names"):
        source = shutil.copytree(runs[spelling], tmp_path / spelling)
        write_name_map(source / "classes.csv", rows)
    assert class_ids(data, tmp_path / "none") == class_ids(data, tmp_path / "numbers") == [2, 0]
    with pytest.raises(UserError, match=r"has changed since.*same_labels=True"):
        class_ids(data, source)
    assert class_ids(data, source, same_labels=True) == [2, 0]


@pytest.mark.parametrize("way", ["resume", "model_load_dir"])
def test_real_centres_are_not_trained_on_random_images(runs, tmp_path, way):
    changes = {way: str(runs["names"]), "head_init": "random" if way == "resume" else "keep"}
    with pytest.raises(UserError, match="on random images"):
        run(tmp_path, "", use_synthetic_data=True, num_classes=3, **changes)


def test_top_1_on_another_datasets_numbers_needs_an_answer_once(tmp_path):
    data, other = faces(tmp_path / "data", [0, 1, 2]), faces(tmp_path / "other", [7, 8])
    theirs = {"val_targets": (str(other / "val"),)}
    with pytest.raises(UserError, match=r"same_labels=True.*val_protocol=all-pairs"):
        run(tmp_path / "run", data, **theirs)
    for fine in ({"val_targets": ("val",)}, theirs | {"val_protocol": "all-pairs"}):
        assert open_inputs(settings_for(tmp_path / "run", data, **fine), RankContext()).sets

    run(tmp_path / "run", data, **theirs, same_labels=True, max_steps=1)
    resumed = settings_for(tmp_path / "run", data, **theirs, resume=True)
    saved = next(iter(readable_manifests(resumed.run_folder).items()))
    assert open_inputs(resumed, RankContext(), saved).sets
    third = faces(tmp_path / "third", [5, 6])
    with pytest.raises(UserError, match="no split of the training set"):
        open_inputs(resumed.changed(val_targets=(str(third / "val"),)), RankContext(), saved)
