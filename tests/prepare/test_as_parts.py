import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from oneflow_face.config.load import load_settings
from oneflow_face.data.formats.pairs import write_bin
from oneflow_face.distributed.context import RankContext
from oneflow_face.errors import UserError
from oneflow_face.prepare import as_parts
from oneflow_face.prepare.convert.convert import convert
from oneflow_face.training.init.inputs import open_inputs, open_training_set
from tests.data.samples import files_in, numbered, picture, write_people, write_rec


@pytest.fixture(autouse=True)
def conversions(tmp_path, monkeypatch):
    """The folders that have been written."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    written = []

    def counted(sources, destination, **choices):
        written.append(destination.absolute())
        return convert(sources, destination, **choices)

    monkeypatch.setattr(as_parts, "convert", counted)
    return written


@pytest.fixture
def faces(tmp_path):
    return write_rec(tmp_path / "faces", numbered(12))


def samples(word="rec=faces"):
    dataset = open_training_set(load_settings("base", [word]))
    return sorted((dataset.labels[at], dataset.image(at)) for at in range(len(dataset)))


def test_a_folder_is_converted_once_however_many_ask(faces, conversions):
    words = ["rec=faces", "ofrecord_path=faces", f"rec={faces}", "rec=faces/train.rec"]
    with ThreadPoolExecutor(4) as ranks:
        assert list(ranks.map(samples, words)) == [sorted(numbered(12))] * 4
    assert conversions == [faces / "train.rec.parts"]


def test_a_changed_source_is_converted_again(faces, conversions):
    samples()
    write_rec(faces, numbered(15))
    assert samples() == samples() == sorted(numbered(15))
    assert len(conversions) == 2


def test_loose_files_are_converted_again_when_one_changes(tmp_path, conversions):
    images = write_people(tmp_path / "people", {"ann": 2, "bob": 1})
    expected = sorted((int(path.startswith("bob")), image) for path, image in images.items())
    assert samples("rec=people") == samples("rec=people") == expected
    (tmp_path / "people" / "bob" / "0.jpg").write_bytes(picture(9))
    assert samples("rec=people")[-1] == (1, picture(9))
    assert conversions == [tmp_path / "people.parts-112"] * 2


def test_a_conversion_that_was_cut_short_is_done_again(faces, conversions):
    samples()
    (conversions[0] / "source.json").unlink()
    assert samples() == sorted(numbered(12))
    assert len(conversions) == 2


def test_a_read_only_folder_is_left_as_it_is(faces, conversions, tmp_path):
    before = files_in(faces)
    faces.chmod(0o555)
    assert samples() == samples() == sorted(numbered(12))
    faces.chmod(0o755)
    assert [copy.is_relative_to(tmp_path / "cache") for copy in conversions] == [True]
    assert files_in(faces) == before


def test_parts_beside_the_rec_are_read_as_they_are(faces, conversions):
    convert([faces], faces)
    assert samples() == sorted(numbered(12))
    assert not conversions


def test_a_damaged_source_leaves_nothing_behind(faces):
    rec = faces / "train.rec"
    rec.write_bytes(rec.read_bytes()[:-9])
    with pytest.raises(UserError, match=r"train\.rec"):
        samples()
    assert {path.name for path in faces.iterdir()} == {"train.rec", "train.idx"}


def test_a_saved_run_finds_its_data_and_a_set_that_came_later(faces, conversions, tmp_path):
    settings = load_settings("base", ["rec=faces", "batch_size=4", f"stage_dir={tmp_path}/ram"])
    first = open_inputs(settings, RankContext())
    (tmp_path / "config.json").write_text(json.dumps(settings.model_dump(mode="json")))
    write_bin(faces / "later.bin", [picture(at) for at in range(40)], [True, False] * 10)
    second = open_inputs(load_settings("config.json", ["val_targets=later"]), RankContext())
    assert second.training_data.fingerprint == first.training_data.fingerprint
    assert ([each.name for each in second.sets], len(conversions)) == (["later"], 1)


def test_names_that_come_after_the_first_conversion_are_read(faces, conversions):
    settings = load_settings("base", ["rec=faces"])
    labels = sorted(set(open_training_set(settings).labels.tolist()))
    for word in ("person", "renamed"):
        rows = [f"{word} {label};{label}" for label in labels]
        (faces / "classes.csv").write_text("\n".join(["Our people", "Name;Label", *rows]))
        assert open_training_set(settings).names == {k: f"{word} {k}" for k in labels}


@pytest.mark.parametrize("source", ["faces", "people"])
def test_the_copy_of_a_private_source_is_private(faces, tmp_path, conversions, source):
    write_people(tmp_path / "people", {"ann": 2, "bob": 1})
    (tmp_path / source).chmod(0o700)
    cache = tmp_path / "cache/oneflow-face"
    cache.mkdir(parents=True)
    samples(f"rec={source}")
    everything = [cache, conversions[0], *conversions[0].rglob("*")]
    assert not any(path.stat().st_mode & 0o077 for path in everything)
    for path in everything:
        path.chmod(0o755)  # As an earlier release left it.
    samples(f"rec={source}")
    assert not any(path.stat().st_mode & 0o077 for path in everything)
    assert len(conversions) == 1
