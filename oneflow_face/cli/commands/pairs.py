"""`pairs`: make a verification set."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from oneflow_face.cli.model_options import DetectorOption
from oneflow_face.cli.output import JsonFlag, print_result
from oneflow_face.cli.source_options import reads_sources
from oneflow_face.data.datasets.options import DEFAULT_OPTIONS, SourceOptions


@reads_sources()
def command(
    source: Annotated[
        Path,
        typer.Argument(
            help="A folder of people, labelled parts, RecordIO, LFW's pairs.txt, a list of pairs, "
            "a .bin or validation OFRecords."
        ),
    ],
    destination: Annotated[
        Path, typer.Argument(help="A .bin, or a folder for validation OFRecords.")
    ],
    count: Annotated[
        int | None, typer.Option(min=2, max=10_000_000, help="Pairs to draw. Unset, up to 6,000.")
    ] = None,
    folds: Annotated[int, typer.Option(min=1, help="Folds to balance.")] = 10,
    seed: Annotated[int, typer.Option(min=0, help="Decides the pairs and their order.")] = 0,
    image_size: Annotated[
        int | None, typer.Option(min=16, max=1024, help="The side of the images. Unset, 112.")
    ] = None,
    balance: Annotated[
        bool | None,
        typer.Option(
            "--balance/--keep-order",
            help="Deal uneven folds again. Unset, a list gets that and a pair set does not.",
        ),
    ] = None,
    detector: DetectorOption = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace a pair set.")] = False,
    reading: SourceOptions = DEFAULT_OPTIONS,
    as_json: JsonFlag = False,
) -> None:
    """Make a verification set with balanced folds, or change one's format."""
    from oneflow_face.prepare.make_pairs import make_pairs

    report = make_pairs(
        source,
        destination,
        count=count,
        folds=folds,
        seed=seed,
        image_size=image_size,
        balance=balance,
        overwrite=overwrite,
        reading=reading,
        detector=detector,
    )
    text = f"Wrote {report.pairs:,} pairs, {report.matching:,} of them matching, to {destination}"
    if report.reordered:
        text += f", dealt into {folds} balanced folds"
    facts = {"path": str(destination), **asdict(report)}
    facts |= facts.pop("detection")
    if facts.get("no_face"):
        text += ". Photos left out for having no face: {no_face:,}".format_map(facts)
    print_result(facts, text, as_json=as_json)
