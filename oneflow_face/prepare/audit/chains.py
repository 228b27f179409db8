"""Things that are linked two by two, as groups."""

from collections.abc import Iterable


def chains(links: Iterable[tuple[int, int]]) -> dict[int, int]:
    """Join each link's first to its second, and give all who were joined their chain's end."""
    towards: dict[int, int] = {}

    def end(item: int) -> int:
        way = []
        while item in towards:
            way.append(item)
            item = towards[item]
        towards.update(dict.fromkeys(way, item))
        return item

    for first, second in links:
        if (start := end(first)) != (stop := end(second)):
            towards[start] = stop
    return {item: end(item) for item in list(towards)}
