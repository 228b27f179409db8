"""`convert`: pack datasets as OFRecord parts, or unpack them."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from oneflow_face.cli.output import JsonFlag, print_result


def command(
    sources: Annotated[
        list[Path], Argument(help="RecordIO, OFRecord, a folder per person, or a list of images.")
    ],
    dest: Annotated[Path, Argument(help="The folder to write.")],
    to: Annotated[str, Option(help="ofrecord, rec or folders.")] = "ofrecord",
    num_parts: Annotated[int | None, Option(help="Unset, a part for each 512 MiB.")] = None,
    suffix_length: Annotated[int, Option(help="The width of part numbers.")] = 5,
    shuffle: Annotated[bool, Option(help="Shuffle all images together.")] = True,
    seed: Annotated[int, Option(help="For the shuffle and the split.")] = 0,
    image_size: Annotated[
        int | None, Option(help="Unset, loose files become 112 and packed images stay as they are.")
    ] = None,
    landmarks: Annotated[
        Path | None, Option(help="Align faces by this list of path, x1 y1 ... x5 y5.")
    ] = None,
    root: Annotated[
        Path | None, Option(help="Where a list's paths start. Unset, the list's folder.")
    ] = None,
    source_prefix: Annotated[str, Option(help="How the source's part names start.")] = "part-",
    min_images: Annotated[int, Option(help="Leave out people with fewer images.")] = 1,
    renumber: Annotated[bool, Option("--renumber", help="Close gaps between labels.")] = False,
    split: Annotated[
        str | None, Option(help="Shares for training, validation and test: 0.9,0.05,0.05.")
    ] = None,
    split_by: Annotated[
        str, Option(help="identity (gives .bin pair sets) or image (gives labelled parts).")
    ] = "identity",
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the dataset in DEST.")] = False,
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
        landmarks=landmarks,
        root=root,
        source_prefix=source_prefix,
        min_images=min_images,
        renumber=renumber,
        split=split,
        split_by=split_by,
        overwrite=overwrite,
    )
    print_result(facts, _summary(facts), as_json=as_json)


def _summary(facts: dict[str, Any]) -> str:
    lines = [
        f"Wrote {facts['images']:,} images of {facts['classes']:,} people to {facts['destination']}"
    ]
    for name, split in facts["splits"].items():
        lines.append(f"  {name}: " + ", ".join(f"{key} {count:,}" for key, count in split.items()))
    if facts["pair_sets"]:
        lines.append("  pair sets: " + ", ".join(facts["pair_sets"]))
    for key, title in (("re_encoded", "resized or re-encoded"), ("skipped", "skipped")):
        if facts[key]:
            lines.append(f"  {title}: {facts[key]:,}")
    return "\n".join(lines)
