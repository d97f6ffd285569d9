"""Brings what a finished job's adapter needs to this machine: its files and its model, but not its data."""

import shutil
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from trainer.contracts.messages import WorkerSpec
from trainer.datasets.frozen import Dataset
from trainer.errors import JobError
from trainer.files import ASSISTANT, ignore
from trainer.job.blobs import fetch_artifacts
from trainer.job.frozen import Frozen
from trainer.job.inputs import load_inputs
from trainer.job.layout import Job
from trainer.job.published import File, files_of
from trainer.job.queue import read_ticket
from trainer.recipe.load import amend
from trainer.recipe.paths import anchor_paths
from trainer.recipe.rules import MODEL_KEYS
from trainer.recipe.schema import Recipe
from trainer.supervisor.transfer.job_identity import JobIdentity

_WEIGHTS = ("adapter_model.safetensors", "pytorch_lora_weights.safetensors")


class Finished(NamedTuple):
    """What the store has of an adapter."""

    job: Job
    recipe: Recipe
    frozen: Frozen
    files: list[File]


def find_finished(job: Job, step: int | None, changes: Mapping[str, Any], changeable: tuple[str, ...]) -> Finished:
    """`changes` may say where the model now lies, and set what begins with one of `changeable`."""
    allowed = (*changeable, *MODEL_KEYS)
    if refused := [key for key in changes if not key.startswith(allowed)]:
        names = ", ".join(f"{key}*" if key.endswith(".") else key for key in allowed)
        raise JobError("setup_invalid", f"{refused[0]} cannot be set here. These can: {names}")
    if (stored := load_inputs(job)) is None and not read_ticket(job.store, job.id):
        raise job.unknown()
    files = files_of(job, step)
    if not (stored and stored.frozen):
        raise JobError("store_damaged", f"Job {job.id} has an adapter, but no record of its model")
    return Finished(job, anchor_paths(amend(stored.recipe, changes), Path.cwd(), only=changes), stored.frozen, files)


def bring_here(finished: Finished, scratch: Path, out: Path) -> tuple[WorkerSpec, str]:
    """The worker's spec, and the file of the adapter's weights. A hub model is left for the worker to download."""
    job, recipe, frozen, files = finished
    # Only training applies the assistant adapter.
    frozen = replace(frozen, parts={key: part for key, part in frozen.parts.items() if key != f"model.{ASSISTANT}"})
    identity = JobIdentity(recipe, job.store, scratch)
    identity.frozen, identity.inputs.dataset = frozen, (dataset := Dataset(scratch / "dataset"))
    try:
        spec = identity.worker_spec(job.id, scratch / "cache", out, ignore)
    except JobError as error:
        if error.code not in ("source_missing", "job_conflict"):
            raise
        advice = "If it lies elsewhere now, say where with --set model.name=PLACE."
        raise JobError("model_invalid", f"The model of job {job.id} is not at hand: {error}. {advice}") from None

    wanted = [file for file in files if not file["name"].endswith(".kohya.safetensors")]
    paths = {path.name: path for path in fetch_artifacts(job.store, wanted, scratch / "adapter")}
    if recipe.data.template_file:  # all that is needed of the dataset
        dataset.folder.mkdir(exist_ok=True)
        shutil.copyfile(paths["chat_template.jinja"], dataset.template)
    return spec, str(next(paths[name] for name in _WEIGHTS if name in paths))
