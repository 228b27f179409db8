"""The checks as a user gets them: one for all ranks, and fit to paste in public."""

import os
import re
import textwrap
from collections import defaultdict
from collections.abc import Sequence
from itertools import groupby
from typing import Any

from oneflow_face.launch.result import JobResult

_URL_LOGIN = re.compile(r"(?<=://)[^/\s]+@")
_SECRET_NAME = re.compile(r"TOKEN|SECRET|PASSW|CREDENTIAL|KEY", re.IGNORECASE)
_SHORTEST_SECRET = 8


def merged(name: str, findings: Sequence[tuple[bool, str]]) -> dict[str, Any]:
    """One check from each rank's finding. Ranks that found the same are named together."""
    ranks = defaultdict(list)
    for rank, (_, detail) in enumerate(findings):
        ranks[detail].append(rank)
    lines = [f"{_named(some)}: {text}" if len(ranks) > 1 else text for text, some in ranks.items()]
    return {"name": name, "ok": all(ok for ok, _ in findings), "detail": "\n".join(lines)}


def without_secrets(text: str) -> str:
    """No check prints any, but the errors of other programs may quote a URL or a variable."""
    for name, value in os.environ.items():
        if _SECRET_NAME.search(name) and len(value) >= _SHORTEST_SECRET:
            text = text.replace(value, "(hidden)")
    return _URL_LOGIN.sub("(hidden)@", text)


def review(verdict: JobResult) -> JobResult:
    """A job that failed is one more failed check."""
    if verdict.kind in ("done", "stopped"):
        return verdict
    name, detail = verdict.result.get("unfinished", "launch"), without_secrets(verdict.message)
    checks = [*verdict.result.get("checks", ()), {"name": name, "ok": False, "detail": detail}]
    return JobResult("done", result={"checks": checks})


def describe(result: dict[str, Any]) -> str:
    lines = []
    for check in result["checks"]:
        lead = f"{'ok' if check['ok'] else 'FAILED':<8}{check['name']:<16}"
        lines.append(lead + textwrap.indent(check["detail"], " " * len(lead)).lstrip())
    failed = [check["name"] for check in result["checks"] if not check["ok"]]
    return "\n".join([*lines, f"Failed: {', '.join(failed)}." if failed else "All checks passed."])


def _named(ranks: Sequence[int]) -> str:
    runs = [
        [rank for _, rank in run] for _, run in groupby(enumerate(ranks), lambda p: p[1] - p[0])
    ]
    spans = ", ".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs)
    return f"{'ranks' if ranks[1:] else 'rank'} {spans}"
