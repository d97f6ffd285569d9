"""Turns an untrusted request body into a ticket for one job."""

import json
import os
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from trainer.errors import JobError, listing
from trainer.files import digest
from trainer.job.inputs import read_record
from trainer.job.layout import Job
from trainer.job.queue import Ticket, read_ticket
from trainer.job.requests import read_request
from trainer.recipe.documents import apply_overrides, check_size, read_settings
from trainer.recipe.ids import check_job_id, derive_job_id
from trainer.recipe.load import amend, parse_recipe
from trainer.recipe.paths import anchor_paths, inputs_of, is_remote, value_at, with_values
from trainer.recipe.rules import DEFAULTS, MODEL_KEYS, OUTPUT_KEYS, training_settings
from trainer.recipe.schema import Recipe
from trainer.recipe.stored import to_stored
from trainer.recipe.variables import is_omitted, variable_names
from trainer.redact import is_http, unsigned
from trainer.sources.base_models import is_hub_id
from trainer.sources.guard import Guard
from trainer.store import open_store, store_location
from trainer.store.base import Store
from trainer.supervisor.transfer.extension import extended, heading_of, inherit, inherited_recipe, read_origin

_BESIDE = ("limits", "labels", "webhook")  # may stand beside a task, or beside the id of a job to resume

Milliseconds = Annotated[int, Field(ge=1000, le=10**12)]


class Policy(BaseModel):
    """The time limits of one request, under RunPod's names."""

    executionTimeout: Milliseconds | None = None
    """One attempt is suspended ahead of this, and the job continues in the next."""
    ttl: Milliseconds | None = None
    """The job is dropped from the queue this long after it was accepted. Its checkpoints are kept."""

    model_config = ConfigDict(use_attribute_docstrings=True)


class Body(BaseModel):
    """The body of a request to run a job."""

    input: dict[str, Any]
    """A whole recipe; or `task`, `job_id` and the task's variables; or `extends` and what is to differ; or `job_id`."""
    webhook: str | None = None
    """Receives the job's events."""
    policy: Policy | None = None

    model_config = ConfigDict(use_attribute_docstrings=True)


@dataclass(frozen=True)
class Terms:
    """What the operator has set up for payloads."""

    store: str
    guard: Guard
    recipes: Path | None = None

    @classmethod
    def from_environment(cls, store: str | None) -> Self:
        recipes = Path(folder).absolute() if (folder := os.environ.get("TRAIN_LORA_RECIPES")) else None
        if recipes and not recipes.is_dir():
            raise JobError("setup_invalid", f"TRAIN_LORA_RECIPES is {recipes}, which is no folder")
        return cls(store_location(store), Guard.from_environment(), recipes)


def parse_body(raw: Any) -> Body:
    check_size(raw)
    try:
        # Half a character or a NUL would fail later, in a path or an answer.
        if b"\\u0000" in json.dumps(raw, ensure_ascii=False).replace("\\\\", "").encode():
            raise JobError("recipe_invalid", "The request holds a NUL character")
        return Body.model_validate(raw)
    except UnicodeEncodeError:
        raise JobError("recipe_invalid", "The request holds half of a character that was cut in two") from None
    except ValidationError as error:
        lines = [f"{'.'.join(map(str, item['loc'])) or 'body'}: {item['msg']}" for item in error.errors()]
        raise JobError("recipe_invalid", listing("The request is not valid", lines)) from None


