"""Judge one stage of gpu_check.sh, and print its outcome with the figure that matters.

    python tools/gpu_verdict.py FOLDER/STAGE COMMAND...

A job whose compiled step fails goes on eagerly and exits with status 0, so its log is read too.
"""

import json
import re
import sys
from pathlib import Path
from typing import Any

_LEAST_ACCURACY, _LEAST_GAIN = 0.8, 0.05
# `train` and `bench` each name the path that their step takes.
_PATH = re.compile(r"^(?:Engine|Warming up): (.*)", re.MULTILINE)
_GAVE_UP = re.compile(
    r"^warning: .*(?:eager|CUDA graphs).*|hit config\.recompile_limit", re.MULTILINE
)


def fallback(log: str, settings: dict[str, str]) -> str | None:
    """How the step fell short of the path that `settings` ask for, if it did."""
    if not _is_on(settings.get("graph", "True")):
        return None
    if found := _GAVE_UP.search(log):
        return found[0]
    if not (path := _PATH.search(log)):
        return "its log does not name the step's path"
    if "graph mode" not in path[1] or "eager" in path[1]:
        return f"the step is not wholly compiled ({path[1]})"
    needs_graphs = settings.get("device") == "cuda" and _is_on(settings.get("cuda_graphs", "auto"))
    return "the step has no CUDA graphs" if needs_graphs and "CUDA graphs" not in path[1] else None


def _is_on(value: str) -> bool:
    return value.lower() in ("true", "1", "yes", "on")


def verdict(result: dict[str, Any], log: str, settings: dict[str, str]) -> str:
    if "scores" in result:
        before, after = (result[when]["unseen"]["accuracy"] for when in ("baseline", "scores"))
        figure = f"the accuracy went from {before:.3f} to {after:.3f}"
        if not after >= max(before + _LEAST_GAIN, _LEAST_ACCURACY):
            return f"failed: it did not learn; {figure}"
    elif result.get("part") in ("step", "head"):
        figure = f"{result['images_per_s']:,.0f} img/s"
        if "speedup" in result:
            figure += f", {result['speedup']:.2f} times the baseline"
    else:
        return "ok"
    problem = fallback(log, settings)
    return f"failed: {figure}, but {problem}" if problem else f"ok: {figure}"


def main(stage: str, command: list[str]) -> None:
    result = json.loads(Path(f"{stage}.json").read_text())
    log = Path(f"{stage}.log").read_text(errors="replace")
    settings = dict(word.split("=", 1) for word in command if "=" in word)
    print(verdict(result, log, settings))


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2:])
