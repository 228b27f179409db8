"""The options that say how to read a source of images, declared once for every command."""

import inspect
from collections.abc import Callable, Collection
from functools import wraps
from typing import Annotated, Any, Literal

from typer import Option

from oneflow_face.data.datasets.options import DEFAULT_OPTIONS, SourceOptions

Command = Callable[..., None]


_OPTIONS: dict[str, Any] = {
    "root": Annotated[
        str | None,
        Option("--root", "--images", help="Where a list's paths start. Unset, the list's folder."),
    ],
    "label_column": Annotated[
        str | None,
        Option(help="The labels' heading, column number from 1, WebDataset suffix, or `folder`."),
    ],
    "landmarks": Annotated[
        str | None, Option(help="Align faces by this list of path, x1 y1 ... x5 y5.")
    ],
    "person_depth": Annotated[
        int | None,
        Option(min=1, help="Which folder is the person: 1 in person/video/, 2 in group/person/."),
    ],
    "shared_names": Annotated[
        Literal["merge", "apart"] | None,
        Option(help="Whether a name in two sources, or as Ann and ann, is one person or two."),
    ],
    "unlisted": Annotated[
        Literal["keep", "drop"] | None,
        Option(help="What to do with a .rec's images that its .idx leaves out."),
    ],
    "max_missing": Annotated[
        float, Option(help="The share of a source's images that may be missing, from 0 to 1.")
    ],
    "whole_images": Annotated[
        bool, Option("--whole-images", help="Shrink large photos whole, without finding a face.")
    ],
    "source_prefix": Annotated[
        str, Option("--source-prefix", "--prefix", help="How the source's part names start.")
    ],
}


def reads_sources(*, without: Collection[str] = ()) -> Callable[[Command], Command]:
    """Turn a command's parameter `reading: SourceOptions` into one option for each of its fields.

    `without` names the fields that could have no effect on this command.
    """
    options = [
        inspect.Parameter(
            name,
            inspect.Parameter.KEYWORD_ONLY,
            default=getattr(DEFAULT_OPTIONS, name),
            annotation=annotation,
        )
        for name, annotation in _OPTIONS.items()
        if name not in without
    ]

    def decorate(command: Command) -> Command:
        @wraps(command)
        def run(**arguments: Any) -> None:
            given = {option.name: arguments.pop(option.name) for option in options}
            command(**arguments, reading=SourceOptions(**given))

        own = [p for p in inspect.signature(command).parameters.values() if p.name != "reading"]
        run.__signature__ = inspect.Signature([*own, *options])  # type: ignore[attr-defined]
        run.__annotations__ = {each.name: each.annotation for each in (*own, *options)}
        return run

    return decorate
