"""The items of `source_weights`: numbers in the order of the sources, or `name:number`."""

import math
import re
from collections.abc import Iterator, Sequence

_ITEM = re.compile(r"(?:(?P<name>.*)[:=])?(?P<weight>[^:=]*)", re.DOTALL)


def names_and_weights(items: Sequence[float | str]) -> list[tuple[str, float]]:
    """Split each item. A missing name is empty, and a weight that is no number is NaN."""
    return [_split(str(item)) for item in items]


def source_weight_problems(items: Sequence[float | str]) -> Iterator[str]:
    pairs = names_and_weights(items)
    wrong = [item for item, (_, w) in zip(items, pairs, strict=True) if not 0 <= w < math.inf]
    example = "as in source_weights=3,1 or source_weights=public:3,own:1"
    if wrong:
        yield f"source_weights holds {wrong[0]!r}. Give weights of 0 or more, {example}."
    elif len({bool(name) for name, _ in pairs}) > 1:
        yield f"source_weights names only some sources. Name all or none, {example}."
    elif pairs and not any(weight for _, weight in pairs):
        yield "source_weights are all 0, which leaves nothing to draw. Raise at least one."


def _split(item: str) -> tuple[str, float]:
    found = _ITEM.fullmatch(item)
    assert found
    try:
        return (found["name"] or "").strip(), float(found["weight"])
    except ValueError:
        return "", math.nan
