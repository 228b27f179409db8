import json
import shutil

import pytest

from oneflow_face.config import presets
from oneflow_face.config.load import load_settings
from oneflow_face.errors import UserError

HEAD = "from easydict import EasyDict\nconfig = EasyDict()\n"


def test_a_flat_file_is_merged_over_the_base_beside_it(flat):
    flat("base", lr=0.5, sample_rate=0.5, seed=1)
    settings = load_settings(flat(sample_ratio=0.2, seed=2), ["seed=3"])
    assert (settings.lr, settings.sample_rate, settings.seed) == (0.5, 0.2, 3)


def test_a_base_that_is_no_config_is_not_run(flat, tmp_path):
    (tmp_path / "base.py").write_text("raise RuntimeError")
    assert load_settings(flat(seed=2)).seed == 2


@pytest.mark.parametrize(
    "line",
    [
        "from .base import config",
        "from . import base; config = base.config",
        "from configs.base import *",
        "from configs import base; config = base.config",
        "import configs.base; config = configs.base.config",
        "import configs.base as base; config = base.config",
        "from base import config",
    ],
)
def test_a_file_may_import_its_base_and_leaves_no_trace(flat, tmp_path, line):
    flat("base", lr=0.5, partial_fc=0, sample_rate=1)
    path = tmp_path / "my recipe.v2.py"
    path.write_text(f"{line}\nconfig.lr *= 2\nconfig.sample_ratio = 0.1\n")
    for _ in range(2):
        settings = load_settings(path)
        assert (settings.lr, settings.sample_rate) == (1, 0.1)
    assert {file.name for file in tmp_path.iterdir()} == {"base.py", path.name}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("config.lr = = 1", "line 3: SyntaxError"),
        ("config.lr = 1 / 0", "line 3: ZeroDivisionError"),
        ("import not_installed_anywhere", "line 3: ModuleNotFoundError"),
        ("from .absent import x", "line 3: ImportError: there is no absent.py"),
        ("raise SystemExit(0)", "line 3: SystemExit"),
        ("config.sampel_rate = 0.1", r"line 3\). Did you mean sample_rate"),
        ("config.lr = -1", r"line 3\) is -1"),
        ("config.lr = config", r"line 3\) is "),
        ("del config", "no mapping named `config`"),
    ],
)
@pytest.mark.parametrize("name", ["base", "recipe"])
def test_a_mistake_names_its_file_and_line(flat, tmp_path, name, line, message):
    path = flat()
    (tmp_path / f"{name}.py").write_text(HEAD + line)
    with pytest.raises(UserError, match=f"{name}.py.*{message}"):
        load_settings(path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-16-le", "utf-16-be", "cp1252"])
@pytest.mark.parametrize(("newline", "end"), [("\r\n", ""), ("\r", ""), ("\n", "\x1a")])
def test_a_file_that_declares_no_encoding_loads(tmp_path, encoding, newline, end):
    source = f"# Mine\n{HEAD}config.output = 'José'\n{end}".replace("\n", newline)
    (tmp_path / "recipe.py").write_bytes(source.encode(encoding))
    assert load_settings(tmp_path / "recipe.py").output == "José"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "gbk"])
def test_a_file_saved_on_windows_loads(tmp_path, encoding):
    source = f"# coding: {encoding}\n{HEAD}config.output = '人脸'\n".replace("\n", "\r\n")
    (tmp_path / "recipe.py").write_bytes(source.encode(encoding))
    assert load_settings(tmp_path / "recipe").output == "人脸"


def test_what_a_file_prints_stays_off_stdout(tmp_path, capsys):
    (tmp_path / "recipe.py").write_text(HEAD + "print('hello')")
    load_settings(tmp_path / "recipe.py")
    assert tuple(capsys.readouterr()) == ("", "hello\n")


def test_only_an_older_file_must_say_which_mobilefacenet_it_means(flat, caplog):
    assert load_settings(flat(network="mbf", fc_type="FC")).fc_type == "FC"
    assert not caplog.messages
    older = flat(network="mbf", fc_type="FC", warmup_epoch=-1)
    with pytest.raises(UserError, match=r"mbf meant y1\. Add network=y1 .* or network=mbf"):
        load_settings(older)
    for network in ("mbf", "y1"):
        settings = load_settings(older, [f"network={network}"])
        assert (settings.network, settings.fc_type) == (network, None)


def save(settings, folder, version=1):
    content = settings.model_dump(mode="json") | {"format_version": version}
    (folder / "config.json").write_text(json.dumps(content))


@pytest.mark.parametrize("words", ["", "--loss softmax --network y1", "--dataset many --use_fp16"])
def test_a_saved_run_loads_unchanged_and_silently(table, tmp_path, caplog, words):
    settings = load_settings(table, words.split())
    save(settings, tmp_path)
    caplog.clear()
    assert load_settings(tmp_path / "config.json") == load_settings(tmp_path) == settings
    assert not caplog.messages


def test_a_saved_run_takes_overrides_and_forgets_its_orders(tmp_path):
    save(load_settings("speed", ["--overwrite", "max_steps=5", "fp16=0"]), tmp_path)
    words = ["loss=cosface", "sample_rate=0.5", "num_epoch=2", "precision=bf16", "--resume"]
    settings = load_settings(tmp_path, words)
    assert (settings.overwrite, settings.max_steps, settings.total_steps) == (False, None, None)
    assert (settings.loss_m2, settings.loss_m3, settings.partial_fc) == (0, 0.4, True)
    assert settings.precision == "bf16"


def test_a_damaged_or_newer_json_is_refused(tmp_path):
    save(load_settings("base"), tmp_path, version=2)
    with pytest.raises(UserError, match="format_version 2"):
        load_settings(tmp_path)
    (tmp_path / "config.json").write_text('{"lr":')
    with pytest.raises(UserError, match=r"not valid JSON.*line 1"):
        load_settings(tmp_path)


@pytest.mark.parametrize("name", presets.preset_names())
def test_a_preset_loads_silently_from_anywhere(name, tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    settings = load_settings(name)
    assert (settings.node_ips, settings.ofrecord_path) == (("127.0.0.1",), None)
    assert not caplog.messages
    assert load_settings(f"configs/{name}.py") == settings


@pytest.mark.parametrize("network", ["r50", "r100", "mbf"])
@pytest.mark.parametrize(
    ("dataset", "classes"),
    [("emore", 85742), ("ms1m-retinaface-t1", 93431), ("glint360k", 360232), ("webface", 10572)],
)
def test_every_dataset_has_three_presets(dataset, classes, network):
    settings = load_settings(f"{dataset.replace('ms1m-retinaface-t1', 'ms1mv3')}_{network}")
    assert (settings.dataset, settings.num_classes, settings.network) == (dataset, classes, network)


def test_a_copied_preset_still_works(tmp_path):
    shutil.copy(presets.FOLDER / "emore_r100.py", tmp_path / "mine.py")
    assert load_settings(tmp_path / "mine.py") == load_settings("emore_r100")


def test_an_unknown_name_lists_the_presets_and_a_wrong_path_is_no_preset(tmp_path):
    with pytest.raises(UserError, match=r"Did you mean emore_r50\?.*small_faces_long, speed"):
        load_settings("emor_r50")
    with pytest.raises(UserError, match="not a config file"):
        load_settings(tmp_path / "configs" / "emore_r50.py")
