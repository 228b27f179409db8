"""Files that webdataset, Hugging Face's datasets and Omniglot's authors wrote."""

import hashlib
import json
import shutil
import zipfile

import numpy as np
import pytest

from oneflow_face.data.datasets.options import SourceOptions
from oneflow_face.prepare.convert.convert import convert
from tests.data.samples import samples_in

TINY = ["network=slim", "image_size=16", "embedding_size=8", "batch_size=4", "graph=False"]


@pytest.mark.parametrize("name", ["webdataset", "webdataset_gz", "parquet"])
def test_the_twelve_pictures_keep_their_labels_and_bytes(shared_data, tmp_path, name):
    convert([shared_data / "containers" / name], tmp_path / "out", shuffle=False)
    assert [
        {"label": label, "sha256": hashlib.sha256(image).hexdigest()}
        for label, image in samples_in(tmp_path / "out")
    ] == json.loads((shared_data / "rec_layouts" / "expected.json").read_text())


def test_omniglots_zip_converts_as_its_unpacked_folder_does(shared_data, tmp_path):
    archive = shared_data / "containers" / "images_background_small1.zip"
    with zipfile.ZipFile(archive) as opened:
        opened.extractall(tmp_path)
    options = {"image_size": 16, "reading": SourceOptions(person_depth=2, whole_images=True)}
    facts = convert([archive], tmp_path / "packed", **options)
    convert([tmp_path / archive.stem], tmp_path / "loose", **options)
    assert (facts["images"], facts["classes"]) == (2720, 136)
    assert samples_in(tmp_path / "packed") == samples_in(tmp_path / "loose")


@pytest.mark.slow
def test_every_command_reads_a_pattern_of_shards(shared_data, tmp_path, program):
    shutil.copytree(shared_data / "containers" / "webdataset_gz", tmp_path / "in")
    (tmp_path / "in").chmod(0o755)
    shards, run = tmp_path / "in" / "faces-{0000..0002}.tar.gz", tmp_path / "run"
    assert json.loads(program("inspect", shards, "--verify", "--json").stdout)["images"] == 12
    job = [f"ofrecord_path={shards}", f"output={run}", "val_targets=", "total_steps=30"]
    program("train", "base", *job, *TINY, "device_num_per_node=1")
    program("embed", run, shards, tmp_path / "embeddings.npy", "--whole-images")
    assert np.load(tmp_path / "embeddings.npy").shape == (12, 8)
    program("eval", run, shards, "--protocol", "all-pairs", "--whole-images")
    program("audit", shards, tmp_path / "audit", "--model", run, "--whole-images")
    assert (tmp_path / "audit" / "findings.csv").is_file()
