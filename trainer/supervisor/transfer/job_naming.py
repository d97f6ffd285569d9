"""Derives a job's id from its recipe and the content of its inputs."""

from trainer.contracts.editions import EDITION, FIRST_EDITION
from trainer.errors import JobError
from trainer.files import OnBytes, digest
from trainer.job.inputs import load_inputs
from trainer.job.layout import Job
from trainer.job.names import NamedJob, recall_name
from trainer.recipe.ids import derive_job_id, is_same_model
from trainer.recipe.paths import is_remote, shown_inputs
from trainer.recipe.rules import MODEL_KEYS, data_shape, training_settings
from trainer.recipe.schema import Recipe
from trainer.redact import unsigned
from trainer.sources.base_models import is_hub_id
from trainer.sources.hub_datasets import is_hub_dataset
from trainer.store.base import Store
from trainer.supervisor.transfer.extension import read_origin
from trainer.supervisor.transfer.inputs import SOURCE_GONE, LocalInputs


class JobNaming:
    """Names the job of a recipe that gives no id."""

    def __init__(self, recipe: Recipe, store: Store, inputs: LocalInputs) -> None:
        self._recipe, self._store, self._inputs = recipe, store, inputs

    def job_id(self, named: list[NamedJob], on_bytes: OnBytes) -> str:
        return self._first_edition_id(named, on_bytes) or self._derive_id(on_bytes)

    def _first_edition_id(self, named: list[NamedJob], on_bytes: OnBytes) -> str | None:
        """The job that this very command began under the first edition, which may have read the data otherwise."""
        same_model = derive_job_id(self._model_label(), "")
        known = {job.job_id for job in named if job.is_first_edition and is_same_model(job.job_id, same_model)}
        if not known or self._recipe.extends:
            return None
        try:
            job_id = self._derive_id(on_bytes, FIRST_EDITION)
        except JobError as error:
            if error.code != "data_invalid":
                raise
            return None
        return job_id if job_id in known else None

    def _derive_id(self, on_bytes: OnBytes, edition: int = EDITION) -> str:
        if self._recipe.extends:
            earlier = read_origin(self._store, self._recipe).frozen.fingerprint
            return derive_job_id(self._model_label(), digest([earlier, training_settings(self._recipe)]))
        if any(
            map(is_hub_dataset, shown_inputs(self._recipe).values())
        ):  # it is one job, wherever the branch has moved
            known = recall_name(self._store, self.recipe_digest())
            if known and (stored := load_inputs(Job(self._store, known))) and stored.frozen:
                self._inputs.pin_data(stored.frozen)
        try:
            content = [self._inputs.read_data(on_bytes, edition).digest, self._inputs.read_init(on_bytes)]
            # A local model counts by its content, so that the id is the same wherever the folder lies.
            models = {key: place for key, place in shown_inputs(self._recipe).items() if key in MODEL_KEYS}
            local = [key for key, place in models.items() if _is_local(place)]
            models |= {key: self._inputs.read_model(on_bytes, key=key).identity for key in local}
        except JobError as error:
            if error.code in SOURCE_GONE and (known := recall_name(self._store, self.recipe_digest())):
                return known
            raise
        fingerprint = digest([models, self._recipe.model.revision, content, training_settings(self._recipe)])
        return derive_job_id(self._model_label(), fingerprint)

    def _model_label(self) -> str:
        name = unsigned(self._recipe.model.name)
        return "local" if _is_local(name) else name

    def recipe_digest(self) -> str:
        """Of the recipe alone, without the content of its inputs."""
        recipe = self._recipe
        return digest([shown_inputs(recipe), data_shape(recipe), recipe.model.revision, training_settings(recipe)])[:32]


def _is_local(model: str) -> bool:
    return not is_remote(model) and not is_hub_id(model)
