import numpy as np
import pytest

from oneflow_face.errors import UserError
from oneflow_face.inference.detector import open_detector
from oneflow_face.inference.detector_network import DetectorNetwork
from tests.inference.detectors import random_layers, write_scrfd


def rows_of(faces):
    return np.array(
        [
            [f.score, f.centre.real, f.centre.imag, f.width, f.height, *f.landmarks.view(float)]
            for f in faces
        ]
    )


def by_hand(layers, pixels, anchors):
    """SCRFD's rule, one anchor at a time."""
    scaled = (pixels - 127.5) / 128
    for stride in layers[0]:
        for y in range(0, pixels.shape[0], stride):
            for x in range(0, pixels.shape[1], stride):
                mean = scaled[y : y + stride, x : x + stride].mean((0, 1))
                values = [(k[stride][0] @ mean + k[stride][1]).reshape(anchors, -1) for k in layers]
                for (score,), box, points in zip(*values, strict=True):
                    left, top, right, bottom = (x, y, x, y) + box * stride * (-1, -1, 1, 1)
                    centre = (left + right) / 2, (top + bottom) / 2
                    landmarks = points * stride + (x, y) * 5
                    if score >= 0.35:
                        yield [score, *centre, right - left, bottom - top, *landmarks]


@pytest.mark.parametrize(
    ("strides", "anchors", "options"),
    [
        ((8, 16, 32), 2, {}),
        ((8, 16, 32), 2, {"batched": True, "size": 640}),
        ((8, 16, 32), 2, {"size": 256, "fixed_inside": True}),
        ((8, 16, 32, 64, 128), 1, {}),
    ],
)
def test_scrfd_is_decoded_as_its_rule_says(tmp_path, capfd, strides, anchors, options):
    layers = random_layers(strides, anchors)
    network = DetectorNetwork(write_scrfd(tmp_path / "det.onnx", layers, **options))
    assert network.fixed_size == ((256, 256) if options.get("fixed_inside") else None)
    assert not capfd.readouterr().err
    blocks = np.random.default_rng(1).integers(0, 256, (8, 16, 3), np.uint8)
    pixels = blocks.repeat(16, 0).repeat(16, 1)
    padded = np.pad(pixels, ((0, 128 * bool(network.fixed_size)), (0, 0), (0, 0)))
    expected = np.array(list(by_hand(layers, padded, anchors)))
    assert len(expected) > 20
    assert rows_of(network(pixels)) == pytest.approx(expected, abs=2e-3)


@pytest.mark.parametrize("name", ["yunet_s_dynamic.onnx", "yunet_s_640_640.onnx"])
def test_yunet_is_decoded_as_opencv_does(shared_data, name):
    import cv2

    fixed = shared_data / "models" / "yunet_s_640_640.onnx"
    theirs = cv2.FaceDetectorYN.create(str(fixed), "", (150, 120), 0.5)
    network = DetectorNetwork(shared_data / "models" / name)
    for file in sorted(shared_data.glob("lfw_photos/people/*/*.jpg"))[:5]:
        bgr = cv2.imread(str(file))[15:135]
        left, top, width, height, *points, score = theirs.detect(bgr)[1][0]
        expected = [score, left + width / 2, top + height / 2, width, height, *points]
        ours = max(network(bgr[..., ::-1]), key=lambda face: face.score)
        assert rows_of([ours])[0] == pytest.approx(expected, abs=1e-2)


@pytest.mark.parametrize(
    ("layers", "size", "message"),
    [
        (random_layers((8, 16, 32), 2)[:2], None, "without landmarks"),
        (random_layers((8, 16, 32), 3), None, "other sizes"),
        (random_layers((8,), 1)[:1], None, "recognition model"),
        (random_layers((8, 16, 32), 2), 64, "only 64x64"),
    ],
)
def test_other_networks_are_refused_by_name(tmp_path, layers, size, message):
    with pytest.raises(UserError, match=message):
        open_detector(write_scrfd(tmp_path / "det.onnx", layers, size))


def test_a_missing_or_broken_file_is_named(tmp_path):
    with pytest.raises(UserError, match=r"det\.onnx is not a file"):
        open_detector(tmp_path / "det.onnx")
    (tmp_path / "det.onnx").write_text("version https://git-lfs.github.com/spec/v1")
    with pytest.raises(UserError, match=r"cannot load .*det\.onnx"):
        open_detector(tmp_path / "det.onnx")
