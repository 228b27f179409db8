import csv
import io
import os
import unicodedata

import numpy as np
import pytest
from PIL import Image, ImageDraw

from oneflow_face.data.datasets.options import SourceOptions
from oneflow_face.data.images.align import TEMPLATE
from oneflow_face.errors import UserError
from oneflow_face.prepare.convert.convert import convert
from tests.data.samples import picture, samples_in, write_parts, write_people, write_rec

PEOPLE = {"s2": 2, "s10": 1, "Zoë 李": 3}


@pytest.fixture
def root(tmp_path):
    return tmp_path / "faces"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def table(path):
    with path.open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def by_name(folder):
    names = {int(row["label"]): row["name"] for row in table(folder / "classes.csv")}
    return sorted((names[label], image) for label, image in samples_in(folder))


def test_folders_are_packed_unchanged_with_names_in_counting_order(root, out):
    images = write_people(root, PEOPLE)
    assert convert([root], out)["re_encoded"] == 0
    assert [row["name"] for row in table(out / "classes.csv")] == ["Zoë 李", "s2", "s10"]
    assert by_name(out) == sorted((path.split("/")[0], image) for path, image in images.items())


def test_everything_that_is_left_out_is_listed(root, out):
    write_people(root, {"ann": 2, "broken": 0, "empty": 0, "zed": 1, "__MACOSX": 1})
    strays = ["README", "ann/._0.jpg", "ann/notes.txt", "ann/blank.jpg", "broken/half.jpg"]
    for stray in strays:
        (root / stray).write_bytes(picture(0)[:900] if "half" in stray else b"")
    os.mkfifo(root / "ann" / "pipe.jpg")
    (root / "ann" / "loop").symlink_to(root)
    with (root / "ann" / "huge.jpg").open("wb") as file:
        file.truncate(1 << 30)
    facts = convert([root], out)
    listed = {os.path.relpath(row["where"], root) for row in table(out / "skipped.csv")}
    assert listed == {*strays, "empty", "__MACOSX", "ann/pipe.jpg", "ann/loop", "ann/huge.jpg"}
    assert (facts["skipped"], facts["images"], facts["num_classes"]) == (10, 3, 2)


def test_a_name_that_is_not_unicode_does_no_harm(root, out):
    write_people(root, {os.fsdecode(b"Zo\xeb"): 1, "ann": 1})
    assert convert([root], out)["classes"] == len(table(out / "classes.csv")) == 2


def test_every_kind_of_image_becomes_rgb_at_one_size(root, out):
    (root / "ann").mkdir(parents=True)
    kinds = {"JPG": "JPEG L", "png": "PNG RGBA", "PGM": "PPM L", "bmp": "BMP P", "WebP": "WEBP RGB"}
    for suffix, kind in kinds.items():
        (root / "ann" / f"a.{suffix}").write_bytes(picture(0, (92, 112), *kind.split()[::-1]))
    assert convert([root], out, image_size=64)["re_encoded"] == 5
    images = [Image.open(io.BytesIO(image)) for _, image in samples_in(out)]
    assert [(image.size, image.mode) for image in images] == [((64, 64), "RGB")] * 5


def test_packed_images_are_checked_only_when_a_size_is_given(tmp_path, out):
    rec = write_rec(tmp_path / "rec", [(0, picture(0)), (0, b"junk"), (1, picture(1, (50, 50)))])
    facts = convert([rec], out, image_size=112)
    assert (facts["images"], facts["re_encoded"], facts["skipped"]) == (2, 1, 1)


def test_a_list_keeps_its_numbers_and_reports_missing_and_repeated_files(root, tmp_path, out):
    images = write_people(root, PEOPLE)
    decomposed = unicodedata.normalize("NFD", "Zoë 李/0.jpg")
    lines = [
        "s2\\0.jpg\t2.000000",
        "s2/0.jpg\t2",
        "gone.jpg\t0",
        "s10/0.jpg\t0",
        f"{decomposed}\t1",
    ]
    (tmp_path / "a.txt").write_text("\n".join(lines), encoding="utf-16")
    with pytest.raises(UserError, match="--root"):
        convert([tmp_path / "a.txt"], out)
    convert([tmp_path / "a.txt"], out, reading=SourceOptions(root=root))
    paths = ["s10/0.jpg", "Zoë 李/0.jpg", "s2/0.jpg"]
    assert sorted(samples_in(out)) == [(label, images[path]) for label, path in enumerate(paths)]
    assert [row["reason"] for row in table(out / "skipped.csv")] == [
        "listed before",
        "no such file",
    ]


