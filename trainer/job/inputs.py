"""The job's stored recipe, and the one private object with the URLs that must not be shown."""

import json
from typing import NamedTuple

from trainer.job.frozen import Frozen
from trainer.job.layout import Job
from trainer.job.records import AttemptId, Inputs
from trainer.recipe.paths import MODEL_KEYS, inputs_of, with_values
from trainer.recipe.schema import Recipe
from trainer.redact import unsigned
from trainer.store.base import NotFound, Store


class Stored(NamedTuple):
    recipe: Recipe  # with its private URLs put back
    frozen: Frozen | None


def save_inputs(job: Job, attempt: AttemptId, recipe: Recipe, frozen: Frozen | None) -> None:
    """Each attempt stores the recipe that it runs, so operational changes hold for later resumes."""
    urls = inputs_of(recipe)
    # A model is downloaded again by each new machine; the other inputs are in the store once frozen.
    private = {key: url for key, url in urls.items() if url != unsigned(url) and (not frozen or key in MODEL_KEYS)}
    if recipe.webhook.url:
        private["webhook.url"] = recipe.webhook.url
    public = with_values(recipe, {**{key: unsigned(url) for key, url in urls.items()}, "webhook.url": None})

    own = job.key("private", f"{attempt}.json")
    if private:
        job.store.put(own, json.dumps(private).encode())
    inputs = Inputs(public.model_dump(mode="json"), vars(frozen) if frozen else None)
    job.store.put(job.key("inputs", f"{attempt}.json"), inputs.encode())
    for entry in job.store.list(job.key("private/")):
        if entry.key < own or (entry.key == own and not private):
            job.store.delete(entry.key)


def load_inputs(job: Job) -> Stored | None:
    while keys := [entry.key for entry in job.store.list(job.key("inputs/")) if entry.key.endswith(".json")]:
        inputs = Inputs.decode(job.store.get(keys[-1]))
        try:
            private = job.store.list(job.key("private/"))
            urls = json.loads(job.store.get(private[-1].key)) if private else {}
        except NotFound:  # a new attempt has just replaced it
            continue
        frozen = Frozen(**inputs.frozen) if inputs.frozen else None
        return Stored(with_values(Recipe.model_validate(inputs.recipe), urls), frozen)
    return None


def remember_name(job: Job, name: str) -> None:
    """Lets a recipe without a job id find its job after the data that the id came from is gone."""
    job.store.put(f"names/{name}/{job.id}", b"")


def recall_name(store: Store, name: str) -> str | None:
    entries = store.list(f"names/{name}/")
    return max(entries, key=lambda entry: entry.modified).key.rpartition("/")[2] if entries else None
