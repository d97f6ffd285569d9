"""Deletes jobs, and the shared data that no other job needs."""

from collections.abc import Collection, Iterable
from concurrent.futures import ThreadPoolExecutor
from itertools import groupby
from typing import Any, NamedTuple

from trainer.errors import JobError
from trainer.events import FINAL, error_event
from trainer.job.claim import cancelled, request_cancel
from trainer.job.frozen import dataset_key, init_key
from trainer.job.inputs import load_inputs
from trainer.job.layout import RESULT, Job, verdict_name
from trainer.job.queue import read_ticket, stored_ids
from trainer.job.records import Ending
from trainer.job.status import Status, all_statuses, read_status
from trainer.recipe.paths import MODEL_KEYS, inputs_of
from trainer.recipe.schema import Recipe
from trainer.store.base import Entry, Store

UNCLAIMED_SECONDS = 7 * 86400  # the longest that a request with these uploads can wait in RunPod's queue
_UNREADABLE = ("store_damaged", "format_too_new")
_TURNS = {f"control/{RESULT}": -1, "control/claim-": 2, "control/cancel-": 3, "control/verdict-": 3, "inputs/": 1}
_SHARED = ("datasets/", "adapters/", "uploads/")


class Needs(NamedTuple):
    """Beginnings of keys outside the job's own. An empty one stands for any shared key."""

    now: set[str]
    ever: set[str]


def delete_jobs(
    store: Store, job_ids: Collection[str], orphans_before: float = 0, dry_run: bool = False, skip_used: bool = False
) -> dict[str, Any]:
    """`orphans_before` also removes shared data that no job names and that was written before that time."""
    others, jobs = _needs_of(store, stored_ids(store)), []
    readers = {
        key.split("/")[1]: name for name, needs in others.items() for key in needs.now if key.startswith("jobs/")
    }
    for job in (Job(store, job_id) for job_id in job_ids):
        if job.id in readers and readers[job.id] not in job_ids:
            problem = f"Job {readers[job.id]} has yet to read a file of job {job.id}"
        else:
            problem = f"Job {job.id} is running or queued" * _is_in_use(job)
        if problem and not skip_used:
            raise JobError("job_in_use", problem)
        jobs += [job] * (not problem)
    job_ids = {job.id for job in jobs}
    theirs = tuple(key for job_id in job_ids for key in others.pop(job_id).ever if key)
    removed = [entry for entry in store.list("names/") if entry.key.rpartition("/")[2] in job_ids]
    names = [entry.key for entry in removed]
    removed += [entry for job in jobs for entry in store.list(job.key(""))]
    if not dry_run:
        for job in jobs:
            _remove(job, [name for name in names if name.endswith(f"/{job.id}")])

    shared = [entry for prefix in _SHARED for entry in store.list(prefix)]
    # All of that took time, in which jobs may have begun, or frozen their inputs.
    settled = {name for name, needs in others.items() if "" not in needs.now}
    others |= _needs_of(store, set(stored_ids(store)) - settled - (job_ids if dry_run else set()))
    kept = tuple({key for needs in others.values() for key in needs.now})
    unwanted = [entry for entry in shared if entry.key.startswith(theirs) or entry.modified < orphans_before]
    removed += (spare := [entry for entry in unwanted if not entry.key.startswith(kept)])
    if not dry_run:
        _delete(store, (entry.key for entry in spare))
    return {"jobs": sorted(job_ids), "objects": len(removed), "bytes": sum(entry.size for entry in removed)}


def old_jobs(store: Store, before: float, unfinished: bool) -> list[str]:
    def is_old(status: Status) -> bool:
        job = Job(store, status["job_id"])
        signs: list[Entry] = [*store.list(job.key("control/")), *store.list(job.key("attempts/"))]
        return all(entry.modified < before for entry in signs)

    idle = [status for status in all_statuses(store) if status["state"] and not _is_active(status)]
    return [status["job_id"] for status in idle if (unfinished or status["state"] in FINAL) and is_old(status)]


def _is_active(status: Status) -> bool:
    return status["state"] == "queued" or (status["state"] == "running" and status["health"] != "lost")


def _is_in_use(job: Job) -> bool:
    try:
        active = _is_active(read_status(job))
    except JobError as error:  # what cannot be read can still be deleted
        if error.code != "store_damaged" and not (error.code == "job_unknown" and job.store.list(job.key(""))):
            raise
        active = False
    return active or read_ticket(job.store, job.id) is not None


def _remove(job: Job, names: list[str]) -> None:
    """In an order in which a job that is half deleted reads as cancelled, and can be deleted again."""
    request_cancel(job)
    verdict = Ending("cancelled", error_event(error := cancelled(job), job.id), error.to_json())
    job.settle(verdict_name(job.control().number, "cancelled"), verdict.encode())
    keys = [*names, *(entry.key for entry in job.store.list(job.key("")))]

    def turn(key: str) -> int:
        name = key.removeprefix(job.key(""))
        return next((place for start, place in _TURNS.items() if name.startswith(start)), 0)

    for _, some in groupby(sorted(keys, key=turn), turn):
        _delete(job.store, some)


def _delete(store: Store, keys: Iterable[str]) -> None:
    with ThreadPoolExecutor(16) as pool:
        list(pool.map(store.delete, keys))


def _needs_of(store: Store, job_ids: Iterable[str]) -> dict[str, Needs]:
    def read(job_id: str) -> Needs:
        try:
            return _needs(Job(store, job_id))
        except JobError as error:
            if error.code not in (*_UNREADABLE, "job_unknown"):
                raise
            return Needs({""} if error.code in _UNREADABLE else set(), set())

    with ThreadPoolExecutor(16) as pool:
        return dict(zip(names := list(job_ids), pool.map(read, names), strict=True))


def _needs(job: Job) -> Needs:
    def keys(recipe: Recipe, only: Collection[str] | None = None) -> set[str]:
        root = job.store.uri("")
        found = [place for key, place in inputs_of(recipe).items() if only is None or key in only]
        return {place.removeprefix(root) for place in found if place.startswith(root)}

    stored, ticket = load_inputs(job), read_ticket(job.store, job.id)
    now = keys(Recipe.model_validate(ticket.recipe)) if ticket and ticket.recipe else set()
    if stored and (frozen := stored.frozen):
        now |= {dataset_key(frozen.dataset), *([init_key(frozen.init, "")] if frozen.init else [])}
        now |= keys(stored.recipe, MODEL_KEYS)
    else:  # one that is starting may settle on any stored dataset
        now |= (keys(stored.recipe) if stored else set()) | ({""} if read_status(job)["health"] == "healthy" else set())
    return Needs(now, now | (keys(stored.recipe) if stored else set()))