def make_ticket(body: Body, terms: Terms, default_id: str | None = None, store: Store | None = None) -> Ticket:
    """Reads no data, so it answers at once. Only of a job that it extends does it read the records, from `store`."""
    given, policy, now = body.input, body.policy or Policy(), time.time()
    expires_at = now + policy.ttl / 1000 if policy.ttl else None
    changes: dict[str, Any] = {"webhook.url": body.webhook} if body.webhook else {}
    by_id = given.get("job_id") is not None and set(given) <= {"job_id", *_BESIDE}
    inheritance = _Inheritance(terms, store)
    if "task" in given:
        recipe, grants = _fill_task(given, terms.recipes, inheritance)
    elif by_id:
        recipe, grants = amend(DEFAULTS, given), []
    else:
        recipe, grants = anchor_paths(parse_recipe(inheritance.add_to(given)), Path.cwd()), []
    grants = list(dict.fromkeys([*grants, *inheritance.grants]))
    if policy.executionTimeout:
        changes["limits.attempt_seconds"] = min(policy.executionTimeout / 1000, recipe.limits.attempt_seconds or 1e9)
    recipe = amend(recipe, changes)

    if "task" not in given:
        _refuse_operator_settings(recipe)
    guard = terms.guard.granting(grants)
    for key in ("webhook.url",) if by_id else _location_keys(recipe):
        if value_at(recipe, key) != inheritance.locations.get(key):  # else the earlier job was allowed it
            _check_location(key, value_at(recipe, key), guard, terms.store)
    if by_id:
        keys = {*changes, *_settings_beside(given)}
        overrides = [f"{key}={json.dumps(value_at(recipe, key), ensure_ascii=False)}" for key in sorted(keys)]
        return Ticket(str(recipe.job_id), None, overrides, [], now, expires_at)
    job_id = recipe.job_id or _checked_id(default_id or _derive_id(recipe))
    inheritance.check(recipe)
    settled = with_values(recipe, {"job_id": job_id, "store": terms.store})
    return Ticket(job_id, to_stored(settled), [], grants, now, expires_at)


class _Inheritance:
    """What a request takes from the job that it extends, if it extends one."""

    def __init__(self, terms: Terms, store: Store | None) -> None:
        self._terms, self._store = terms, store
        self.grants: list[str] = []
        self.locations: dict[str, Any] = {}

    def add_to(self, written: dict[str, Any]) -> dict[str, Any]:
        if not (heading := heading_of(written)):
            return written
        self._store = store = self._store or open_store(self._terms.store)
        earlier = inherited_recipe(store, heading)
        self.locations = {key: value_at(earlier, key) for key in _location_keys(earlier)}
        job = Job(store, str(heading.extends))
        self.grants = request.grants if (request := read_ticket(store, job.id) or read_request(job)) else []
        return inherit(written, earlier)

    def check(self, recipe: Recipe) -> None:
        """Refuses at once what the run would. A job that has begun is compared with itself."""
        if self._store and recipe.extends and not (recipe.job_id and read_record(Job(self._store, recipe.job_id))):
            extended(read_origin(self._store, recipe), recipe)


def _refuse_operator_settings(recipe: Recipe) -> None:
    train = recipe.train
    if recipe.hub.repo:
        raise JobError("forbidden", "hub.repo: only a task may write to the Hub with this service's token")
    if train.nodes > 1 or train.rendezvous:
        raise JobError("forbidden", "train.nodes: a payload runs on one machine")
    if train.processes != "auto" and train.processes > (cores := os.cpu_count() or 1):
        raise JobError("forbidden", f"train.processes: this machine has {cores} cores")


def _location_keys(recipe: Recipe) -> list[str]:
    return [*inputs_of(recipe), *OUTPUT_KEYS, "webhook.url"]


def _fill_task(given: dict[str, Any], folder: Path | None, inheritance: _Inheritance) -> tuple[Recipe, list[str]]:
    tasks = {path.stem: path for path in sorted(folder.glob("*.y*ml"))} if folder else {}
    if not isinstance(given["task"], str) or not (path := tasks.get(given["task"])):
        known = f"The tasks are {', '.join(tasks)}" if tasks else "TRAIN_LORA_RECIPES holds no recipe"
        raise JobError("recipe_invalid", f"There is no task {str(given['task'])[:80]!r}. {known}.")
    raw = read_settings(path)
    names = variable_names(raw)
    # A task's own variable may have the name of a section that came later.
    beside = {name: given[name] for name in _BESIDE if name in given and (name == "limits" or name not in names)}
    values = {name: value for name, value in given.items() if name not in ("task", "job_id", *beside)}
    if unknown := [name[:80] for name in values if name not in names]:
        offer = f"Its variables are {', '.join(sorted(names))}" if names else "It has none"
        raise JobError("recipe_invalid", f"Task {path.stem} has no variable {', '.join(unknown[:10])}. {offer}.")
    changes = {f"variables.{name}": value for name, value in values.items()}
    changes |= {"job_id": given["job_id"]} if given.get("job_id") is not None else {}
    recipe = anchor_paths(parse_recipe(inheritance.add_to(apply_overrides(raw, changes))), path.parent)
    grants = list(_granted_by_task(raw, recipe, path.parent, set(values)))
    # These come second, so that they are never taken for text with variables in it, and are granted nothing.
    settings = _settings_beside(beside)
    if isinstance(settings.get("labels"), dict):
        settings["labels"] = recipe.labels | settings["labels"]
    return amend(recipe, settings), grants


