import pytest

from oneflow_face.data.datasets.open import open_images
from oneflow_face.data.datasets.options import SourceOptions, UndecidedError
from oneflow_face.data.datasets.whole_photos import check_cropped
from oneflow_face.data.images.align import TEMPLATE
from oneflow_face.errors import UserError
from oneflow_face.prepare.convert.convert import convert
from oneflow_face.prepare.make_pairs import make_pairs
from tests.data.samples import picture, write_rec

PHONE = [(400, 300), (300, 400), (480, 270), (112, 112)]
WHOLE = SourceOptions(whole_images=True)
POINTS = " ".join(map(str, TEMPLATE.ravel()))


def write_photos(root, sizes):
    """Four people with four photos each."""
    for at in range(16):
        (root / f"p{at // 4}").mkdir(parents=True, exist_ok=True)
        (root / f"p{at // 4}" / f"{at}.jpg").write_bytes(picture(at, sizes[at % len(sizes)]))
    return root


@pytest.mark.parametrize("sizes", [PHONE, [(1200, 900)]])
def test_phone_photos_are_shrunk_whole_only_when_asked(tmp_path, sizes):
    root = write_photos(tmp_path / "faces", sizes)
    for command, source in ((convert, [root]), (make_pairs, root)):
        with pytest.raises(UndecidedError, match=r"--detector .* --whole-images"):
            command(source, tmp_path / "out")
    assert convert([root], tmp_path / "out", reading=WHOLE)["images"] == 16
    assert make_pairs(root, tmp_path / "out.bin", reading=WHOLE).pairs == 40


def test_so_are_those_in_a_list_of_pairs(tmp_path):
    write_photos(tmp_path, PHONE)
    (tmp_path / "pairs.txt").write_text("p0/0.jpg p0/1.jpg 1\np0/2.jpg p1/4.jpg 0\n" * 10)
    with pytest.raises(UndecidedError, match="--whole-images"):
        make_pairs(tmp_path / "pairs.txt", tmp_path / "out.bin")
    assert make_pairs(tmp_path / "pairs.txt", tmp_path / "out.bin", reading=WHOLE).pairs == 20


@pytest.mark.parametrize(
    "sizes",
    [
        [(250, 250)] * 15 + [(400, 300)],
        [(300, 300), (512, 512), (1024, 1024)],
        [(356, 436)],
        [(224, 150), (150, 200)],
        [(400, 300), (300, 400), (112, 112), (96, 112)],
    ],
    ids=["one stray", "squares", "one shape", "small", "half"],
)
def test_crops_need_no_option(tmp_path, sizes):
    assert convert([write_photos(tmp_path / "faces", sizes)], tmp_path / "out")["images"] == 16


def test_the_models_size_decides(tmp_path):
    images = open_images(write_photos(tmp_path, PHONE))
    check_cropped(images, 224)
    with pytest.raises(UndecidedError, match="over twice 112x112"):
        check_cropped(images, 112)


@pytest.mark.parametrize("to", ["ofrecord", "rec"])
def test_packed_photos_remember_that_they_are_meant_whole(tmp_path, to):
    rec = write_rec(tmp_path / "rec", [(at, picture(at, size)) for at, size in enumerate(PHONE)])
    convert([rec], tmp_path / "copied", to=to)
    with pytest.raises(UndecidedError, match="--whole-images"):
        check_cropped(open_images(tmp_path / "copied"), 112)
    convert([rec], tmp_path / "whole", to=to, reading=WHOLE)
    assert convert([tmp_path / "whole"], tmp_path / "small", image_size=112)["re_encoded"] == 3


def test_photos_that_the_landmarks_leave_out_are_not_shrunk_unasked(tmp_path):
    root, points = write_photos(tmp_path / "faces", [(150, 150)]), tmp_path / "points.txt"
    lines = [f"p{at // 4}/{at}.jpg {POINTS}\n" for at in range(16)]
    points.write_text("".join(lines[1:]))
    with pytest.raises(UndecidedError, match=r"no landmarks .*p0/0\.jpg"):
        convert([root], tmp_path / "out", reading=SourceOptions(landmarks=points))
    points.write_text("".join(lines + lines[:1]))
    assert (
        convert([root], tmp_path / "out", reading=SourceOptions(landmarks=points))["images"] == 16
    )


def test_two_faces_for_one_image_are_refused(tmp_path):
    root, points = write_photos(tmp_path / "faces", [(150, 150)]), tmp_path / "points.txt"
    other = " ".join(map(str, TEMPLATE.ravel() + 20))
    points.write_text(f"p0/1.jpg {POINTS}\np0/0.jpg {POINTS}\np0/1.jpg {other}\n")
    with pytest.raises(UserError, match=r"p0/1\.jpg several sets"):
        open_images(root, landmarks=points)
