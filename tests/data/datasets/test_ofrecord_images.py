import hashlib
import json
import os
import resource
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from oneflow_face.data.datasets import index
from oneflow_face.data.datasets.open import open_images
from oneflow_face.errors import UserError
from oneflow_face.prepare.convert.convert import convert
from tests.data.samples import numbered, samples_in, write_parts, write_rec

SAMPLES = numbered(40)


@pytest.fixture
def folder(tmp_path):
    return write_parts(tmp_path / "faces" / "train", [SAMPLES[:7], SAMPLES[7:9], SAMPLES[9:]])


@pytest.fixture
def scans(monkeypatch):
    scanned, scan = [], index.scan_part
    monkeypatch.setattr(index, "scan_part", lambda path: scanned.append(path) or scan(path))
    return scanned


@pytest.mark.parametrize("name", ["part-{}", "part-{:05}"])
@pytest.mark.parametrize("cuts", [[], [5, 5], [0, *range(1, 29, 2)]])
def test_any_number_of_uneven_parts_is_read_in_order(tmp_path, name, cuts):
    write_parts(tmp_path, map(SAMPLES.__getitem__, map(slice, [0, *cuts], [*cuts, 40])), name)
    (tmp_path / "_SUCCESS").touch()
    assert samples_in(tmp_path) == SAMPLES


def test_parts_written_by_oneflow_are_read(shared_data):
    expected = json.loads((shared_data / "rec_layouts" / "expected.json").read_text())
    found = samples_in(shared_data / "ofrecord_by_oneflow")
    assert [{"label": n, "sha256": hashlib.sha256(i).hexdigest()} for n, i in found] == expected


def test_the_dataset_or_its_train_folder_may_be_given(folder):
    assert open_images(folder).root == open_images(folder.parent).root == folder.parent


def test_the_prefix_and_suffix_length_choose_the_parts(tmp_path):
    write_parts(tmp_path, [SAMPLES[:3]], "faces.{:03}")
    write_parts(tmp_path, [SAMPLES[3:]], "faces.{}")
    assert samples_in(tmp_path, source_prefix="faces.", suffix_length=3) == SAMPLES[:3]
    assert samples_in(tmp_path, source_prefix="faces.", suffix_length=-1) == SAMPLES[3:]
    with pytest.raises(UserError, match="part_name_suffix_length=5"):
        open_images(tmp_path, source_prefix="faces.", suffix_length=5)
    with pytest.raises(UserError, match="has both"):
        open_images(tmp_path, source_prefix="faces.")
    with pytest.raises(UserError, match="part_name_prefix"):
        open_images(tmp_path)


def test_a_missing_middle_part_is_named(folder):
    (folder / "part-00001").unlink()
    with pytest.raises(UserError, match="part-00001 is missing"):
        open_images(folder)


def test_a_label_beyond_the_head_is_named(tmp_path):
    dataset = open_images(write_parts(tmp_path, [[(1, b"a")], [(2, b"b"), (3, b"c")]]))
    dataset.check_labels(4)
    with pytest.raises(UserError, match=r"part-00001, record 1, .*label is 3.*--renumber"):
        dataset.check_labels(3)


def test_ranks_that_start_together_build_the_index_once(folder, scans):
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(samples_in, [folder] * 4)) == [SAMPLES] * 4
    assert len(scans) == 3


def test_convert_writes_the_index_that_a_scan_would_give(tmp_path, scans):
    convert([write_rec(tmp_path / "rec", SAMPLES)], tmp_path / "out", num_parts=3)
    written = samples_in(tmp_path / "out"), open_images(tmp_path / "out").fingerprint
    assert not scans
    next(tmp_path.glob("out/train/.*.index")).unlink()
    assert written == (samples_in(tmp_path / "out"), open_images(tmp_path / "out").fingerprint)


def test_the_index_follows_a_change_that_keeps_the_size(tmp_path):
    before = open_images(write_parts(tmp_path, [[(1, b"a")]]))
    os.utime(write_parts(tmp_path, [[(2, b"b")]]) / "part-00000", (1, 1))
    assert samples_in(tmp_path) == [(2, b"b")]
    assert open_images(tmp_path).fingerprint != before.fingerprint


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[:-50],
        lambda data: data[:-9] + b"\x55" + data[-8:],
        lambda data: data.replace(b"index 1", b"index 2"),
        lambda data: data.replace(b"[7, 2,", b"[2, 7,"),
    ],
)
def test_a_damaged_index_is_rebuilt(folder, scans, damage):
    open_images(folder)
    cached = next(folder.glob(".*.index"))
    cached.write_bytes(damage(cached.read_bytes()))
    assert samples_in(folder) == SAMPLES
    assert len(scans) == 6


def test_a_read_only_folder_is_indexed_in_the_users_cache(folder, scans, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    folder.chmod(0o555)
    assert samples_in(folder) == samples_in(folder) == SAMPLES
    folder.chmod(0o755)
    assert len(scans) == 3
    assert [path.parts[-4] for path in tmp_path.rglob("*.index")] == ["cache"]


def test_a_copy_has_the_same_fingerprint(folder, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "copy", copy_function=shutil.copyfile)
    assert open_images(copy).fingerprint == open_images(folder).fingerprint


def test_threads_can_read_more_parts_than_there_are_descriptors(tmp_path):
    samples = numbered(600)
    write_parts(tmp_path, [[sample] for sample in samples])
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
    try:
        dataset, order = open_images(tmp_path), np.random.default_rng(0).integers(0, 600, 3000)
        dataset.will_need(order)
        with ThreadPoolExecutor(4) as pool:
            images = list(pool.map(dataset.image, order))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert images == [samples[at][1] for at in order]


def test_neighbours_are_read_ahead_in_one_request(folder, monkeypatch):
    requests = []
    monkeypatch.setattr(os, "posix_fadvise", lambda _, *request: requests.append(request[:2]))
    open_images(folder).will_need([12, 10, 11, 30])
    data = (folder / "part-00002").read_bytes()
    run, single = (data[start : start + size] for start, size in requests)
    assert (run.startswith(SAMPLES[10][1]), run.endswith(SAMPLES[12][1])) == (True, True)
    assert single == SAMPLES[30][1]


def test_a_part_that_shrinks_in_use_is_named(folder):
    dataset = open_images(folder)
    os.truncate(folder / "part-00002", 10)
    with pytest.raises(UserError, match=r"part-00002, record 30.*shrunk"):
        dataset.image(39)