def test_a_list_of_names_gives_what_the_folders_give(root, tmp_path, out):
    lines = [f"{path};{path.split('/')[0]}" for path in write_people(root, PEOPLE)]
    (root / "a.csv").write_text("\n".join(["path;name", *reversed(lines)]), encoding="utf-8")
    convert([root / "a.csv"], out)
    convert([root], tmp_path / "folders")
    assert sorted(samples_in(out)) == sorted(samples_in(tmp_path / "folders"))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("s2/1.jpg,n/a\ns10/0.jpg,1", "not a number"),
        ("s2/1.jpg,-1", "label is -1"),
        ("s2/1.jpg,2.5", "label is 2.5"),
        ("s2/0.jpg,1", "another"),
    ],
)
def test_a_bad_label_in_a_list_is_named_by_line(root, out, line, message):
    write_people(root, PEOPLE)
    (root / "a.csv").write_text(f"s2/0.jpg,0\n{line}\n")
    with pytest.raises(UserError, match=f"a.csv, line 2: .*{message}"):
        convert([root / "a.csv"], out)


@pytest.mark.parametrize("separate", [False, True])
def test_landmarks_put_the_face_on_the_template(root, tmp_path, out, separate):
    write_people(root, {"ann": 1})
    points, photo = TEMPLATE * 2 + (70, 20), Image.new("RGB", (400, 300))
    for x, y in points:
        ImageDraw.Draw(photo).ellipse((x - 6, y - 6, x + 6, y + 6), "white")
    photo.save(root / "ann" / "1.png")
    numbers = " ".join(map(str, points.ravel()))
    if separate:
        (tmp_path / "points").write_text(f"nobody {'1 ' * 10}\nann/1 {numbers}")
        convert([root], out, reading=SourceOptions(landmarks=tmp_path / "points"), shuffle=False)
    else:
        (root / "a.txt").write_text(f"ann/0.jpg 0\nann/1.png 0 {numbers}")
        convert([root / "a.txt"], out, shuffle=False)
    (_, plain), (_, aligned) = samples_in(out)
    pixels = np.asarray(Image.open(io.BytesIO(aligned)))
    assert plain == picture(0)
    assert all(pixels[round(y), round(x)].min() > 200 for x, y in TEMPLATE)
    assert pixels.mean() < 10


def test_a_round_trip_through_every_format_keeps_images_labels_and_names(root, tmp_path):
    write_people(root, PEOPLE)
    source = root
    for name, to in zip(
        "abcde", ["ofrecord", "rec", "ofrecord", "folders", "ofrecord"], strict=True
    ):
        convert([source], tmp_path / name, to=to)
        source = tmp_path / name
    for name in "ce":
        assert sorted(samples_in(tmp_path / name)) == sorted(samples_in(tmp_path / "a"))
        assert by_name(tmp_path / name) == by_name(tmp_path / "a")


def test_names_cannot_lead_out_of_the_folder_or_merge_two_people(tmp_path, out):
    samples = [(label, picture(label)) for label in range(4)]
    source = write_parts(tmp_path / "in", [samples])
    (source / "classes.csv").write_text("label,name\n0,../up\n1,ann\n2,ann\n3,..\n")
    convert([source], out, to="folders")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in", "out"]
    convert([out], tmp_path / "again")
    assert sorted(samples_in(tmp_path / "again")) == samples
    with pytest.raises(UserError, match="not empty"):
        convert([source], out, to="folders", overwrite=True)


def test_a_destination_inside_a_folder_of_people_is_refused(root):
    write_people(root, PEOPLE)
    with pytest.raises(UserError, match="lies in the input"):
        convert([root], root / "packed")
    assert not (root / "packed").exists()


@pytest.mark.parametrize(
    ("name", "message"),
    [("a.rar", "Unpack"), ("lfw.bin", "pairs"), ("part-0", "folder"), ("a.txt", "no images")],
)
def test_a_file_that_is_no_source_gets_advice(tmp_path, out, name, message):
    (tmp_path / name).touch()
    with pytest.raises(UserError, match=message):
        convert([tmp_path / name], out)
