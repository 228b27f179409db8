"""Other people's files get the input that they were trained on, or are refused."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from oneflow_face import UserError, load_model
from oneflow_face.export.input_options import parse_scaling
from oneflow_face.models.spec import ModelSpec
from oneflow_face.weights.model_file import save_model
from tests.models.trained import distance, embed, images, trained_weights
from tests.weights.foreign.makers import PROBES, planes

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")

from tests.export import foreign_files  # noqa: E402
from tests.export.foreign_files import IMAGENET, SIZE, TO_FLOAT, TO_PLANES, reference, write  # noqa: E402

LAST = {"shape": ("n", SIZE, SIZE, 3)}
USUAL = (PROBES - 127.5) / 127.5
AS_IMAGENET = (PROBES - IMAGENET[0]) / IMAGENET[1]
SCALES = [("Sub", 127.5), ("Div", 127.5)]
STATED = ("--input-mean", "123.675,116.28,103.53", "--input-std", "58.395,57.12,57.375")


@pytest.mark.parametrize(
    ("opening", "options", "scaled"),
    [
        ([TO_PLANES], LAST, USUAL),
        ([TO_PLANES], {"shape": (3, SIZE, SIZE, 3)}, USUAL),
        ([TO_FLOAT, *SCALES], {"dtype": np.uint8}, USUAL),
        ([TO_FLOAT], {"dtype": np.uint8}, PROBES),
        ([TO_PLANES, TO_FLOAT, *SCALES], LAST | {"dtype": np.uint8}, USUAL),
        ([TO_PLANES, *SCALES], LAST, USUAL),
        ([("Transpose", None, {"perm": (0, 1, 3, 2)}), *SCALES], {}, USUAL.swapaxes(1, 2)),
        ([("Gather", (2, 1, 0), {"axis": 1}), *SCALES], {}, USUAL[..., ::-1]),
        ([("Sub", IMAGENET[0]), ("Div", IMAGENET[1]), TO_PLANES], LAST, AS_IMAGENET),
        ([TO_PLANES, ("Sub", 0.5), ("Mul", 2)], LAST, USUAL),
    ],
    ids=[
        "channels last",
        "channels last in a fixed batch",
        "uint8",
        "uint8 with the scaling in its weights",
        "uint8 and channels last",
        "channels last, then scales",
        "transposes, then scales",
        "reverses colours, then scales",
        "scales each of its last channels",
        "transposes, then scales fractions",
    ],
)
def test_a_file_and_its_export_give_the_references_embeddings(call, opening, options, scaled):
    write("theirs.onnx", opening, **options)
    call("export", "theirs.onnx", "ours.onnx")
    for path in ("theirs.onnx", "ours.onnx"):
        assert distance(load_model(path).embed(PROBES), reference(scaled)) < 1e-5


@pytest.mark.parametrize(
    ("opening", "shape"), [([], ("n", 3, "h", "w")), ([TO_PLANES], (1, None, None, 3))]
)
def test_a_free_size_is_fixed_by_the_option_alone(call, tmp_path, opening, shape):
    write("free.onnx", opening, shape)
    with pytest.raises(UserError, match=r"free\.onnx takes images of any size.*--image-size"):
        call("export", "free.onnx", "fixed.onnx")
    assert call("export", "free.onnx", "fixed.onnx", "--image-size", 24)["image_size"] == 24
    expected = reference((images(24) - 127.5) / 127.5)
    assert distance(load_model("fixed.onnx").embed(images(24)), expected) < 1e-5
    with pytest.raises(UserError, match="takes only 24 pixels"):
        call("export", "fixed.onnx", "again.onnx", "--image-size", 32)
    assert len(list(tmp_path.iterdir())) == 2


@pytest.mark.parametrize(
    ("opening", "options", "colours", "bound"),
    [
        ([], {}, [], 1e-5),
        ([], {}, ["--bgr"], 1e-5),
        ([TO_PLANES], LAST, [], 1e-5),
        ([], {"dtype": np.float16}, [], 5e-3),
        ([], {"metadata": {"input_mean": "ImageNet's"}}, [], 1e-5),
    ],
)
def test_a_stated_scaling_goes_into_the_graph(call, opening, options, colours, bound):
    write("theirs.onnx", opening, **options)
    call("export", "theirs.onnx", "ours.onnx", *STATED, *colours)
    order = slice(None, None, -1 if colours else 1)
    expected = reference(AS_IMAGENET[..., order])
    assert distance(load_model("ours.onnx").embed(PROBES), expected) < bound
    # A reader that knows no metadata assumes the usual scaling.
    fed = USUAL[..., order] if opening else USUAL[..., order].transpose(0, 3, 1, 2)
    feed = {"value0": fed.astype(options.get("dtype", np.float32))}
    assert distance(onnxruntime.InferenceSession("ours.onnx").run(None, feed)[0], expected) < bound
    onnx.checker.check_model("ours.onnx", full_check=True)
    assert call("inspect", "ours.onnx", "--verify")["metadata"]["trained_mean"] == STATED[1]
    with pytest.raises(UserError, match="export the original"):
        call("export", "ours.onnx", "again.onnx", *STATED)


@pytest.mark.parametrize(
    ("opening", "options", "words", "message"),
    [
        (SCALES, {}, STATED, "scaled twice"),
        ([TO_FLOAT], {"dtype": np.uint8}, STATED, "scaled twice"),
        ([], {}, STATED[:2], "Give both"),
        ([], {}, ("--input-mean", "1,2", "--input-std", "9"), "three as R,G,B"),
        ([], {}, ("--input-mean", "0", "--input-std", "0"), "no scaling"),
        (
            [],
            {},
            ("--input-mean", "0.485,0.456,0.406", "--input-std", "0.229,0.224,0.225"),
            " ".join(STATED),
        ),
        ([], {"metadata": {"colour_order": "BGR"}}, ("--rgb",), "Leave out --rgb"),
        ([], {}, ("--network", "r18"), "Leave out --network"),
    ],
)
def test_options_that_make_no_sense_are_refused(call, tmp_path, opening, options, words, message):
    write("theirs.onnx", opening, **options)
    with pytest.raises(UserError, match=message):
        call("export", "theirs.onnx", "ours.onnx", *words)
    assert len(list(tmp_path.iterdir())) == 1


NUMBERS = st.lists(st.floats() | st.integers(0, 255), max_size=4).map(lambda x: str(x)[1:-1])


@given(NUMBERS | st.text(), NUMBERS | st.text())
def test_any_text_gives_a_usable_scaling_or_a_message(mean, std):
    try:
        scaling = parse_scaling(mean, std)
    except UserError:
        return
    assert np.abs((np.array([[0], [255]]) - scaling.mean) / scaling.std).max() <= 255


def saved_module(function, size):
    torch.manual_seed(0)
    module = function(8, size).eval()
    torch.save(module.state_dict(), "own.pt")
    return module, f"{foreign_files.__name__}:{function.__name__}"


def test_weights_that_fit_several_sizes_need_theirs_to_be_given(call):
    module, name = saved_module(foreign_files.pooled, 40)
    with pytest.raises(UserError, match=r"both 112 and 128 pixels.*--image-size"):
        load_model("own.pt", network=name)
    call("export", "own.pt", "own.safetensors", "--network", name, "--image-size", 40)
    found = load_model("own.safetensors", network=name).embed(images(40))
    assert distance(found, module(planes(images(40))).detach().numpy()) < 1e-5


def test_weights_that_fit_one_multiple_of_16_take_it(call):
    _, name = saved_module(foreign_files.flattened, 96)
    assert load_model("own.pt", network=name).image_size == 96


@pytest.mark.slow
def test_weights_take_both_a_size_and_a_scaling(call):
    module, name = saved_module(foreign_files.pooled, SIZE)
    call("export", "own.pt", "own.onnx", "--network", name, "--image-size", SIZE, *STATED)
    expected = module(torch.tensor(AS_IMAGENET).float().permute(0, 3, 1, 2)).detach().numpy()
    assert distance(load_model("own.onnx").embed(PROBES), expected) < 1e-5


def test_a_built_in_network_takes_any_size_that_fits_unless_its_file_says(call):
    spec = ModelSpec("y1", 8, net_blocks=(1, 1, 1, 1), image_size=24)
    weights = trained_weights(spec)
    torch.save({key: torch.tensor(array) for key, array in weights.items()}, "bare.pt")
    call("export", "bare.pt", "sized.safetensors", "--image-size", 24)
    found = load_model("sized.safetensors").embed(images(24))
    assert distance(found, embed(spec, weights, images(24))) < 1e-5
    with pytest.raises(UserError, match="do not fit the network"):
        call("export", "bare.pt", "out.safetensors", "--image-size", 64)
    save_model("ours.safetensors", spec, weights)
    for words in (("--image-size", 32), STATED):
        with pytest.raises(UserError, match=f"Leave out {words[0]}"):
            call("export", "ours.safetensors", "out.onnx", *words)
