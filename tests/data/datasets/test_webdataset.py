import tarfile
import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from oneflow_face.data.datasets import container_files
from oneflow_face.data.formats.containers import tar
from oneflow_face.errors import UserError
from oneflow_face.prepare.convert.convert import convert
from tests.data.containers import labelled, members_of, write_shards, write_tar
from tests.data.samples import damaged, files_in, picture, samples_in

SAMPLES = labelled(12)


@pytest.mark.parametrize("suffix", [".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".tar.zst"])
def test_a_folder_and_its_patterns_give_the_samples_in_order(tmp_path, suffix):
    write_shards(tmp_path, SAMPLES, suffix=suffix)
    for name in ("", "faces-{0000..0002}" + suffix, "faces-*" + suffix):
        assert samples_in(tmp_path / name) == SAMPLES
    assert samples_in(tmp_path / f"faces-0001{suffix}") == SAMPLES[4:8]


@given(st.randoms(use_true_random=False), st.integers(1, 6))
def test_a_samples_members_may_lie_in_any_order_among_others(random, each):
    with tempfile.TemporaryDirectory() as folder:
        for first in range(0, 6, each):
            files = []
            for at, (label, image) in list(enumerate(SAMPLES[:6]))[first : first + each]:
                key = random.choice(["", "./", "v1.0/"]) + f"{at:03}"
                own = [(f"{key}.jpg", image), (f"{key}.cls", b"%d\r\n" % label)]
                others = [(f"{key}.json", b"{}"), (f"{key}.mask.png", b""), (f"._{at}.jpg", b"")]
                own += random.sample(others, random.randrange(4))
                files += random.sample(own, len(own))
            write_tar(Path(folder, f"{first // each:05}.tar"), files)
        assert samples_in(folder) == SAMPLES[:6]


def test_the_files_that_a_shell_makes_of_a_pattern_are_one_source(tmp_path):
    shards = sorted(write_shards(tmp_path / "in", SAMPLES).iterdir())
    assert convert(shards, tmp_path / "out")["classes"] == 3
    assert sorted(samples_in(tmp_path / "out")) == sorted(SAMPLES)
    shards.pop(1).unlink()
    with pytest.raises(UserError, match=r"faces-0001\.tar is missing"):
        convert(shards, tmp_path / "other")


@pytest.mark.parametrize(("ending", "absent"), [("-of-0003", 2), ("-of-0003", 0), ("", 0)])
def test_a_shells_pattern_hides_no_lost_end(tmp_path, ending, absent):
    shards = [
        write_tar(tmp_path / f"faces-{number:04}{ending}.tar", members_of(SAMPLES))
        for number in range(3)
        if number != absent
    ]
    with pytest.raises(UserError, match=f"faces-{absent:04}{ending}.tar is missing"):
        convert(shards, tmp_path / "out")


def test_two_series_under_one_pattern_share_their_labels_only_when_told(tmp_path):
    write_tar(tmp_path / "asia-0000.tar", members_of(SAMPLES[:6]))
    write_tar(tmp_path / "euro-0000.tar", members_of(SAMPLES[6:]))
    with pytest.raises(UserError, match="may be different datasets"):
        samples_in(tmp_path / "*.tar")
    assert samples_in(tmp_path / "*.tar", shared_names="merge") == SAMPLES


def test_json_is_never_taken_for_a_name(tmp_path):
    shard = write_tar(tmp_path / "0000.tar", [("a.jpg", picture(0)), ("a.json", b'{"id": 1}')])
    with pytest.raises(UserError, match=r"a\.json holds JSON"):
        samples_in(shard, label_column="json")


@pytest.mark.parametrize("name", ["", "faces-{0000..0002}.tar", "*.tar"])
@pytest.mark.parametrize("absent", ["faces-0000.tar", "faces-0001.tar"])
def test_a_gap_in_the_numbers_names_the_file(tmp_path, name, absent):
    (write_shards(tmp_path, SAMPLES) / absent).unlink()
    with pytest.raises(UserError, match=f"{absent} is missing"):
        samples_in(tmp_path / name)


def test_a_shard_that_is_cut_at_any_block_stops_the_conversion(tmp_path):
    path = write_shards(tmp_path / "in", SAMPLES[:4], each=2) / "faces-0001.tar"
    whole = path.read_bytes()
    with tarfile.open(path) as archive:
        last = archive.getmembers()[-1]
    for size in [*range(0, last.offset_data + last.size + 511, 512), 100, last.offset_data + 9]:
        path.write_bytes(whole[:size])
        with pytest.raises(UserError, match=r"faces-0001\.tar is cut short"):
            convert([tmp_path / "in"], tmp_path / "out")
        assert not (tmp_path / "out" / "train").exists()


@given(
    st.sampled_from([".tar.gz", ".tar.xz"]),
    st.none() | st.integers(0, 10**5),
    st.lists(st.tuples(st.integers(0, 10**5), st.binary(min_size=1, max_size=4)), max_size=2),
)
def test_a_damaged_compressed_shard_is_read_rightly_or_refused(suffix, cut, edits):
    with tempfile.TemporaryDirectory() as folder:
        path = write_tar(Path(folder, f"0000{suffix}"), members_of(SAMPLES[:3]))
        path.write_bytes(damaged(path.read_bytes(), cut, edits))
        try:
            found = samples_in(folder)
        except UserError:
            return
        assert found == SAMPLES[:3]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ([("x.jpg", picture(0)), ("x.txt", b"1")], r"the sample x has no label in x\.cls"),
        ([("x.jpg", picture(0)), ("x.cls", b" ")], "the sample x has no label"),
        ([("x.jpg", picture(0)), ("x.cls", b"-1")], "holds '-1'"),
        ([("x.jpg", picture(0)), ("x.cls", b"1"), ("x.cls", b"2")], r"x\.cls twice"),
        ([("x.jpg", picture(0)), ("x.png", picture(1)), ("x.cls", b"1")], "which is the face"),
        ([("x.jpg", picture(0)), ("y.cls", b"1"), ("x.cls", b"1")], "the sample x has no label"),
    ],
)
def test_a_sample_without_one_label_and_one_image_names_its_shard(tmp_path, files, message):
    write_tar(write_shards(tmp_path, SAMPLES) / "faces-0003.tar", files)
    with pytest.raises(UserError, match=rf"faces-0003\.tar.*{message}"):
        samples_in(tmp_path)


