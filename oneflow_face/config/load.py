"""Loading a CONFIG argument and its overrides as checked settings."""

import ast
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from oneflow_face.config.json_file import saved_layer
from oneflow_face.config.keys import typed_value
from oneflow_face.config.layers import Layer, LayeredConfig
from oneflow_face.config.legacy import arcface_torch, table_file
from oneflow_face.config.legacy.translate import adjust_older_mobilefacenet
from oneflow_face.config.overrides import COMMAND_LINE, parse_overrides
from oneflow_face.config.presets import find_config
from oneflow_face.config.python_file import PythonFile, parse_file, run_file
from oneflow_face.config.resolve import resolve
from oneflow_face.config.settings import Settings, unknown_address
from oneflow_face.errors import UserError

_MOST_NODES = 65536


def load_settings(
    config: str | Path,
    overrides: Sequence[str] | Mapping[str, Any] = (),
    *,
    needs_addresses: bool = True,
) -> Settings:
    """Read a .py file, a run's config.json or a preset, and apply the overrides.

    `overrides` is a mapping, or a sequence of command-line words. Any mistake raises UserError.
    Pass `needs_addresses=False` if the nodes are only planned for, or if another launcher started
    them.
    """
    path = find_config(config)
    typed = parse_overrides(overrides)
    if path.suffix.lower() == ".json":
        layered, run_name = _from_json(path, typed), None
    else:
        file = run_file(path)
        read = _from_table if table_file.is_table_file(file) else _from_flat
        layered, run_name = read(file, typed)
    if not needs_addresses:
        _make_up_addresses(layered)
    return resolve(layered, str(path), run_name)


def _make_up_addresses(layered: LayeredConfig) -> None:
    known, nodes = layered["node_ips"], layered["num_nodes"]
    if nodes > _MOST_NODES:
        raise UserError(f"num_nodes is {nodes:,}. Give at most {_MOST_NODES:,}.")
    if unknown := [unknown_address(node) for node in range(len(known), nodes)]:
        layered.put("node_ips", [*known, *unknown], layered.entries["num_nodes"])


def _from_json(path: Path, typed: dict[str, Any]) -> LayeredConfig:
    resuming = bool(typed_value("resume", typed.get("resume"), f"resume ({COMMAND_LINE})"))
    saved = saved_layer(path, resuming, typed)
    return LayeredConfig([saved, Layer(COMMAND_LINE, typed)])


def _from_table(file: PythonFile, typed: dict[str, Any]) -> tuple[LayeredConfig, str | None]:
    """Layer a table file's rows and the overrides, and name the run after those rows."""
    rows, run_name = table_file.choose_rows(file, typed)
    rest = {key: value for key, value in typed.items() if key not in table_file.TABLES}
    layered = table_file.DIALECT.layered(file.path, [rows, Layer(COMMAND_LINE, rest)])
    table_file.divide_validation_batch(layered)
    return layered, run_name


def _from_flat(file: PythonFile, typed: dict[str, Any]) -> tuple[LayeredConfig, str | None]:
    """Layer a flat file and the overrides. Also return the run's name, if the file decides it."""
    layers = _flat_layers(file, typed)
    values = _merged(layers)
    if dialect := arcface_torch.dialect_of(values, typed):
        layered = dialect.layered(file.path, [*layers, Layer(COMMAND_LINE, typed)])
        arcface_torch.drop_sgd_momentum(layered)
        # arcface_torch's later files often share network, loss and dataset, so the run is named
        # after the file.
        return layered, file.path.stem if "margin_list" in values else None
    layered = LayeredConfig([*layers, Layer(COMMAND_LINE, typed)])
    adjust_older_mobilefacenet(layered, values, str(file.path))
    return layered, None


def _flat_layers(file: PythonFile, overrides: Mapping[str, Any]) -> list[Layer]:
    """Return the layers of a flat file, lowest first: any base.py beside it, then the file."""
    values = _config_of(file)
    layers = []
    if base := _base_beside(file.path):
        inherited = _config_of(base)
        layers.append(Layer(str(base.path), inherited, base.lines))
        if file.imports_neighbours:
            values = {
                key: value
                for key, value in values.items()
                if key in file.lines or key not in inherited or repr(value) != repr(inherited[key])
            }
    layers.append(Layer(str(file.path), values, file.lines))
    _refuse_another_dataset(file.path, _merged(layers), overrides)
    return layers


def _merged(layers: Sequence[Layer]) -> dict[str, Any]:
    return {key: value for layer in layers for key, value in layer.values.items()}


def _config_of(file: PythonFile) -> dict[str, Any]:
    config = file.names.get("config")
    if not isinstance(config, Mapping):
        raise UserError(
            f"{file.path} defines no mapping named `config`. "
            "Start it with `config = EasyDict()`, then set `config.key = value`."
        )
    return dict(config)


def _base_beside(path: Path) -> PythonFile | None:
    """Run the base.py beside a config file, unless it never defines or imports `config`."""
    base = path.with_name("base.py")
    if path.name == base.name or not base.is_file():
        return None
    for node in ast.walk(parse_file(base)):
        assigned = isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store) and node.id
        imported = isinstance(node, ast.alias) and (node.asname or node.name)
        if "config" in (assigned, imported):
            return run_file(base)
    return None


def _refuse_another_dataset(
    path: Path, values: Mapping[str, Any], overrides: Mapping[str, Any]
) -> None:
    own = values.get("dataset")
    if own and "dataset" in overrides and str(overrides["dataset"]) != str(own):
        raise UserError(
            f"dataset={overrides['dataset']} cannot be applied to {path}, which has already chosen "
            f"its paths, counts and schedule for {own!r}. Edit the file, or take another config."
        )
