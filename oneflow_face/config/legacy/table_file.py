"""Table config files: `network`, `dataset` and `loss` tables, with `default` and `config`."""

import logging
import re
from collections.abc import Mapping
from typing import Any

from oneflow_face.config.keys import typed_value
from oneflow_face.config.layers import Layer, LayeredConfig
from oneflow_face.config.legacy.dialect import Dialect
from oneflow_face.config.losses import LOSSES
from oneflow_face.config.older_keys import ALIASES
from oneflow_face.config.python_file import PythonFile, running
from oneflow_face.errors import UserError

log = logging.getLogger(__name__)

TABLES = ("network", "dataset", "loss")
DIALECT = Dialect("oneflow_face's insightface_train.py", {"weight_decay_mode": "decoupled"})


def is_table_file(file: PythonFile) -> bool:
    return all(isinstance(file.names.get(name), Mapping) for name in (*TABLES, "default"))


def choose_rows(file: PythonFile, overrides: Mapping[str, Any]) -> tuple[Layer, str]:
    """Return the rows that the overrides or `default` name as a layer, and a name for the run."""
    rows = {table: _row_name(file, table, overrides) for table in TABLES}
    values = _generated(file, rows) | rows
    values["network"] = _network(file, values.pop("net_name", None), rows["network"])
    values["loss"] = _loss(file, values.pop("loss_name", None), rows["loss"])
    if "val_batch_size_per_device" in values and "val_batch_size" in values:
        _drop_global_validation_batch(file, values)
    run_name = f"{rows['network']}-{rows['loss']}-{rows['dataset']}"
    return Layer(str(file.path), values, file.lines), run_name


def divide_validation_batch(config: LayeredConfig) -> None:
    """Make `val_batch_size` a size per rank, because a table file's is global."""
    entry = config.entries.get("val_batch_size")
    if entry and entry.spelling == "val_batch_size":
        ranks = config["num_nodes"] * config["device_num_per_node"]
        config.put("val_batch_size", -(-entry.value // ranks), entry)


def _drop_global_validation_batch(file: PythonFile, values: dict[str, Any]) -> None:
    """Drop the global size that a file derived, as the overrides may change its rank count."""
    per_node = "gpu_num_per_node" if "gpu_num_per_node" in values else "device_num_per_node"
    total, each, nodes, devices = (
        typed_value(ALIASES.get(key, key), values.get(key, 1), f"{key} ({file.path})")
        for key in ("val_batch_size", "val_batch_size_per_device", "num_nodes", per_node)
    )
    del values["val_batch_size"]
    if total not in (each * devices, each * devices * nodes):
        log.warning(
            "val_batch_size=%d (%s) has no effect, as val_batch_size_per_device=%d beats it.",
            total,
            file.path,
            each,
        )


def _row_name(file: PythonFile, table: str, overrides: Mapping[str, Any]) -> str:
    given = overrides.get(table, file.names["default"].get(table))
    name = typed_value("dataset", given, f"--{table}")
    if name not in file.names[table]:
        found = f"has no {table} {name!r}" if name else f"has no default {table}"
        rows = ", ".join(map(str, file.names[table]))
        raise UserError(f"{file.path} {found}. Give --{table} one of {rows}, or add a row.")
    return name


def _generated(file: PythonFile, rows: dict[str, str]) -> dict[str, Any]:
    names = file.names
    with running(file.path):
        if "generate_config" in names:
            names["generate_config"](rows["network"], rows["dataset"], rows["loss"])
            return {**names["default"], **names.get("config", {})}
        values = {**names["default"], **names.get("config", {})}
        for table in ("loss", "network", "dataset"):
            values.update(names[table][rows[table]])
        return values


def _network(file: PythonFile, net_name: Any, row: str) -> str:
    if net_name is None:
        return row
    if net_name == "fmobilefacenet":
        return "y1"
    if depth := re.fullmatch(r"fresnet(\d+)", str(net_name)):
        return f"r{depth[1]}"
    raise UserError(
        f"{file.path} gives network {row!r} the net_name {net_name!r}. "
        "Use fmobilefacenet, or fresnet and a depth, as in fresnet100."
    )


def _loss(file: PythonFile, loss_name: Any, row: str) -> str:
    if loss_name is None:
        return row
    if loss_name == "softmax":
        return "softmax"
    if loss_name == "margin_softmax":
        return row if row in LOSSES and row != "softmax" else "combined"
    raise UserError(
        f"{file.path} gives loss {row!r} the loss_name {loss_name!r}. "
        "Use softmax or margin_softmax."
    )
