"""Compares a recipe's inputs, by their content, with those that a job has frozen."""

from collections.abc import Callable
from pathlib import Path

from trainer.errors import JobError
from trainer.files import OnBytes
from trainer.job.frozen import Frozen
from trainer.job.layout import Job
from trainer.recipe.paths import inputs_of, is_remote, shown_inputs
from trainer.recipe.rules import MODEL_KEYS, data_shape
from trainer.recipe.schema import Recipe
from trainer.sources.base_models import is_hub_id
from trainer.supervisor.transfer.inputs import SOURCE_GONE, LocalInputs


class InputChanges:
    """One recipe's side of the comparison."""

    def __init__(self, recipe: Recipe, inputs: LocalInputs) -> None:
        self._recipe, self._inputs = recipe, inputs
        self.unread_sources: list[JobError] = []  # that are gone, so that they were not compared

    def since(self, job: Job, stored: Recipe, frozen: Frozen, by_id: bool, on_bytes: OnBytes) -> list[str]:
        """A line for each change. With `by_id`, sources that the recipe has not moved are not read."""
        before, now, signed = shown_inputs(stored), shown_inputs(self._recipe), inputs_of(self._recipe)

        def changes_in(section: str, check: Callable[[], list[str]], edited: bool = False) -> list[str]:
            """Compares a section's inputs by content. One that is gone is no fault if the recipe has not moved it."""
            keys = [key for key in before | now if _section_of(key) == section]
            moved = edited or any(before.get(key) != now.get(key) for key in keys)
            # An extension trains on the frozen data, whatever has become of the source. A query may name another.
            is_inherited = self._recipe.extends and all(signed.get(key) == now.get(key) for key in keys)
            try:
                return check() if moved or not (by_id or is_inherited) else []
            except JobError as error:
                if moved or error.code not in SOURCE_GONE:
                    raise
                self.unread_sources.append(error)
                return []

        def init_changes() -> list[str]:
            return [] if self._inputs.read_init(on_bytes) == frozen.init else ["lora.init_from is another adapter"]

        if before["model.name"] == now["model.name"]:
            self._inputs.pin_timing(frozen)
        is_reshaped = data_shape(stored) != data_shape(self._recipe)
        changes = changes_in("data", lambda: self._data_changes(frozen, on_bytes), is_reshaped)
        changes += changes_in("lora", init_changes)
        for key in MODEL_KEYS:
            changes += self._model_changes(key, job, stored, frozen, on_bytes)
        return changes

    def _data_changes(self, frozen: Frozen, on_bytes: OnBytes) -> list[str]:
        self._inputs.pin_data(frozen)
        if self._inputs.staged and self._inputs.staged.digest == frozen.dataset:
            return []
        staged = self._inputs.read_data(on_bytes, frozen.edition)
        if staged.digest == frozen.dataset:
            return []
        return staged.dataset.changes_since(self._inputs.stored_dataset(frozen, on_bytes))

    def _model_changes(self, key: str, job: Job, stored: Recipe, frozen: Frozen, on_bytes: OnBytes) -> list[str]:
        before, now = (shown_inputs(recipe).get(key, frozen.resolved.get(key)) for recipe in (stored, self._recipe))
        revision = self._recipe.model.revision
        if not (before and now) or is_hub_id(now):
            if key == "model.name" and now == before and revision not in (stored.model.revision, frozen.model):
                return [f"model.revision was {stored.model.revision or frozen.model}, now {revision}"]
            same = now == before
        elif now == before and (is_remote(now) or (not Path(now).exists() and job.control().succeeded)):
            same = True  # a remote model is checked once it has been downloaded
        else:
            same = self._inputs.read_model(on_bytes, key=key).identity == frozen.models[key]
        return [] if same else [f"the files of {key} changed" if now == before else f"{key} was {before}, now {now}"]


def _section_of(key: str) -> str:
    return "data" if key.startswith("samples.control") else key.partition(".")[0]  # it is frozen with the data
