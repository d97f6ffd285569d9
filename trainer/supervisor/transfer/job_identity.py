"""Finds which job a recipe means, and holds it to what that job has frozen."""

from contextlib import suppress
from pathlib import Path

from trainer.contracts.editions import EDITION
from trainer.contracts.messages import WorkerSpec
from trainer.errors import JobError, listing
from trainer.files import OnBytes
from trainer.job.captions import StoredCaptions
from trainer.job.checkpoints import committed
from trainer.job.frozen import Frozen
from trainer.job.inputs import Stored, load_inputs, save_inputs
from trainer.job.layout import Job
from trainer.job.names import named_jobs, remember_name
from trainer.job.records import AttemptId
from trainer.models.registry import FAMILIES
from trainer.recipe.ids import is_same_model
from trainer.recipe.paths import is_remote, shown_inputs, with_values
from trainer.recipe.rules import changed_settings
from trainer.recipe.schema import Recipe
from trainer.recipe.stored import too_new
from trainer.sources.guard import Guard
from trainer.sources.starting_adapters import WEIGHTS, seed_warnings
from trainer.store.base import Store
from trainer.supervisor.transfer.cautions import about_output, jobs_left_behind
from trainer.supervisor.transfer.extension import (
    Origin,
    await_last_checkpoint,
    cannot_extend,
    copy_state,
    extended,
    read_origin,
)
from trainer.supervisor.transfer.input_changes import InputChanges
from trainer.supervisor.transfer.inputs import LocalInputs
from trainer.supervisor.transfer.job_naming import JobNaming
from trainer.supervisor.transfer.local_copies import LocalCopies
from trainer.supervisor.transfer.stored_inputs import InheritedInputs, Received, ReceivedInputs

_TOO_LARGE = ("host_too_small", "out_of_memory", "no_fit_host")
_BEGUN_EARLIER = (
    "An earlier release began this job, so it keeps that release's reading of the data. "
    "Under a new job_id the data is read by today's rules."
)


