"""What the commands share: their options, and how they report an error."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from trainer.entry.display import printable
from trainer.errors import JobError
from trainer.events import EXIT_CODES, make_event, to_line

RecipePath = Annotated[Path, typer.Argument(metavar="RECIPE", help="A YAML or JSON recipe.")]
JobId = Annotated[str, typer.Argument(metavar="ID", help="The job's id.")]
StoreUrl = Annotated[
    str | None, typer.Option("--store", help="A folder or s3://bucket/prefix. Default: TRAIN_LORA_STORE, then ./runs.")
]
Sets = Annotated[list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Override a setting; repeatable.")]
Json = Annotated[bool, typer.Option("--json", help="Write only JSON to stdout.")]


@contextmanager
def reporting(as_json: bool) -> Iterator[None]:
    """Ends the command on a `JobError`, with the event and exit code that a run would have had."""
    try:
        yield
    except JobError as error:
        if as_json:
            event = make_event(error.final_outcome, job_id=None, attempt=0, seq=1, error=error.to_json())
            print(to_line(event | {"error": error.to_json()}))
        print(printable(f"Error ({error.code}): {error.message}\n{error.advice}"), file=sys.stderr)
        raise typer.Exit(EXIT_CODES[error.final_outcome]) from None
