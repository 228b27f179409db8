"""Parts and weights, exchanged with the real OneFlow."""

import numpy as np
import pytest

from oneflow_face.data.datasets.open import open_images
from oneflow_face.data.images.decode import decode_into
from oneflow_face.inference.model import open_model
from oneflow_face.weights.foreign.oneflow_folder import write_oneflow_folder
from oneflow_face.weights.open import open_weights
from oneflow_face.weights.source import ModelSource

pytestmark = pytest.mark.slow

BUILD = """
        import numpy as np, oneflow as flow
        from oneflow_face.weights.model_file import ModelSpec
        with flow.mock_torch.enable():
            from oneflow_face.models.build import build_backbone
            model = build_backbone(ModelSpec(network="mbf", embedding_size=16))
        images = np.load("images.npy").astype("f4").transpose(0, 3, 1, 2)
        x = flow.tensor((images - 127.5) / 127.5).contiguous()
"""


def test_oneflows_reader_and_decoder_read_our_parts(there, samples, program, tmp_path):
    program("convert", tmp_path / "faces", tmp_path / "ours", "--num-parts", 3)
    labels = there("""
        import numpy as np, oneflow as flow
        records = flow.nn.OFRecordReader(
            "ours/train", batch_size=12, data_part_num=3, part_name_suffix_length=5
        )()
        images = flow.nn.OFRecordImageDecoder("encoded", color_space="RGB")(records)
        images = flow.tensor_buffer_to_tensor(images, flow.uint8, (112, 112, 3))
        np.save("decoded.npy", images.numpy())
        print(flow.nn.OFRecordRawDecoder("label", shape=(), dtype=flow.int32)(records).tolist())
    """)
    dataset = open_images(tmp_path / "ours")
    assert labels == dataset.labels.tolist()
    assert sorted(labels) == [label for label, _ in samples]
    ours = np.empty((112, 112, 3), np.uint8)
    for position, theirs in enumerate(np.load(tmp_path / "decoded.npy")):
        decode_into(dataset.image(position), ours)
        assert np.abs(ours.astype(int) - theirs).mean() < 2  # Two builds of libjpeg.


def test_we_read_parts_written_with_oneflows_schema(there, samples, tmp_path):
    there("""
        import struct
        from pathlib import Path
        from oneflow.core.record.record_pb2 import OFRecord
        Path("theirs").mkdir()
        for number, path in enumerate(sorted(Path("faces").glob("*/*.jpg"))):
            record = OFRecord()
            record.feature["encoded"].bytes_list.value.append(path.read_bytes())
            label = record.feature["label"]
            (label.int32_list if number < 5 else label.int64_list).value.append(number // 3)
            with open(f"theirs/part-{int(number >= 5)}", "ab") as part:
                part.write(struct.pack("q", record.ByteSize()) + record.SerializeToString())
    """)
    dataset = open_images(tmp_path / "theirs")
    assert [(label, bytes(dataset.image(i))) for i, label in enumerate(dataset.labels)] == samples


def test_weights_travel_from_flow_save_and_back_to_flow_load(there, tmp_path):
    images = np.random.default_rng(0).integers(0, 256, (4, 112, 112, 3), np.uint8)
    np.save(tmp_path / "images.npy", images)
    theirs = there(f"""{BUILD}
        for layer in model.modules():
            layer.momentum = 1.0
        model(x)  # Gives BatchNorm statistics of its own.
        flow.save(model.state_dict(), "theirs")
        print(model.eval()(x).tolist())
    """)
    ours = open_model(ModelSource(tmp_path / "theirs"), device="cpu").embed(images)
    np.testing.assert_allclose(ours, theirs, atol=1e-3 * np.abs(theirs).max())

    write_oneflow_folder(tmp_path / "ours", open_weights(ModelSource(tmp_path / "theirs"))[1])
    again = there(f"""{BUILD}
        model.load_state_dict(flow.load("ours"))
        print(model.eval()(x).tolist())
    """)
    np.testing.assert_allclose(again, theirs, atol=1e-6)
