import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from oneflow_face.data.datasets import stage as staging
from oneflow_face.data.datasets.open import open_images
from oneflow_face.errors import UserError
from tests.data.samples import numbered, samples_in, write_parts

SAMPLES = numbered(12)


def stage(path, ram):
    return staging.stage(open_images(path), ram).path


@pytest.fixture
def faces(tmp_path):
    write_parts(tmp_path / "faces" / "train", [SAMPLES[:5], SAMPLES[5:]])
    (tmp_path / "faces" / "lfw.bin").write_bytes(b"pairs")
    return tmp_path / "faces"


@pytest.fixture
def ram(tmp_path):
    return tmp_path / "ram"


def test_the_copy_stands_for_the_dataset(faces, ram, program):
    copy = open_images(json.loads(program("stage", faces, ram, "--json").stdout)["path"])
    assert copy.fingerprint == open_images(faces).fingerprint
    assert (copy.root / "lfw.bin").read_bytes() == b"pairs"
    shutil.rmtree(faces / "train")
    assert samples_in(copy.root) == SAMPLES


def test_ranks_that_stage_together_make_one_copy(faces, ram, monkeypatch):
    copies, make = [], staging._make_copy
    monkeypatch.setattr(staging, "_make_copy", lambda *given: copies.append(make(*given)))
    with ThreadPoolExecutor(4) as pool:
        paths = set(pool.map(stage, [faces, faces / "train"] * 2, [ram] * 4))
    assert len(copies) == len(paths) == 1


def test_a_stale_damaged_or_unfinished_copy_is_made_again(faces, ram):
    copy = stage(faces, ram)
    (copy / "train" / "part-00001").write_bytes(b"")
    write_parts(ram / f".{copy.name}.partial", [SAMPLES])
    assert samples_in(stage(faces, ram)) == SAMPLES
    (faces / "train" / "part-00001").unlink()
    assert samples_in(stage(faces, ram)) == SAMPLES[:5]
    assert list(ram.iterdir()) == [copy]


def test_space_is_checked_before_anything_is_copied(faces, ram, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=100))
    with pytest.raises(UserError, match=r"Staging needs .* shuffle_run"):
        stage(faces, ram)
    assert not list(ram.iterdir())


def test_a_copy_that_reads_back_differently_is_not_kept(faces, ram, monkeypatch):
    def blocks(path):
        data = path.read_bytes()
        return [data[::-1] if path.is_relative_to(ram) else data]

    monkeypatch.setattr(staging, "_blocks", blocks)
    with pytest.raises(UserError, match="part-00000 differs"):
        stage(faces, ram)
    assert not list(ram.iterdir())


def test_the_copy_of_a_private_dataset_is_private_from_the_start(faces, ram, monkeypatch):
    faces.chmod(0o700)
    modes, copy_part = [], staging._copy_verified

    def watched(source, target, advance):
        modes.append(target.parents[1].stat().st_mode & 0o777)
        copy_part(source, target, advance)

    monkeypatch.setattr(staging, "_copy_verified", watched)
    copy = stage(faces, ram)
    assert modes == [0o700, 0o700]
    for path in (copy, copy / "train", copy / "train/part-00000"):
        assert not path.stat().st_mode & 0o077
        path.chmod(0o755)  # As an earlier release left it.
        stage(faces, ram)
        assert not path.stat().st_mode & 0o077
