"""`oneflow-face demo`."""

from pathlib import Path
from typing import Annotated

import typer

from oneflow_face.cli.job_options import STOPPED_STATUS, typed_settings
from oneflow_face.cli.output import JsonFlag, print_result


def command(
    context: typer.Context,
    folder: Annotated[Path, typer.Option(help="Each demo gets a numbered folder in it.")] = Path(
        "demo-output"
    ),
    as_json: JsonFlag = False,
) -> None:
    """Draw faces, convert them, train on two ranks and verify. Settings may follow."""
    from oneflow_face.demo.run import PAIR_SET, run_demo
    from oneflow_face.weights.run_files import REPORT

    typed_settings(context.args)  # Refuses a password on the command line.
    result = run_demo(folder, context.args)
    lines = [
        f"Verification accuracy on unseen people, {when} training: {score['accuracy']:.3f}"
        for when, key in (("before", "baseline"), ("after", "scores"))
        if result["outcome"] == "finished" and (score := result[key].get(PAIR_SET))
    ]
    lines += [f"Model:  {result['model']}", f"Report: {Path(result['output'], REPORT)}"]
    print_result(result, "\n".join(lines), as_json=as_json)
    if result["outcome"] == "stopped":
        raise typer.Exit(STOPPED_STATUS)
