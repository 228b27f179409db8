import io
import json

import numpy as np
import pytest
from PIL import Image

from oneflow_face.data.datasets.open import open_images
from oneflow_face.data.formats.dataset_folder import write_name_map
from oneflow_face.data.formats.ofrecord.records import encode_record
from oneflow_face.errors import UserError
from oneflow_face.inference.embeddings import EmbedOptions, check_embeddings_path, save_embeddings
from oneflow_face.inference.model import Model
from oneflow_face.models.spec import ModelSpec
from oneflow_face.weights.model_file import save_model
from tests.data.samples import write_rec
from tests.models.trained import distance, embed, images, trained_weights

PIXELS = images(16, 5)
CORNER = Model(16, 3, lambda pixels: pixels[:, 0, 0].astype(np.float32))
NAMES = ["s2/9.png", "s2/10.PNG", "s2/deep/Zoë.png", "s10/a.png", "top.png"]


def png(pixels):
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, "PNG")
    return buffer.getvalue()


@pytest.fixture
def faces(tmp_path):
    folder = tmp_path / "faces"
    for name, pixels in zip(NAMES, PIXELS, strict=True):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(png(pixels))
    (folder / "README").write_text("five faces")
    (folder / "s2" / "._9.png").write_text("macOS")
    (folder / "s10" / "up").symlink_to(folder)
    return folder


def run(source, out, overwrite=False, **options):
    options = EmbedOptions(batch_size=2, **options)
    found = open_images(source, labelled=False)
    check_embeddings_path(out, inputs=[source], overwrite=overwrite)
    result = save_embeddings(CORNER, found, out, options)
    return result, np.load(out), out.with_suffix(".names.txt").read_text("utf-8").splitlines()


def test_the_command_writes_a_row_and_a_name_for_each_image(tmp_path, faces, program):
    spec = ModelSpec("y1", 8, net_blocks=(1, 1, 1, 1), image_size=16)
    save_model(tmp_path / "model.safetensors", spec, trained_weights(spec))
    done = program("embed", tmp_path, faces, tmp_path / "out.npy", "--batch-size", 3, "--json")
    assert json.loads(done.stdout)["images"] == 5
    assert (tmp_path / "out.names.txt").read_text("utf-8").splitlines() == NAMES
    assert (
        distance(np.load(tmp_path / "out.npy"), embed(spec, trained_weights(spec), PIXELS)) < 1e-5
    )


def test_mirror_is_added_before_normalising(tmp_path, faces):
    _, found, _ = run(faces, tmp_path / "out.npy", mirror=True, normalise=True)
    both = PIXELS[:, 0, 0].astype(float) + PIXELS[:, 0, -1]
    np.testing.assert_allclose(found, both / np.linalg.norm(both, axis=1)[:, None], rtol=1e-6)


def test_a_datasets_rows_are_named_by_class_and_position(tmp_path):
    (tmp_path / "train").mkdir()
    records = [encode_record({"encoded": png(PIXELS[i]), "label": i % 2}) for i in range(3)]
    (tmp_path / "train" / "part-0").write_bytes(b"".join(records))
    _, found, names = run(tmp_path, tmp_path / "out.npy")
    assert names == ["0/0", "1/1", "0/2"]
    assert np.array_equal(found, PIXELS[:3, 0, 0])
    write_name_map(tmp_path / "classes.csv", [(0, "s1", "", 2), (1, "s7", "", 1)])
    assert run(tmp_path, tmp_path / "named.npy")[2] == ["s1/0", "s7/1", "s1/2"]


def test_unreadable_images_are_left_out_of_both_files_up_to_a_limit(tmp_path, faces):
    for name in NAMES[:3]:
        (faces / name).write_bytes(b"no image")
    with pytest.raises(UserError, match=r"Zoë\.png.*more than 2"):
        run(faces, tmp_path / "out.npy", max_bad_images=2)
    assert list(tmp_path.iterdir()) == [faces]
    result, found, names = run(faces, tmp_path / "out.npy", max_bad_images=3)
    assert (result["left_out"], names) == (3, NAMES[3:])
    assert np.array_equal(found, PIXELS[3:, 0, 0])


def test_without_a_count_the_share_of_unreadable_images_decides(tmp_path, faces):
    for number in range(10):
        (faces / f"bad{number}.png").write_bytes(b"no image")
    assert run(faces, tmp_path / "few.npy", max_bad_images=None)[2] == NAMES
    (faces / "bad10.png").write_bytes(b"no image")
    with pytest.raises(UserError, match=r"11 of the 16 images.*--max-missing 0\.69"):
        run(faces, tmp_path / "out.npy", max_bad_images=None)
    assert not list(tmp_path.glob("*out*"))
    assert run(faces, tmp_path / "out.npy", max_bad_images=None, max_missing=0.69)[2] == NAMES


def test_a_model_that_gives_only_zeros_writes_nothing(tmp_path, faces):
    zeros = Model(16, 3, lambda pixels: np.zeros((len(pixels), 3), np.float32))
    with pytest.raises(UserError, match="only zeros"):
        save_embeddings(
            zeros, open_images(faces, labelled=False), tmp_path / "x.npy", EmbedOptions()
        )
    assert list(tmp_path.iterdir()) == [faces]


def test_a_line_break_in_a_name_shifts_no_row(tmp_path, faces):
    (faces / "top.png").rename(faces / "a\nb.png")
    assert run(faces, tmp_path / "out.npy")[2] == ["a\\nb.png", *NAMES[:4]]


def test_images_of_another_size_are_counted(tmp_path):
    (tmp_path / "big.png").write_bytes(png(np.full((40, 40, 3), 9, np.uint8)))
    result, found, names = run(tmp_path / "big.png", tmp_path / "out.npy")
    assert (result["resized"], found.tolist(), names) == (1, [[9, 9, 9]], ["big.png"])


@pytest.mark.parametrize("existing", ["out.npy", "out.names.txt"])
def test_neither_file_is_replaced_unasked(tmp_path, faces, existing):
    (tmp_path / existing).write_text("mine")
    with pytest.raises(UserError, match="--overwrite"):
        run(faces, tmp_path / "out.npy")
    assert (tmp_path / existing).read_text() == "mine"
    assert run(faces, tmp_path / "out.npy", overwrite=True)[2] == NAMES


def test_a_source_without_images_is_refused(tmp_path):
    with pytest.raises(UserError, match="holds no parts and no"):
        open_images(tmp_path, labelled=False)
    with pytest.raises(UserError, match="does not exist"):
        open_images(tmp_path / "absent", labelled=False)


@pytest.mark.parametrize("name", ["rec", "rec/train.rec"])
def test_recordio_is_read_where_it_lies(tmp_path, name):
    write_rec(tmp_path / "rec", [(i % 2, png(PIXELS[i])) for i in range(3)])
    _, found, names = run(tmp_path / name, tmp_path / "out.npy")
    assert names == ["0/0", "1/1", "0/2"]
    assert np.array_equal(found, PIXELS[:3, 0, 0])


def test_every_picture_without_a_row_is_counted_and_named(tmp_path, faces, messages):
    dropped = ["raw.cr2", "s2/broken.heic", "s2/deep/RAW.NEF", "s10/broken.jfif"]
    for name in dropped:
        (faces / name).write_bytes(b"no picture")
    result, _, names = run(faces, tmp_path / "out.npy", max_bad_images=2)
    assert (result["left_out"], names) == (4, NAMES)
    assert [name for name in dropped if str(faces / name) not in messages.text] == []
