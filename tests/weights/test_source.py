import pytest
import safetensors.numpy

import oneflow_face
from oneflow_face.errors import UserError
from oneflow_face.models.spec import ModelSpec
from oneflow_face.weights import source
from oneflow_face.weights.model_file import save_model
from oneflow_face.weights.open import open_weights
from oneflow_face.weights.source import ModelSource
from tests.weights.foreign.makers import ir18, state


@pytest.fixture
def own(tmp_path):
    """Its name holds an option's, which no message may rewrite."""
    path = tmp_path / "out --bgr.safetensors"
    save_model(path, ModelSpec("stranger:build"), {})
    return path


def refusal(model):
    with pytest.raises(UserError) as raised:
        open_weights(model)
    return str(raised.value)


@pytest.mark.parametrize(
    ("options", "network", "bgr"),
    [
        (source.COMMAND_OPTIONS, "--network stranger:build", "--bgr"),
        (source.OTHER_MODEL_OPTIONS, "--other-network stranger:build", "--other-bgr"),
        (source.PYTHON_KEYWORDS, 'network="stranger:build"', "bgr=True"),
    ],
)
def test_a_message_names_the_users_own_option(own, options, network, bgr):
    assert refusal(ModelSource(own, options=options)).endswith(f"add {network}.")
    said = refusal(ModelSource(own, bgr=True, options=options))
    assert said.startswith(f"{own} takes RGB. Leave out {bgr},")


def test_load_model_names_its_keywords(own):
    with pytest.raises(UserError, match="Leave out bgr=True"):
        oneflow_face.load_model(own, bgr=True)


def test_a_user_who_cannot_give_the_colours_is_sent_to_export(tmp_path):
    path = tmp_path / "ir.safetensors"
    safetensors.numpy.save_file({key: value.numpy() for key, value in state(ir18()).items()}, path)
    other = ModelSource(path, options=source.OTHER_MODEL_OPTIONS)
    assert "Add --other-bgr if they are AdaFace's, or --other-rgb if" in refusal(other)
    for options in (source.JOB_SETTINGS, source.TEACHER_SETTINGS, source.NO_OPTIONS):
        assert "First `export` the file" in refusal(ModelSource(path, options=options))
