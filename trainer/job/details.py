"""A job's status as users are given it: with its labels, last loss, cost, snapshots and place in the queue."""

import json
from collections.abc import Callable, Mapping
from datetime import UTC, datetime
from typing import Any

from trainer.errors import JobError
from trainer.job.layout import Job
from trainer.job.published import snapshots_of
from trainer.job.queue import read_ticket
from trainer.job.status import JobStatus, local_status, read_status
from trainer.job.summary import Summary, read_marks, read_summary, state_prefix
from trainer.store.base import Store

Positions = Callable[[], Mapping[str, int]]  # of the jobs that wait, by id; 1 runs next

_CHUNKS_SEARCHED = 8  # from the end of a job's events, for its last loss


def full_status(job: Job, positions: Positions | None = None) -> JobStatus:
    """A server gives its `positions`. It will take up the job's ticket, so a lost attempt is then only a delay."""
    return status_given(job, read_summary(job), positions)


def status_given(job: Job, summary: Summary | None, positions: Positions | None) -> JobStatus:
    """`full_status`, for a caller that has just read the summary."""
    if summary and summary.row and job.control().succeeded:
        status = summarised_status(job, summary)
    else:
        status = with_summary(job, read_status(job, is_served=positions is not None), summary)
    if status.state == "queued":
        places = positions() if positions else stored_positions(job.store)
        status = status.updated({"queue_position": places.get(job.id)})
    return status.updated({"snapshots": snapshots_of(job) if status.attempt else []})


def current_status(job: Job) -> JobStatus:
    """`full_status`, except that on the job's own machine it also answers while the store does not."""
    local = local_status(job.id, job.store.location)
    if local and local.health == "store_unreachable":
        return local
    try:
        return full_status(job)
    except JobError as error:
        if local and error.code == "store_unavailable":
            return local
        raise


def summarised_status(job: Job, summary: Summary) -> JobStatus:
    """Of a job that has succeeded, which nothing changes any more."""
    assert summary.row
    return aged_by(summary, job, JobStatus(job.id).updated(summary.row | {"job_id": job.id}))


def aged_by(summary: Summary, job: Job, status: JobStatus) -> JobStatus:
    return status.updated({"seconds_since_heartbeat": round(job.clock.wall() - summary.heard_at, 2)})


def with_summary(job: Job, status: JobStatus, summary: Summary | None) -> JobStatus:
    """Adds the fields that a listing shows."""
    details = status.details
    loss = _last_loss(job) if status.step and "loss" not in details else details.get("loss")
    summary = summary or Summary(first_seen(job), labels=details.get("labels", {}))
    return status.updated({"loss": loss, "cost": details.get("cost"), **fields_of(summary)})


def fields_of(summary: Summary) -> dict[str, Any]:
    moment = datetime.fromtimestamp(summary.created_at, UTC).isoformat(timespec="milliseconds")
    fields = {"labels": summary.labels, "created_at": moment.replace("+00:00", "Z")}
    return fields | {"extends": summary.extends} if summary.extends else fields


def first_seen(job: Job) -> float:
    """For a job without a summary."""
    if entries := job.store.list(job.key("control/")):
        return min(entry.modified for entry in entries)
    ticket = read_ticket(job.store, job.id)
    return ticket.queued_at if ticket else job.clock.wall()


def stored_positions(store: Store) -> dict[str, int]:
    marks = sorted(read_marks(store, state_prefix("queued")), key=lambda mark: mark.queued_at)
    return {job_id: place for place, job_id in enumerate(dict.fromkeys(mark.job_id for mark in marks), 1)}


def _last_loss(job: Job) -> float | None:
    """For an attempt that has taken no step yet, and for one of the first release, whose heartbeats held no loss."""
    for entry in reversed(job.store.list(job.key("events/"))[-_CHUNKS_SEARCHED:]):
        for line in reversed((job.store.find(entry.key) or b"").splitlines()):
            if line.startswith(b'{"type": "job.progress"') and line.endswith(b"}}"):
                return json.loads(line)["data"]["loss"]
    return None
