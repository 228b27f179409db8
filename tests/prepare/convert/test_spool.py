import logging

import pytest

from oneflow_face.errors import UserError
from oneflow_face.prepare.convert import spool
from oneflow_face.prepare.convert.convert import convert
from tests.data.samples import files_in, picture, write_people


@pytest.fixture
def people(tmp_path, monkeypatch):
    monkeypatch.setattr(spool, "_BLOCK_ROWS", 4)
    write_people(tmp_path / "people", {"ann": 7, "bob": 7}, size=(24, 20))
    (tmp_path / "people" / "ann" / "2.jpg").write_bytes(b"broken")
    return tmp_path / "people"


@pytest.fixture
def interrupted(people, tmp_path, monkeypatch):
    """A destination whose conversion was stopped after two blocks."""
    blocks = spool._normalise

    def two_blocks(*arguments):
        whole = blocks(*arguments)
        yield from (next(whole), next(whole))
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(spool, "_normalise", two_blocks)
        with pytest.raises(KeyboardInterrupt):
            convert([people], tmp_path / "out", image_size=16)
    return tmp_path / "out"


@pytest.fixture
def finish(people, interrupted, tmp_path, monkeypatch):
    """Convert again, compare with an unbroken conversion, and count the images that were read."""

    def run(**choices):
        choices, read, normalise = {"image_size": 16} | choices, [], spool.normalise
        convert([people], tmp_path / "unbroken", **choices)
        monkeypatch.setattr(spool, "normalise", lambda *a: read.append(1) or normalise(*a))
        convert([people], interrupted, **choices)
        assert files_in(interrupted) == files_in(tmp_path / "unbroken")
        assert not (interrupted / ".converting").exists()
        return len(read)

    return run


def test_an_interrupted_conversion_goes_on_where_it_stopped(finish, messages):
    messages.set_level(logging.INFO, "oneflow_face")
    assert finish() == 6
    assert "Going on after image 8" in messages.text
    assert messages.text.count("13 images were scaled") == 2


def test_a_mistyped_command_does_not_cost_the_work(interrupted, finish, tmp_path):
    with pytest.raises(UserError, match="does not exist"):
        convert([tmp_path / "poeple"], interrupted)
    assert finish() == 6


@pytest.mark.parametrize(
    ("name", "damage", "read"),
    [
        ("0", lambda data: data[:-1], 10),
        ("0", lambda data: data + b"half a block", 6),
        ("0", lambda data: bytes(len(data)), 14),
        ("0.jsonl", lambda data: data[:-1], 10),
        ("0.jsonl", lambda data: data + b"\0\0\n", 6),
        ("0.jsonl", lambda data: data[:5], 14),
    ],
)
def test_work_that_a_power_cut_tore_is_done_again(interrupted, finish, name, damage, read):
    path = interrupted / ".converting" / "spools" / name
    path.write_bytes(damage(path.read_bytes()))
    assert finish() == read


@pytest.mark.parametrize(
    "change",
    [
        lambda people: (people / "ann" / "5.jpg").write_bytes(picture(99)),
        lambda people: (people / "ann" / "2.jpg").write_bytes(picture(99)),
        lambda people: (people / "ann").rename(people / "cy"),
        lambda people: (people / "ann" / "0.jpg").rename(people / "bob" / "9.jpg"),
    ],
    ids=["replaced", "mended", "renamed", "moved"],
)
def test_it_starts_again_if_the_source_changed(people, finish, change):
    change(people)
    assert finish() == 14


@pytest.mark.parametrize("choices", [{"image_size": 32}, {"seed": 1}])
def test_it_starts_again_if_the_options_changed(finish, choices):
    assert finish(**choices) == 14


@pytest.mark.parametrize(("size", "warned"), [((640, 480), True), ((112, 112), False)])
def test_whole_photos_get_the_warning_that_embed_gives(tmp_path, messages, size, warned):
    write_people(tmp_path / "photos", {"ann": 1, "bob": 1}, size)
    (tmp_path / "photos" / "ann" / "grey.jpg").write_bytes(picture(9, mode="L"))
    convert([tmp_path / "photos"], tmp_path / "out")
    assert ("scaled to fit" in messages.text) == warned
    assert ("2 images were scaled to fit 112x112. Faces should be" in messages.text) == warned
