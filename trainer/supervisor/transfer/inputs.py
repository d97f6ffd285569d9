"""A job's dataset, starting adapter and base model on this machine: read from their sources, or from the store."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path

from trainer.contracts.editions import EDITION
from trainer.contracts.messages import Place
from trainer.datasets.autocaption import uncaptioned
from trainer.datasets.clips.decoding import require_pyav
from trainer.datasets.clips.frames import sample_length
from trainer.datasets.clips.kind import NO_VIDEO_MODEL, Clips
from trainer.datasets.frozen import Dataset
from trainer.datasets.kind import Timing
from trainer.datasets.order import share_of, steps_per_epoch
from trainer.datasets.packing import FolderAsTar
from trainer.datasets.staging import Staged, stage_dataset
from trainer.datasets.text.objectives import objective_of
from trainer.errors import JobError
from trainer.files import OnBytes
from trainer.host.scratch import workdir
from trainer.job.frozen import Frozen, dataset_key, init_key
from trainer.models.registry import FAMILIES, check_settings, detect_family, usual_config
from trainer.models.spec import FamilySpec
from trainer.models.vision_lm.spec import VisionLMSpec
from trainer.models.weight_checks import check_weights
from trainer.recipe.paths import value_at
from trainer.recipe.rules import MODEL_KEYS, given_settings, training_settings
from trainer.recipe.schema import Recipe
from trainer.sources import starting_adapters
from trainer.sources.archives import unpack
from trainer.sources.base_models import BaseModel, find_model, is_hub_id
from trainer.sources.guard import Guard
from trainer.sources.peek import Glimpse, peek
from trainer.sources.single_file import components_in, tensor_names
from trainer.store.base import NotFound, Store
from trainer.supervisor.transfer.adapter_settings import check_adapters, settings_from_file
from trainer.supervisor.transfer.captioner import check_place, find_captioner
from trainer.supervisor.transfer.clip_timing import look_up_timing, timing_of
from trainer.supervisor.transfer.survey import count_samples

SOURCE_GONE = ("source_missing", "source_unavailable")
PREFERENCE_LEARNING_RATE = 2e-5  # their losses are sums over whole answers, and soon leave the reference behind


class LocalInputs:
    """Each is fetched at most once. Methods take `on_bytes`, which hears of all progress and may raise to stop it."""

    def __init__(self, recipe: Recipe, store: Store, folder: Path, guard: Guard | None = None) -> None:
        self._recipe, self._store, self._folder, self._guard = recipe, store, folder, guard
        self.init_folder = folder / "init"
        self.staged: Staged | None = None
        self.init: str | None = None
        self.models: dict[str, BaseModel] = {}
        self.dataset: Dataset | None = None
        self.idle_settings: list[str] = []
        self.family: FamilySpec | None = None  # once it has been described
        self._edition = EDITION
        self._timing: Timing | None = None
        self._knows_timing = self._has_met_clips = False
        if recipe.data.autocaption:
            check_place(recipe.data.autocaption, guard)
        self._commits: dict[str, str] = {}
        self._counts: dict[str, int] = {}  # of samples, by the dataset's digest; counting may tokenise every row

    def pin_data(self, frozen: Frozen) -> None:
        """Datasets on the Hub are read at the commits of this job from now on, wherever their branches have moved."""
        self._commits = frozen.data_commits
        read = self.staged.findings.commits if self.staged else {}
        if any(self._commits.get(key, commit) != commit for key, commit in read.items()):
            self.staged = self.dataset = None

    def pin_timing(self, frozen: Frozen) -> None:
        """The model is this job's, so it need not be looked at to tell whether videos are read."""
        settings = frozen.resolved | frozen.settings
        self._settle_timing(timing_of(FAMILIES[frozen.family], self._recipe.data, settings))

    def _settle_timing(self, timing: Timing | None) -> None:
        if self._has_met_clips and timing != self._timing:
            self.staged = self.dataset = None
        self._timing, self._knows_timing = timing, True

    def _ask_timing(self) -> Timing | None:
        """Staging asks only about a source that holds a video."""
        if not self._knows_timing:
            self._settle_timing(look_up_timing(self._recipe, self._folder / "glance", self._guard))
        self._has_met_clips = True
        return self._timing

    def read_data(self, on_bytes: OnBytes, edition: int = EDITION) -> Staged:
        """`staged` and `dataset` are those of the edition that was asked for last."""
        if self.staged is None or edition != self._edition:
            self.staged, self.dataset, self._edition = None, None, edition
            own_folders = [Path(path) for path in (self._store.location, self._recipe.output, workdir()) if path]
            with self._explaining_clips():
                self.staged = stage_dataset(
                    self._recipe.data,
                    self._folder / "data",
                    on_bytes,
                    own_folders,
                    self._is_stored,
                    self._guard,
                    edition,
                    self._commits,
                    self._recipe.train.objective,
                    video=self._ask_timing,
                    shown=self._recipe.samples.control,
                )
            self.dataset = self.staged.dataset
        return self.staged

    @contextmanager
    def _explaining_clips(self) -> Iterator[None]:
        """Without a video model, the table of a folder of clips is taken for rows of text, which needs a word."""
        try:
            yield
        except JobError as error:
            is_passed_over = self._has_met_clips and not self._timing and NO_VIDEO_MODEL not in error.message
            if error.code == "data_invalid" and is_passed_over:
                raise JobError(
                    error.code, f"{error.message}\nThe data's videos were not read. {NO_VIDEO_MODEL}"
                ) from None
            raise

    def read_init(self, on_bytes: OnBytes) -> str | None:
        lora = self._recipe.lora
        if lora.init_from and self.init is None:
            self.init = starting_adapters.stage_adapter(
                lora.init_from, lora, self._folder / "source", self.init_folder, on_bytes, self._guard
            )
        return self.init

    def read_model(self, on_bytes: OnBytes, frozen: Frozen | None = None, key: str = "model.name") -> BaseModel:
        if key not in self.models:
            name = value_at(self._recipe, key) or (frozen.resolved[key] if frozen else self._usual_config())
            known = frozen.models.get(key) if frozen else None
            if known and is_hub_id(name):
                return BaseModel(name, known, None)
            revision, cache = self._recipe.model.revision if key == "model.name" else None, workdir() / "models"
            self.models[key] = find_model(name, revision, self._folder / key, cache, known, on_bytes, self._guard)
        return self.models[key]

    def peek_model(self) -> Glimpse:
        """What can be seen of a remote `model.name` without downloading it."""
        return peek(self._recipe.model.name, self._guard)

    def describe(self, on_bytes: OnBytes) -> Frozen:
        """Read everything, and settle what the recipe left open."""
        recipe, staged, init = self._recipe, self.read_data(on_bytes), self.read_init(on_bytes)
        _check_extras(recipe)
        model = self.read_model(on_bytes)
        if recipe.model.config and not model.file:
            raise JobError("recipe_invalid", "model.config is for a model that is a single file")
        keys = [key for key in MODEL_KEYS[1:] if value_at(recipe, key) or (key == "model.config" and model.file)]
        parts = {key: self.read_model(on_bytes, key=key) for key in keys}
        layout = parts.get("model.config", model)
        with self._explaining_clips():
            self.family = family = detect_family(layout, staged.kind)
        self.idle_settings = check_settings(family, recipe)

        marks = tensor_names(model.file, model.name) if model.file else ()
        if self._has_met_clips:  # a model in an archive is seen only now
            self._settle_timing(timing_of(family, recipe.data, family.defaults(layout, 1, marks)))
            staged = self.read_data(on_bytes)
        family.check_data(recipe, staged.dataset)
        self._check_captioner(staged.dataset)
        supplied = [*(components_in(marks) if marks else ()), *(key.removeprefix("model.") for key in parts)]
        layout.require_weights(family.hub_files(supplied))
        check_weights(family, recipe, {"model.name": model, **parts})
        self.idle_settings += check_adapters(recipe, family, layout, {"model.name": model, **parts})
        if staged.digest not in self._counts:
            self._counts[staged.digest] = count_samples(layout, staged, recipe.data, on_bytes, recipe.lora.new_tokens)
        samples = self._counts[staged.digest]
        defaults = {"lora.alpha": float(recipe.lora.rank), **family.defaults(layout, samples, marks)}
        defaults |= {"model.config": layout.name} if model.file else {}
        if isinstance(family.data_kind, Clips):  # kept with the job, since `generate` does without the data
            defaults["samples.frames"] = sample_length(recipe.samples, staged.dataset)
            if recipe.samples.prompts and defaults["samples.frames"] > 1:
                require_pyav("A sample of several frames is an MP4 file, and writing it")
        if (objective := objective_of(staged.dataset)) != "sft":
            defaults |= {"train.objective": objective, "train.learning_rate": PREFERENCE_LEARNING_RATE}
        elif "train.beta" in given_settings(recipe):
            self.idle_settings.append("train.beta does nothing, since the rows hold no preferences")
        defaults |= {"train.learning_rate": 1.0} if recipe.train.optimizer == "prodigy" else {}
        if recipe.train.steps or recipe.train.epochs:
            defaults = {key: value for key, value in defaults.items() if key not in ("train.steps", "train.epochs")}
        resolved = {key: value for key, value in defaults.items() if value_at(recipe, key) in (None, "auto")}
        resolved |= settings_from_file(self.init_folder, recipe, family, layout) if init else {}
        steps, epochs = (resolved.get(key, value_at(recipe, key)) for key in ("train.steps", "train.epochs"))
        total = steps or share_of(steps_per_epoch(samples, recipe.train.batch_size), epochs)
        settings, identities = training_settings(recipe), {key: part.identity for key, part in parts.items()}
        return Frozen(
            family=family.name,
            model=model.identity,
            dataset=staged.digest,
            init=init,
            settings=settings,
            resolved=resolved,
            samples=samples,
            total_steps=total,
            parts=identities,
            edition=EDITION,
            data_commits=staged.findings.commits,
        )

    def places(self, frozen: Frozen, on_bytes: OnBytes) -> tuple[Place, dict[str, Place]]:
        """Where the worker finds the model, and each component whose weights are elsewhere."""
        models = {key: self.read_model(on_bytes, frozen, key) for key in frozen.models}
        for key, model in models.items():
            if model.identity != frozen.models[key]:
                raise JobError("job_conflict", f"The files of {model.name} have changed since the job began")
        main = models.pop("model.name")
        weights = dict.fromkeys(components_in(tensor_names(main.file, main.name)), main.place) if main.file else {}
        layout = models.pop("model.config", main)
        weights |= {key.removeprefix("model."): model.place for key, model in models.items()}
        return layout.place, weights

    def _check_captioner(self, dataset: Dataset) -> None:
        if not (name := self._recipe.data.autocaption):
            if "data.autocaption_prompt" in given_settings(self._recipe):
                raise JobError("recipe_invalid", "data.autocaption_prompt does nothing without data.autocaption")
        elif uncaptioned(dataset):
            find_captioner(name, self._folder / "captioner").require_weights(VisionLMSpec().hub_files())
        else:
            self.idle_settings.append("data.autocaption does nothing, since every image has a caption")

    def _usual_config(self) -> str:
        model = self.models["model.name"]
        assert model.file
        edits = any(subset.control for subset in self._recipe.data.all_subsets)
        return usual_config(tensor_names(model.file, model.name), model.name, edits)

    def upload(self, frozen: Frozen, on_bytes: OnBytes) -> None:
        if not self._is_stored(frozen.dataset):
            dataset = self.dataset or self.read_data(on_bytes).dataset
            self._store.upload(dataset_key(frozen.dataset), FolderAsTar(dataset.folder), on_bytes)
        for name in (starting_adapters.WEIGHTS, starting_adapters.CONFIG):
            if frozen.init and not self._store.list(init_key(frozen.init, name)):
                self._store.upload(init_key(frozen.init, name), self.init_folder / name, on_bytes)

    def restore(self, frozen: Frozen, on_bytes: OnBytes) -> None:
        """Whatever was not read from its source comes from the store."""
        self.dataset = self.dataset or self.stored_dataset(frozen, on_bytes)
        if frozen.init and self.init is None:
            with suppress(NotFound):  # it is reported below, like a damaged one
                for name in (starting_adapters.WEIGHTS, starting_adapters.CONFIG):
                    self._store.download(init_key(frozen.init, name), self.init_folder / name, on_bytes)
                self.init = starting_adapters.adapter_digest(self.init_folder)
            if self.init != frozen.init:
                raise JobError("store_damaged", "The stored copy of lora.init_from is missing or damaged")

    def stored_dataset(self, frozen: Frozen, on_bytes: OnBytes) -> Dataset:
        key, archive, dataset = (
            dataset_key(frozen.dataset),
            self._folder / "stored.tar",
            Dataset(self._folder / "stored"),
        )
        shutil.rmtree(dataset.folder, ignore_errors=True)
        try:
            self._store.download(key, archive, on_bytes)
            unpack(archive, dataset.folder, lambda _: on_bytes(0), consume=True)
        except NotFound:
            pass
        except JobError as error:
            if error.code != "data_invalid":
                raise
        if not dataset.is_intact(frozen.dataset):
            raise JobError("store_damaged", f"The job's dataset, {self._store.uri(key)}, is missing or damaged")
        return dataset

    def _is_stored(self, digest: str) -> bool:
        return bool(self._store.list(dataset_key(digest)))


def _check_extras(recipe: Recipe) -> None:
    needed = {"adamw8bit": "bitsandbytes", "4bit": "bitsandbytes", "prodigy": "prodigyopt"}
    for choice in (recipe.train.optimizer, recipe.train.quantize or ""):
        if choice in needed and not find_spec(needed[choice]):
            raise JobError("setup_invalid", f"{choice} needs {needed[choice]}: install train-lora's `optimizers` extra")
