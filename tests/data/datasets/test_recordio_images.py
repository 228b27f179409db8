"""What the files beside a `.rec` change."""

import shutil

import pytest

from oneflow_face.data.datasets.open import find_source, open_images
from oneflow_face.data.datasets.options import SourceOptions, UndecidedError
from oneflow_face.errors import UserError
from oneflow_face.prepare.convert.convert import convert
from tests.data.samples import numbered, samples_in, write_people, write_rec

SAMPLES = numbered(12)
PATHS = [f"{person}/{at}.jpg" for at, person in enumerate([10, 2, 10, 0, 2, 0])]


def remove_lines(path, *numbers):
    lines = path.read_text().splitlines(keepends=True)
    path.write_text("".join(line for at, line in enumerate(lines) if at not in numbers))


def paths_in(source, **options):
    """Each image's path, person and bytes."""
    images = open_images(source, **options)
    people = [images.names[label] for label in images.labels]
    return sorted((images.name(row), people[row], images.image(row)) for row in range(len(images)))


def test_rows_removed_from_the_idx_need_an_answer(tmp_path):
    rec = write_rec(tmp_path / "rec", SAMPLES)
    remove_lines(rec / "train.idx", 0, 5, 11)
    with pytest.raises(UndecidedError, match=r"3 of the 12 .*--unlisted drop .*--unlisted keep"):
        open_images(rec)
    assert samples_in(rec, unlisted="keep") == SAMPLES
    rest = SAMPLES[1:5] + SAMPLES[6:11]
    assert samples_in(rec, unlisted="drop") == rest
    facts = convert([rec], tmp_path / "out", reading=SourceOptions(unlisted="drop"))
    assert (facts["skipped"], sorted(samples_in(tmp_path / "out"))) == (3, sorted(rest))
    assert find_source(rec).sidecars == [rec / "train.idx"]


def test_an_edited_idx_of_mxnets_own_drops_the_right_image(shared_data, tmp_path):
    rec = shutil.copytree(shared_data / "rec_layouts" / "header0_array_labels", tmp_path / "rec")
    before, idx = samples_in(rec), rec / "train.idx"
    idx.chmod(0o644)
    remove_lines(idx, [line.split()[0] for line in idx.read_text().splitlines()].index("3"))
    assert samples_in(rec, unlisted="drop") == before[:2] + before[3:]


def test_the_images_that_are_kept_keep_their_own_paths(tmp_path):
    write_people(tmp_path / "faces", {"ann": 2, "bob": 2})
    convert([tmp_path / "faces"], tmp_path / "rec", to="rec")
    remove_lines(tmp_path / "rec" / "train.idx", 1)
    whole = paths_in(tmp_path / "faces")
    assert paths_in(tmp_path / "rec", unlisted="drop") == whole[:1] + whole[2:]


def write_dcface(folder, paths=PATHS, keys=range(6)):
    write_rec(folder, [(0, path.encode()) for path in paths], keys)
    for suffix in (".rec", ".idx"):
        (folder / f"train{suffix}").rename(folder / f"file{suffix}")
    lines = [f"{key}\t{path}\n" for key, path in zip(keys, paths, strict=True)]
    (folder / "list.txt").write_text("".join(reversed(lines)))
    return folder


def expected(paths):
    return sorted((path, path.rsplit("/", 1)[0], path.encode()) for path in paths)


@pytest.mark.parametrize("keys", [range(6), range(1, 7), [7, 3, 90, 1, 0, 4]])
def test_dcface_takes_its_labels_from_the_list(tmp_path, keys):
    source = write_dcface(tmp_path / "record", keys=keys)
    assert convert([source], tmp_path / "out")["classes"] == 3
    assert paths_in(source) == paths_in(tmp_path / "out") == expected(PATHS)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_the_list_may_be_saved_again_with_a_header_and_the_idx_be_lost(tmp_path, encoding):
    source = write_dcface(tmp_path)
    text = "key\tpath\n" + (source / "list.txt").read_text().replace("/", "\\")
    (source / "list.txt").write_text(text, encoding=encoding, newline="\r\n")
    (source / "file.idx").unlink()
    assert paths_in(source) == expected(PATHS)
    (source / "list.txt").write_text("0\t1/0.jpg\n")
    with pytest.raises(UserError, match=r"without .*file\.idx"):
        open_images(source)


@pytest.mark.parametrize("edited", [["list.txt"], ["file.idx"], ["list.txt", "file.idx"]])
def test_an_image_removed_from_either_file_needs_an_answer(tmp_path, edited):
    source = write_dcface(tmp_path)
    for name in edited:
        remove_lines(source / name, 0 if name == "file.idx" else 5)
    with pytest.raises(UndecidedError, match="--unlisted drop"):
        open_images(source)
    assert paths_in(source, unlisted="drop") == expected(PATHS[1:])


@pytest.mark.parametrize(
    ("line", "message"),
    [("3\t5/9.jpg", "key 3 twice"), ("x\t5/9.jpg", "line 7"), ("6\t5/9.jpg", "only 6")],
)
def test_a_list_that_does_not_fit_is_refused(tmp_path, line, message):
    with (write_dcface(tmp_path) / "list.txt").open("a") as file:
        file.write(line)
    with pytest.raises(UserError, match=message):
        open_images(tmp_path)


def test_deeper_paths_in_the_list_need_a_depth(tmp_path):
    paths = [f"images/{path}" for path in PATHS]
    with pytest.raises(UndecidedError, match="--person-depth 2"):
        open_images(write_dcface(tmp_path, paths))
    assert paths_in(tmp_path, person_depth=2) == expected(paths)
    assert open_images(tmp_path, labelled=False).name(1) == paths[1]


def test_a_list_does_not_override_labels_that_the_records_have(tmp_path):
    write_rec(tmp_path, SAMPLES)
    (tmp_path / "list.txt").write_text("".join(f"{at}\tann/{at}.jpg\n" for at in range(12)))
    assert samples_in(tmp_path) == SAMPLES


def test_labels_that_float32_may_have_rounded_need_an_answer(tmp_path):
    write_rec(tmp_path, [(2**24 + at, b"image") for at in range(4)])
    with pytest.raises(UndecidedError, match="float32"):
        open_images(tmp_path)
    assert len(open_images(tmp_path, shared_names="merge")) == 4


def test_merging_names_does_not_vouch_for_rounded_labels(tmp_path):
    large = write_rec(tmp_path / "large", [(2**24 + at, b"image") for at in range(4)])
    sources = [write_rec(tmp_path / "small", SAMPLES), large]
    with pytest.raises(UserError, match=r"float32 .* by itself"):
        convert(sources, tmp_path / "out", reading=SourceOptions(shared_names="merge"))


def test_without_an_idx_the_property_file_shows_a_cut(tmp_path):
    write_rec(tmp_path, [(label, b"image") for label in range(6)])
    (tmp_path / "property").write_text("10,112,112")
    assert len(open_images(tmp_path)) == 6
    (tmp_path / "train.idx").unlink()
    with pytest.raises(UndecidedError, match=r"cut short.* --max-missing 0\.4"):
        open_images(tmp_path)
    assert len(open_images(tmp_path, max_missing=0.4)) == 6