def test_label_column_names_another_suffix_which_may_hold_names(tmp_path):
    files = [("a.jpg", picture(0)), ("a.who", "Zoë".encode()), ("a.cls", b"5")]
    files += [("b.jpg", picture(1)), ("b.who", b"Ann"), ("b.cls", b"5")]
    shard = write_tar(tmp_path / "0000.tar", files)
    assert samples_in(shard, label_column="who") == [(1, picture(0)), (0, picture(1))]


@pytest.mark.parametrize("suffix", [".tar", ".tar.gz"])
def test_a_member_past_the_limit_is_listed_and_never_read_whole(tmp_path, monkeypatch, suffix):
    monkeypatch.setattr(tar, "MAX_IMAGE_BYTES", 4 << 20)  # Any larger read then fails.
    write_shards(tmp_path / "in", [*SAMPLES, (0, bytes(5 << 20))], suffix=suffix)
    convert([tmp_path / "in"], tmp_path / "out")
    assert sorted(samples_in(tmp_path / "out")) == sorted(SAMPLES)
    assert '000012.jpg,"larger than the limit' in (tmp_path / "out/skipped.csv").read_text()


@pytest.mark.parametrize("training", ["faces-train-0000.tar", "faces-0000.tar"])
def test_other_splits_in_the_folder_stay_out(tmp_path, training):
    write_tar(tmp_path / training, members_of(SAMPLES[:6]))
    write_tar(tmp_path / "faces-validation-0000.tar", members_of(SAMPLES[6:]))
    assert samples_in(tmp_path) == SAMPLES[:6]
    with pytest.raises(UserError, match="different splits"):
        samples_in(tmp_path / "*.tar")
    with pytest.raises(UserError, match="different splits"):
        convert(sorted(tmp_path.iterdir()), tmp_path / "out")


def test_shards_read_side_by_side_give_the_same_dataset_and_the_same_refusal(tmp_path, monkeypatch):
    shards = write_shards(tmp_path / "in", SAMPLES, each=2, suffix=".tar.gz")
    convert([shards], tmp_path / "alone")
    monkeypatch.setattr(container_files, "_BYTES_PER_WORKER", 1)
    monkeypatch.setattr(container_files, "rank_cpus", lambda: 2)
    convert([shards], tmp_path / "together")
    assert files_in(tmp_path / "together") == files_in(tmp_path / "alone")
    (shards / "faces-0004.tar.gz").write_bytes((shards / "faces-0004.tar.gz").read_bytes()[:-3])
    with pytest.raises(UserError, match=r"faces-0004\.tar\.gz is cut short"):
        convert([shards], tmp_path / "cut")


@pytest.mark.parametrize("change", [None, "scratch", "shard"])
def test_an_interrupted_conversion_reads_only_what_it_must_again(tmp_path, monkeypatch, change):
    shards, read, batches = write_shards(tmp_path / "in", SAMPLES), [], container_files._batches

    def stopping_once(path, *arguments, **options):
        read.append(int(path.stem[-1]))
        if read == [0, 1, 2]:
            raise KeyboardInterrupt
        return batches(path, *arguments, **options)

    monkeypatch.setattr(container_files, "_batches", stopping_once)
    with pytest.raises(KeyboardInterrupt):
        convert([shards], tmp_path / "out")
    if change == "scratch":
        (scratch,) = (tmp_path / "out").rglob("0-members")
        scratch.write_bytes(scratch.read_bytes()[:-1])
    if change == "shard":
        write_tar(shards / "faces-0000.tar", members_of(labelled(3, first=50)))
    convert([shards], tmp_path / "out")
    assert read[3:] == {None: [2], "scratch": [1, 2], "shard": [0, 1, 2]}[change]
    convert([shards], tmp_path / "unbroken")
    assert files_in(tmp_path / "out") == files_in(tmp_path / "unbroken")
