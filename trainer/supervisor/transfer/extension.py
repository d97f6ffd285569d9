"""A job that goes on from another: what it inherits, what it may change, and the copies that make it stand alone."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from trainer.datasets.order import share_of, steps_per_epoch
from trainer.errors import JobError, listing
from trainer.files import OnBytes, ignore
from trainer.job import blobs, checkpoints
from trainer.job.frozen import Frozen
from trainer.job.inputs import load_inputs
from trainer.job.layout import RESULT, Control, Job
from trainer.job.records import AttemptId, Manifest
from trainer.job.status import read_status
from trainer.recipe.load import parse_recipe
from trainer.recipe.paths import value_at, with_values
from trainer.recipe.rules import DEFAULTS, changed_settings, data_shape, training_settings
from trainer.recipe.schema import Recipe
from trainer.recipe.variables import escape_variables
from trainer.store.base import Store

_ALTERNATIVES = (("steps", "epochs"), ("warmup_steps", "warmup_ratio"))  # giving one replaces the other
CHANGEABLE = tuple(
    f"train.{name}" for name in (*chain(*_ALTERNATIVES), "learning_rate", "schedule", "cycles", "patience", "keep_best")
)
LAST_CHECKPOINT_SECONDS = 120  # after a job's result, for which its last checkpoint is waited for
# These would overwrite the earlier job's files, or held for one request.
_NOT_INHERITED = ("job_id", "store", "output", "hub.repo", "limits.attempt_seconds")
_LENGTH = ("train.steps", "train.epochs")


class Origin(NamedTuple):
    """The job that is extended."""

    job: Job
    recipe: Recipe
    frozen: Frozen
    step: int  # that it has reached


def heading_of(written: Mapping[str, Any]) -> Recipe | None:
    """The id, the store and `extends` of settings that are not yet a whole recipe. None if they extend no job."""
    if written.get("extends") is None:
        return None
    own = {name: written[name] for name in ("job_id", "extends", "store", "variables") if name in written}
    heading = parse_recipe(DEFAULTS.model_dump(include={"model": {"name"}, "data": {"source"}}) | own)
    return heading if heading.extends else None


def inherited_recipe(store: Store, heading: Recipe) -> Recipe:
    """An extension that has begun inherits from itself, since the earlier job may have been deleted by now."""
    own = load_inputs(Job(store, heading.job_id)) if heading.job_id else None
    if own and own.frozen and own.recipe.extends == heading.extends:
        return with_values(own.recipe, dict.fromkeys(_NOT_INHERITED))
    origin = read_origin(store, heading)
    # The same share of a longer job would begin the warm-up again.
    train = origin.recipe.train
    warmup = train.warmup_steps or share_of(origin.frozen.total_steps, train.warmup_ratio)
    settled = {"train.warmup_steps": warmup, "train.warmup_ratio": 0.0}
    return with_values(origin.recipe, dict.fromkeys(_NOT_INHERITED) | settled)


def inherit(written: Mapping[str, Any], earlier: Recipe) -> dict[str, Any]:
    """`written`, and every setting of `earlier` that it does not give."""
    merged = escape_variables(earlier.model_dump(mode="json", exclude_defaults=True))
    for names in _ALTERNATIVES:
        if isinstance(train := written.get("train"), Mapping) and any(train.get(name) is not None for name in names):
            merged["train"] = {name: value for name, value in merged.get("train", {}).items() if name not in names}
    for name, value in written.items():
        if isinstance(value, Mapping) and isinstance(merged.get(name), Mapping):
            merged[name] = merged[name] | dict(value)
        elif value is not None or name not in merged:
            merged[name] = value
    return merged


def read_origin(store: Store, recipe: Recipe) -> Origin:
    assert recipe.extends
    if recipe.job_id == recipe.extends:
        raise JobError("recipe_invalid", f"An extension of job {recipe.extends} is a new job, and needs another job_id")
    status, stored = read_status(job := Job(store, recipe.extends)), load_inputs(job)
    if status.state == "queued" or status.has_live_owner:
        raise JobError("job_unfinished", f"Job {job.id} is {status.state}, so it cannot be extended yet")
    step = status.step if status.state == "succeeded" else status.durable_step
    if not (stored and stored.frozen and step):
        raise JobError("job_unfinished", f"Job {job.id} is {status.state}, and has no checkpoint to go on from")
    return Origin(job, stored.recipe, stored.frozen, step)


def extended(origin: Origin, recipe: Recipe) -> Frozen:
    """What the new job freezes. Raises `recipe_invalid` for a setting that the checkpoint would not fit."""
    earlier, train = origin.frozen, recipe.train
    rate = origin.recipe.train.learning_rate or earlier.resolved.get("train.learning_rate")
    free = (*CHANGEABLE, "train.validation_steps", "extends")
    alike = with_values(origin.recipe, {key: value_at(recipe, key) for key in free})
    changes = changed_settings(recipe, alike, earlier.resolved)
    if data_shape(recipe) != data_shape(origin.recipe):
        changes.append("the data is divided, repeated or captioned in another way")
    if train.learning_rate not in (None, rate) and (train.text_encoder_learning_rate or train.optimizer == "prodigy"):
        changes.append("train.learning_rate is part of the state of Prodigy, and of a text encoder with its own rate")
    if changes:
        raise cannot_extend(origin, changes)

    known = {key: value for key, value in earlier.settings.items() if key in (*_LENGTH, "train.learning_rate")}
    settled = earlier.resolved | known
    resolved = {
        key: value for key, value in settled.items() if value_at(recipe, key) in (None, "auto", value_at(DEFAULTS, key))
    }
    total = earlier.total_steps
    if train.steps or train.epochs:
        resolved = {key: value for key, value in resolved.items() if key not in _LENGTH}
        total = train.steps or share_of(steps_per_epoch(earlier.samples, train.batch_size), train.epochs or 0)
    if total <= origin.step:
        more = f"For 500 more, set train.steps to {origin.step + 500}."
        message = f"Job {origin.job.id} has done {origin.step} steps, and its extension would end at {total}. {more}"
        raise JobError("recipe_invalid", message)
    return replace(earlier, settings=training_settings(recipe), resolved=resolved, total_steps=total)


def cannot_extend(origin: Origin, changes: list[str]) -> JobError:
    heading = (
        f"An extension of job {origin.job.id} may change only its length, rate, schedule, patience and keep_best. "
        "For any other change, start from its adapter with lora.init_from. These differ"
    )
    return JobError("recipe_invalid", listing(heading, changes))


def await_last_checkpoint(origin: Origin, on_bytes: OnBytes = ignore) -> int:
    """A job announces its adapter ahead of its last checkpoint. Returns the step of the newest that there is."""
    job = origin.job
    while True:
        newest = next((ref.step for ref in checkpoints.committed(job)), 0)
        if newest >= origin.step or not _has_just_succeeded(job.control()):
            break
        on_bytes(0)
        job.clock.sleep(0.5)
    if not newest:
        message = f"Job {job.id} has no checkpoint in the store. Start from its adapter with lora.init_from."
        raise JobError("recipe_invalid", message)
    return newest


def copy_state(
    origin: Origin, job: Job, attempt: AttemptId, fingerprint: str, path: Path, cache: Path, on_bytes: OnBytes
) -> Manifest:
    """Gives `job` the origin's caches and newest checkpoint as its own, and leaves them at `cache` and `path`."""
    blobs.fetch_shards(origin.job, origin.frozen.fingerprint, cache, on_bytes)  # a damaged one is encoded again
    for shard in sorted(cache.glob("[!.]*")):
        blobs.save_shard(job, attempt, fingerprint, shard, on_bytes)
    if not (theirs := checkpoints.restore(origin.job, origin.frozen.fingerprint, path, ignore, on_bytes)):
        raise origin.job.unknown()
    checkpoints.remove(job, checkpoints.survey(job))  # of an attempt that died here
    checkpoints.commit(job, attempt, ours := replace(theirs, fingerprint=fingerprint), path, on_bytes)
    return ours


def _has_just_succeeded(control: Control) -> bool:
    return control.succeeded and control.job.store.read(control.keys[RESULT]).age < LAST_CHECKPOINT_SECONDS
