import pytest

from oneflow_face.config.load import load_settings
from oneflow_face.config.losses import LOSSES, Loss, name_for_margins
from oneflow_face.config.settings import Settings
from oneflow_face.engines.oneflow.support import check_settings
from oneflow_face.engines.torch.head.margin import MARGINS, Margin
from oneflow_face.errors import UserError


@pytest.mark.parametrize("name", LOSSES)
def test_a_loss_keeps_its_name_and_has_its_keys_and_margin_function(name):
    assert load_settings("base", {"loss": name}).loss == name
    assert set(LOSSES[name].keys) <= set(Settings.model_fields)
    assert LOSSES[name].margin in MARGINS


def test_a_new_loss_with_arcfaces_numbers_never_becomes_arcface(monkeypatch):
    assert name_for_margins("mine", 1, 0.5, 0) == "mine"
    monkeypatch.setitem(LOSSES, "combined", Loss("unwritten", LOSSES["arcface"].numbers))
    settings = load_settings("base", {"loss": "combined"})
    with pytest.raises(KeyError, match="unwritten"):
        Margin.from_settings(settings)
    with pytest.raises(UserError, match="loss=combined"):
        check_settings(settings)
