"""`convert`: pack datasets as OFRecord parts, or unpack them."""

from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

from oneflow_face.cli.model_options import DetectorOption
from oneflow_face.cli.output import JsonFlag, print_result, table
from oneflow_face.cli.source_options import reads_sources
from oneflow_face.data.datasets.options import DEFAULT_OPTIONS, SourceOptions


@reads_sources()
def command(
    sources: Annotated[
        list[Path],
        Argument(help="WebDataset, Parquet, zip, tar, RecordIO, OFRecord, folders or a list."),
    ],
    dest: Annotated[Path, Argument(help="The folder to write.")],
    to: Annotated[
        Literal["ofrecord", "rec", "folders"], Option(help="The format to write.")
    ] = "ofrecord",
    num_parts: Annotated[
        int | None, Option(min=1, max=100_000, help="Unset, a part for each 512 MiB.")
    ] = None,
    suffix_length: Annotated[int, Option(min=1, max=20, help="The width of part numbers.")] = 5,
    shuffle: Annotated[bool, Option(help="Shuffle all images together.")] = True,
    seed: Annotated[int, Option(min=0, max=2**63, help="For the shuffle and the split.")] = 0,
    image_size: Annotated[
        int | None,
        Option(min=16, max=1024, help="Unset, it is 112, but .rec and parts stay as they are."),
    ] = None,
    detector: DetectorOption = None,
    fixes: Annotated[
        Path | None, Option(help="Apply the actions in this findings.csv, from `audit`.")
    ] = None,
    min_images: Annotated[
        int, Option(min=1, max=2**31, help="Leave out people with fewer images.")
    ] = 1,
    renumber: Annotated[bool, Option("--renumber", help="Close gaps between labels.")] = False,
    split: Annotated[
        str | None, Option(help="Shares for training, validation and test: 0.9,0.05,0.05.")
    ] = None,
    split_by: Annotated[
        Literal["identity", "image"],
        Option(help="identity gives .bin pair sets, and image labelled parts."),
    ] = "identity",
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the dataset in DEST.")] = False,
    reading: SourceOptions = DEFAULT_OPTIONS,
    as_json: JsonFlag = False,
) -> None:
    """Pack one or more datasets as shuffled OFRecord parts, or unpack them again."""
    from oneflow_face.prepare.convert.convert import convert

    facts = convert(
        sources,
        dest,
        to=to,
        num_parts=num_parts,
        suffix_length=suffix_length,
        shuffle=shuffle,
        seed=seed,
        image_size=image_size,
        detector=detector,
        fixes=fixes,
        min_images=min_images,
        renumber=renumber,
        split=split,
        split_by=split_by,
        overwrite=overwrite,
        reading=reading,
    )
    print_result(facts, _summary(facts), as_json=as_json)


def _summary(facts: dict[str, Any]) -> str:
    rows = [
        (name, ", ".join(f"{key} {count:,}" for key, count in split.items()))
        for name, split in facts["splits"].items()
    ]
    if facts["pair_sets"]:
        rows.append(("pair sets", ", ".join(facts["pair_sets"])))
    titles = {
        "re_encoded": "resized or re-encoded",
        "several_faces": "with several faces",
        "merged": "people merged",
        "moved": "moved to another person",
        "skipped": "skipped",
        "no_face": "  with no face",
        "dropped": "  dropped by the fixes",
    }
    rows += [(title, f"{facts[key]:,}") for key, title in titles.items() if facts.get(key)]
    wrote = "Wrote {images:,} images of {classes:,} people to {destination}".format_map(facts)
    return f"{wrote}\n{table(rows, indent=2)}"
