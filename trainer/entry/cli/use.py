"""The commands that use a finished adapter."""

import json
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from trainer.entry.cli.display import printable
from trainer.entry.cli.options import JobId, Json, Sets, StoreUrl, reporting

Step = Annotated[int | None, typer.Option(min=0, help="Use the snapshot of this step.")]


def generate(
    job_id: JobId,
    prompt: Annotated[str, typer.Argument(metavar="PROMPT", help="What to answer, or to draw.")],
    base: Annotated[bool, typer.Option("--base", help="Leave the adapter out, for comparison.")] = False,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="The file. Default: ID.png, or ID.mp4.")] = None,
    seed: Annotated[int | None, typer.Option(help="Of the picture. Default: that of the job's first sample.")] = None,
    step: Step = None,
    store: StoreUrl = None,
    sets: Sets = None,
    as_json: Json = False,
) -> None:
    """Answer a prompt with a job's adapter, or for an image job write a picture."""
    from trainer.api import generate_job

    options: dict[str, Any] = {"base": base, "output": output, "seed": seed, "step": step, "store": store}
    with reporting(as_json):
        made = generate_job(job_id, prompt, **options, overrides=sets or (), on_progress=_say)
    _show(made, made["file"] if "file" in made else made["text"], as_json)


def merge(
    job_id: JobId,
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A new or empty folder.")],
    step: Step = None,
    store: StoreUrl = None,
    sets: Sets = None,
    as_json: Json = False,
) -> None:
    """Write the base model with a job's adapter in it, for transformers or diffusers."""
    from trainer.api import merge_job

    with reporting(as_json):
        made = merge_job(job_id, folder, step=step, store=store, overrides=sets or (), on_progress=_say)
    _show(made, made["folder"], as_json)


def _say(line: str) -> None:
    print(printable(line), file=sys.stderr)


def _show(made: dict[str, Any], plainly: str, as_json: bool) -> None:
    for warning in made["warnings"]:
        _say(f"Warning: {warning}")
    print(json.dumps(made) if as_json else printable(plainly))