def _settings_beside(given: dict[str, Any]) -> dict[str, Any]:
    """By their dotted keys."""
    settings = {"labels": given["labels"]} if given.get("labels") is not None else {}
    for section, example in (("limits", "{max_attempts: 5}"), ("webhook", "{events: [job.succeeded]}")):
        if not isinstance(values := given.get(section) or {}, dict):
            raise JobError("recipe_invalid", f"{section}: is a section, such as {example}")
        settings |= {f"{section}.{name}": value for name, value in values.items()}
    return settings


def _granted_by_task(raw: dict[str, Any], recipe: Recipe, folder: Path, supplied: set[str]) -> Iterator[str]:
    """What a task's own text names is allowed: all of a location, or the folder or server ahead of its variables."""
    for key in _location_keys(recipe):
        template: Any = raw
        for name in key.split("."):
            if not name.isdigit():
                template = (template or {}).get(name)
            elif isinstance(template, list):  # the recipe numbers only the items that are left
                template = [item for item in template if not is_omitted(item, recipe.variables)][int(name)]
            else:  # the list is inherited
                template = None
        if not isinstance(template, str) or not isinstance(location := value_at(recipe, key), str):
            continue
        if not variable_names(template) & supplied:
            if not is_hub_id(location):
                yield unsigned(location)
            continue
        fixed = template.partition("${")[0].rpartition("/")[0].removeprefix("file://")
        if is_remote(fixed):
            yield unsigned(fixed)
        elif not is_remote(template) and not (template.startswith("/") and not fixed):
            yield os.path.normpath(folder / Path(fixed).expanduser())


def _check_location(key: str, location: Any, guard: Guard, store: str) -> None:
    if not isinstance(location, str) or (key in MODEL_KEYS and is_hub_id(location)):
        return
    try:
        if key == "store":
            if store_location(location) != store:
                raise JobError("forbidden", "Jobs use the store that this service was started with. Leave it out.")
        elif key in OUTPUT_KEYS or not _is_shared_through_store(location, store):
            guard.check(location)
    except JobError as error:
        raise JobError(error.code, f"{key}: {error.message}") from None


def _is_shared_through_store(location: str, store: str) -> bool:
    """The store's bucket may hold datasets too, but the store's own records, with their private URLs, are no input."""
    if is_http(location) or is_remote(location) != is_remote(store):
        return False
    path, root = (PurePosixPath(text if is_remote(text) else os.path.realpath(text)) for text in (location, store))
    if ".." in path.parts:
        return False
    if path.is_relative_to(root):
        match path.relative_to(root).parts:
            case ("jobs", _, "artifacts" | "snapshots", *_) | ("uploads", _, *_):
                return True
            case () | ("jobs" | "private", *_):
                raise JobError("forbidden", "The store's own records are no input")
    return is_remote(store) and path.parts[:2] == root.parts[:2] and not root.is_relative_to(path)


def _derive_id(recipe: Recipe) -> str:
    """From the request, since the data has not been read yet. The same request is the same job."""
    sources = recipe.model_dump(mode="json", include={"model", "data"}, exclude_defaults=True)
    sources |= {"samples.control": recipe.samples.control} if recipe.samples.control else {}
    fingerprint = digest([sources, recipe.lora.init_from, training_settings(recipe)])
    return derive_job_id(unsigned(recipe.model.name), fingerprint)


def _checked_id(job_id: str) -> str:
    try:
        return check_job_id(job_id)
    except ValueError as error:
        raise JobError("recipe_invalid", f"job_id: {error}") from None
