"""A job's status as an observer sees it."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from trainer.errors import JobError
from trainer.host.identity import is_dead
from trainer.host.scratch import heartbeat_file
from trainer.job.checkpoints import committed
from trainer.job.claim import PERIODS_TO_TAKEOVER
from trainer.job.layout import Job
from trainer.job.queue import read_drop, stored_ids, ticket_key
from trainer.job.records import Beat, Claim
from trainer.recipe.ids import check_job_id
from trainer.store.base import NotFound, Store

Status = dict[str, Any]

FIELDS = (
    "job_id",
    "state",
    "health",
    "phase",
    "step",
    "durable_step",
    "total_steps",
    "attempt",
    "seconds_since_progress",
    "seconds_since_heartbeat",
    "worker",
)
MAX_SKEW_SECONDS = 2
_OF_AN_OUTCOME = ("error", "artifacts", "account")


def read_status(job: Job) -> Status:
    control = job.control()
    claim = control.claim()
    ending = control.outcome(claim)
    idle = not (control.succeeded or control.cancels) and (claim is None or (ending and ending.event))
    queued = idle and job.store.find(ticket_key(job.id)) is not None
    if claim is None and not (queued or (ending := ending or read_drop(control))):
        raise job.unknown()
    status: Status = {**dict.fromkeys(FIELDS), "phase": "start", "step": 0}
    beat, age = _last_beat(job, claim) if claim else (None, 0)
    if ending and ending.event:
        status |= (beat.status if beat else {}) | ending.status
        status |= {"state": ending.outcome, "health": None, "phase": None, "seconds_since_progress": None}
        status |= {"seconds_since_heartbeat": round(age, 2)}
        status |= {key: ending.event["data"][key] for key in _OF_AN_OUTCOME if key in ending.event["data"]}
    elif claim:
        status |= observed(beat.status if beat else {}, age, claim.heartbeat_seconds, is_dead(claim.process))
    if queued:
        status = {name: status[name] for name in FIELDS} | {"state": "queued", "phase": None}
    durable = next((ref.step for ref in committed(job)), 0)
    status |= {"job_id": job.id, "attempt": control.number, "worker": claim and claim.worker, "durable_step": durable}
    return status | {"step": max(status["step"], durable)}


def all_statuses(store: Store) -> list[Status]:
    def read(job_id: str) -> Status | None:
        try:
            return read_status(Job(store, job_id))
        except JobError as error:
            if error.code in ("store_damaged", "format_too_new"):  # one such job must not hide the rest
                return {**dict.fromkeys(FIELDS), "job_id": job_id, "error": error.to_json()}
            if error.code != "job_unknown":
                raise
        return None

    with ThreadPoolExecutor(16) as pool:
        return [status for status in pool.map(read, stored_ids(store)) if status]


def local_status(job_id: str, store_location: str | None = None) -> Status | None:
    """Of a job that a live process on this machine is running. It needs no store, so an outage fails no probe."""
    try:
        local = json.loads(heartbeat_file(check_job_id(job_id)).read_bytes())
    except (OSError, ValueError):
        return None
    if store_location not in (None, local["store"]) or is_dead(local["process"]):
        return None
    return observed(local["status"], time.time() - local["written_at"], local["heartbeat_seconds"], dead=False)


def observed(reported: Status, age: float, period: float, dead: bool) -> Status:
    """What a running attempt said `age` seconds ago, as it stands now."""
    lost = dead or age > PERIODS_TO_TAKEOVER * period
    return reported | {
        "state": "running",
        "health": "lost" if lost else reported.get("health", "healthy"),
        "seconds_since_progress": round(reported.get("seconds_since_progress", 0) + age, 2),
        "seconds_since_heartbeat": round(age, 2),
    }


def _last_beat(job: Job, claim: Claim) -> tuple[Beat | None, float]:
    try:
        blob = job.store.read(job.beat_key(claim.attempt))
    except NotFound:
        return None, max(job.clock.wall() - claim.started_at, 0)
    beat = Beat.decode(blob.data)
    # The writer's clock is finer than the store's, but only the store's is right when machines disagree.
    age = job.clock.wall() - beat.written_at
    return beat, max(age if abs(age - blob.age) <= MAX_SKEW_SECONDS else blob.age, 0)


def is_unhealthy(status: Status) -> bool:
    return status["health"] in ("stalled", "lost")
