"""`inspect`: describe a dataset, pair set, checkpoint, run or model."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from oneflow_face.cli.output import JsonFlag, print_result, table
from oneflow_face.cli.source_options import reads_sources
from oneflow_face.cli.thresholds import describe_thresholds
from oneflow_face.data.datasets.options import DEFAULT_OPTIONS, SourceOptions
from oneflow_face.errors import UserError

_ENTRIES_SHOWN = 20


@reads_sources(without=("whole_images", "landmarks"))
def command(
    path: Annotated[
        Path, Argument(help="A dataset, pair set, checkpoint, run, RUN:best or model.")
    ],
    verify: Annotated[
        bool, Option("--verify", help="Decode every image, or check every checksum.")
    ] = False,
    sheet: Annotated[Path | None, Option(help="Draw a contact sheet in this PNG or JPEG.")] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the sheet.")] = False,
    reading: SourceOptions = DEFAULT_OPTIONS,
    as_json: JsonFlag = False,
) -> None:
    """Describe a dataset, pair set, checkpoint, run or model."""
    from oneflow_face.prepare.inspect.inspect import inspect

    facts = inspect(path, verify=verify, sheet=sheet, overwrite=overwrite, reading=reading)
    print_result(facts, _table(facts), as_json=as_json)
    if verify and (unreadable := facts.get("unreadable")):
        raise UserError(
            f"{len(unreadable):,} of the images cannot be read; the first is "
            f"{unreadable[0]['where']}. `convert --image-size N` leaves such images out."
        )


def _table(facts: dict[str, Any]) -> str:
    shown = {key: value for key, value in facts.items() if value not in (None, [], {})}
    thresholds, has_mean_face = shown.pop("thresholds", None), shown.pop("mean_face", False)
    if measured_on := shown.get("threshold_set"):
        shown["threshold_set"] = {
            key: value for key, value in measured_on.items() if value is not None
        }
    if "metadata" in shown:
        shown["metadata"] = "\n".join(f"{key}: {text}" for key, text in shown["metadata"].items())
    text = table((key.replace("_", " "), _text(value)) for key, value in shown.items())
    if thresholds:
        text += "\n" + describe_thresholds(thresholds, has_mean_face)
    if facts.get("unused_labels"):
        text += "\nThe labels have gaps. `convert --renumber` closes them."
    # File names need not be valid Unicode.
    return text.encode(errors="backslashreplace").decode()


def _text(value: Any) -> str:
    match value:
        case bool():
            return "yes" if value else "no"
        case int():
            return f"{value:,}"
        case float():
            return f"{round(value, 6):,.12g}"
        case {"where": where, "reason": reason}:
            return f"{where}: {reason}"
        case dict():
            return ", ".join(f"{key}: {_text(item)}" for key, item in value.items())
        case [dict(), *_]:
            more = len(value) - _ENTRIES_SHOWN
            rest = [f"and {more:,} more; --json lists them all"] if more > 0 else []
            return "\n".join([*map(_text, value[:_ENTRIES_SHOWN]), *rest])
        case [list(), *_]:
            return ", ".join(f"{a}" if a == b else f"{a} to {b}" for a, b in value)
        case [*_]:
            return ", ".join(map(_text, value))
    return str(value)