class JobIdentity:
    """One recipe's view of its job: the id, the local copies of its inputs, and what the store has frozen."""

    def __init__(
        self,
        recipe: Recipe,
        store: Store,
        folder: Path,
        by_id: bool = False,
        guard: Guard | None = None,
        received: Received | None = None,
    ) -> None:
        """With `by_id`, sources that the recipe has not moved are not read again. `received` stands in for them."""
        self.recipe, self._store, self._folder, self.by_id = recipe, store, folder, by_id
        self.inputs: LocalInputs
        if received:
            self.inputs = ReceivedInputs(received, recipe, store, folder, guard)
        else:
            self.inputs = (InheritedInputs if recipe.extends else LocalInputs)(recipe, store, folder, guard)
        self._origin: Origin | None = None  # the job that this one extends, until it has its own copies
        self.frozen: Frozen | None = None  # as it stands in the store
        self._last_compared: Frozen | None = None
        self._naming, self._changes = JobNaming(recipe, store, self.inputs), InputChanges(recipe, self.inputs)
        self._warnings: list[str] = []
        self._corrections: list[str] = []  # to what a job without a checkpoint has frozen

    @property
    def unread_sources(self) -> list[JobError]:
        return self._changes.unread_sources

    @property
    def is_corrected(self) -> bool:
        """Whether the recipe changes a job that failed before its first checkpoint."""
        return bool(self._corrections)

    def identify(self, on_bytes: OnBytes) -> str:
        """Checks all that can be checked without a claim, so that bad input leaves nothing in the store."""
        named = [] if self.recipe.job_id else named_jobs(self._store)
        job_id = self.recipe.job_id or self._naming.job_id(named, on_bytes)
        job = Job(self._store, job_id)
        self._compare(job, load_inputs(job), on_bytes)
        if not self.frozen and isinstance(self.inputs, InheritedInputs):
            self.inputs.settled = self._settle_extension(on_bytes)
        # Downloads wait for the claim, so that they are seen in the job's heartbeat.
        elif not self.frozen and not any(map(is_remote, shown_inputs(self.recipe).values())):
            self.inputs.describe(on_bytes)
        if not self.frozen and self.inputs.staged:
            related = [other for other, _ in named if other != job_id and is_same_model(other, job_id)]
            self._warnings += jobs_left_behind(self.recipe, self.inputs.staged.digest, self._store, related)
        self._warnings += about_output(self.recipe, job)
        return job_id

    def register(self, job: Job, attempt: AttemptId, on_bytes: OnBytes) -> None:
        """Store the recipe, as the owner. Another recipe may have frozen the job since we last looked."""
        if self._corrections and not self.frozen and committed(job):
            heading = f"Job {job.id} has since been trained with other settings"
            raise JobError("job_conflict", listing(heading, self._corrections))
        if (
            self.frozen
            and (stored := load_inputs(job))
            and stored.frozen
            and stored.frozen.fingerprint != self.frozen.fingerprint
        ):
            raise JobError("job_conflict", f"Job {job.id} has since been started again with other settings")
        self.adopt(job, on_bytes)
        save_inputs(job, attempt, with_values(self.recipe, {"job_id": job.id}), self.frozen)

    def adopt(self, job: Job, on_bytes: OnBytes) -> bool:
        """Take on what the job's owner has frozen. False while it has not."""
        if not self.frozen and (stored := load_inputs(job)) and stored.frozen != self._last_compared:
            self._compare(job, stored, on_bytes)
        return self.frozen is not None

    def freeze(self, job: Job, attempt: AttemptId, frozen: Frozen, on_bytes: OnBytes) -> None:
        self.inputs.upload(frozen, on_bytes)
        if self._origin:
            self._take_over(self._origin, job, attempt, frozen, on_bytes)
        if self.recipe.job_id is None:
            remember_name(job, self._naming.recipe_digest())
        save_inputs(job, attempt, with_values(self.recipe, {"job_id": job.id}), frozen)
        self.frozen = frozen

    def worker_spec(self, job_id: str, cache: Path, out: Path, on_bytes: OnBytes) -> WorkerSpec:
        """All that the worker needs, as local paths and settled values."""
        assert self.frozen and self.inputs.dataset
        values = self.frozen.resolved | shown_inputs(self.recipe) | {"webhook.url": None}
        if self.recipe.samples.frames:  # it may change at each attempt
            values.pop("samples.frames", None)
        if "train.steps" in values or "train.epochs" in values:
            values = {"train.steps": None, "train.epochs": None} | values
        model, weights = self.inputs.places(self.frozen, on_bytes)
        return WorkerSpec(
            job_id=job_id,
            recipe=with_values(self.recipe, values).model_dump(mode="json"),
            family=FAMILIES[self.frozen.family].implementation,
            model=model,
            weights=weights,
            dataset=str(self.inputs.dataset.folder),
            init=self.frozen.init and str(self.inputs.init_folder / WEIGHTS),
            cache=str(cache),
            out=str(out),
            total_steps=self.frozen.total_steps,
            device=self.recipe.host.device,
            precision=self.recipe.train.precision,
            edition=self.frozen.edition,
        )

    def warnings(self, total_steps: int) -> list[str]:
        staged, warmup = self.inputs.staged, self.recipe.train.warmup_steps
        found = [*self._warnings, *self.inputs.idle_settings]
        if staged:
            family = FAMILIES[self.frozen.family] if self.frozen else self.inputs.family
            found += family.data_warnings(staged.findings) if family else staged.findings.warnings
        found += [f"{error.message}. The copy in the store is used." for error in self.unread_sources]
        found += seed_warnings(self.inputs.init_folder, self.recipe.train.seed)
        if self.frozen and self.frozen.edition < EDITION:
            found.append(_BEGUN_EARLIER)
        if warmup > total_steps:
            found.append(f"The warm-up of {warmup} steps outlasts the job's {total_steps}")
        return found

    def _settle_extension(self, on_bytes: OnBytes) -> Frozen:
        self._origin = origin = read_origin(self._store, self.recipe)
        frozen, schedule = extended(origin, self.recipe), self.recipe.train.schedule
        if changes := self._changes.since(origin.job, origin.recipe, origin.frozen, self.by_id, on_bytes):
            raise cannot_extend(origin, changes)
        if (step := await_last_checkpoint(origin, on_bytes)) < origin.step:
            self._warnings.append(f"Job {origin.job.id} lacks its last checkpoint, so this starts from step {step}")
        if not schedule.startswith("constant") and frozen.total_steps != origin.frozen.total_steps:
            self._warnings.append(
                f"The {schedule} schedule now spans {frozen.total_steps} steps and not {origin.frozen.total_steps}, "
                f"so at step {step} the learning rate jumps to that of a job of the new length"
            )
        return frozen

    def _take_over(self, origin: Origin, job: Job, attempt: AttemptId, frozen: Frozen, on_bytes: OnBytes) -> None:
        path, cache = self._folder / "inherited.safetensors", self._folder / "cache"
        if (data := self.recipe.data).autocaption:
            theirs = StoredCaptions(origin.job, frozen.dataset, data)
            StoredCaptions(job, frozen.dataset, data).copy_from(theirs, on_bytes)
        manifest = copy_state(origin, job, attempt, frozen.fingerprint, path, cache, on_bytes)
        if first := job.control().claim(1):
            with suppress(OSError):  # without hard links, it is downloaded once more
                LocalCopies(job, frozen.fingerprint, first.token).keep(manifest.step, manifest.sha256, path)
        path.unlink()

    def _compare(self, job: Job, stored: Stored | None, on_bytes: OnBytes) -> None:
        """Takes on the stored job's frozen inputs if the recipe agrees with them. Raises `job_conflict` if not."""
        if not stored or not (frozen := stored.frozen):
            return
        if frozen.family not in FAMILIES:
            raise too_new([f"model family {frozen.family}"])
        self._last_compared = frozen
        changes = changed_settings(self.recipe, stored.recipe, frozen.resolved)
        changes += self._changes.since(job, stored.recipe, frozen, self.by_id, on_bytes)
        if not changes:
            self.frozen = frozen
        elif not may_be_corrected(job):
            raise JobError("job_conflict", listing(f"Job {job.id} was started with other settings or data", changes))
        self._corrections = changes


def may_be_corrected(job: Job) -> bool:
    """A job that was found invalid, or too large for its host, may be changed under its id before a checkpoint."""
    control = job.control()
    ending = control.outcome(control.claim())
    if not (ending and ending.error) or committed(job):
        return False
    return ending.outcome == "invalid" or ending.error["code"] in _TOO_LARGE
