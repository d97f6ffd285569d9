"""One owner per job: waiting out the holder, deciding whether another attempt is due, and fencing zombies."""

import math
import secrets
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from trainer.errors import JobError
from trainer.files import ignore
from trainer.host.identity import is_dead
from trainer.job import local_endings
from trainer.job.account import add_up
from trainer.job.budgets import Spent, exhausted, tally
from trainer.job.checkpoints import wrote_checkpoint
from trainer.job.layout import CANCEL, Control, Job, claim_name
from trainer.job.records import Beat, Claim, Ending
from trainer.store.base import NotFound

PERIODS_TO_TAKEOVER = 3
# An attempt that was killed sent events after its last heartbeat. A verdict is numbered past all of them.
UNSEEN_EVENTS = 1_000_000


@dataclass(frozen=True)
class Candidate:
    """A process that wants the job, and its terms."""

    worker: str
    process: dict[str, Any]
    heartbeat_seconds: float
    max_attempts: int
    total_seconds: float | None = None
    takeover: bool = False
    retry_failed: bool = False  # `resume` tries again after a fault that a plain rerun only reports
    may_own: bool = True  # false for a node that the others of its job cannot reach
    outage_seconds: float | None = None
    folder: str | None = None  # for its `local_endings`


class Settled(Exception):
    """The job has a stored outcome that stands."""

    def __init__(self, ending: Ending) -> None:
        self.ending = ending


class Closed(Exception):
    """No attempt may follow attempt `number`, for a reason that is not stored yet."""

    def __init__(self, error: JobError, number: int, seq: int) -> None:
        self.error, self.number, self.seq = error, number, seq


def acquire(
    job: Job, me: Candidate, after: Claim | None = None, on_doubt: Callable[[], None] = ignore
) -> tuple[Claim, int]:
    """Claim the next attempt; returns it with the last event number known. Raises Settled, Closed, or busy.

    `after` is the caller's own previous attempt. `on_doubt` is called once the holder has missed a beat.
    """
    control = job.control()
    if after:
        check_superseded(control, after)
    holder = None if control.succeeded else control.claim()
    if holder and not control.ending(holder) and (noted := local_endings.read(holder)):
        job.end(holder.attempt, Ending.decode(noted))  # the very bytes that it meant to store
        local_endings.forget(holder)
        control = job.control()
    if holder and not (after or me.takeover or control.outcome(holder) or is_dead(holder.process)):
        control = _outwait(job, holder, on_doubt)
    if result := control.result():
        raise Settled(result)

    spent, account, last_heard = _admit(control, holder, me)
    if not me.may_own:
        raise JobError("busy", f"Job {job.id} is for another node to claim")
    claim = Claim(
        number=control.number + 1,
        token=secrets.token_hex(6),
        worker=me.worker,
        process=me.process,
        started_at=job.clock.wall(),
        heartbeat_seconds=me.heartbeat_seconds,
        account=account,
        outage_seconds=me.outage_seconds,
        folder=me.folder,
        watchdog=last_heard.logbook.get("watchdog", holder.watchdog if holder else {}),
        **spent._asdict(),
    )
    winner = Claim.decode(job.settle(claim_name(claim.number), claim.encode()))
    if winner.token != claim.token:
        raise busy(job, winner)
    return claim, last_heard.seq


def _outwait(job: Job, holder: Claim, on_doubt: Callable[[], None]) -> Control:
    """Returns once the holder has ended, or its heartbeat has stood still for long enough on our own clock."""
    key, period = job.beat_key(holder.attempt), holder.heartbeat_seconds
    first = job.store.find(key)
    since, age = job.clock.now(), _silence(job, holder)
    while True:
        job.clock.sleep(min(period / 4, 1))
        still = job.clock.now() - since  # taken first: slow reads must not count against the holder
        moved = job.store.find(key) != first
        control = job.control()
        if control.succeeded:
            return control
        if control.number > holder.number:
            raise busy(job, control.claim() or holder)
        ending = control.outcome(holder)
        if ending and ending.event:
            return control
        if moved or ending:  # an ending without an event is a crash, and the holder is restarting
            raise busy(job, holder)
        if still >= PERIODS_TO_TAKEOVER * period:
            return control
        if age + still > 1.25 * period:
            on_doubt()


def _silence(job: Job, claim: Claim) -> float:
    """The age of the attempt's last heartbeat. Clocks differ, so no takeover may rest on it."""
    try:
        return job.store.read(job.beat_key(claim.attempt)).age
    except NotFound:
        return job.clock.wall() - claim.started_at


def _may_be_outage(job: Job, claim: Claim) -> bool:
    """Of an attempt that left no ending. It cannot have given up on the store before its limit had passed."""
    if claim.outage_seconds is None or local_endings.read(claim) is not None:
        return False
    return _silence(job, claim) + 1 >= claim.outage_seconds  # S3 rounds its times to a second


def _admit(control: Control, last: Claim | None, me: Candidate) -> tuple[Spent, dict[str, float], Ending | Beat]:
    """Raises unless a new attempt is due. Returns the totals so far, and what was last heard of the last attempt."""
    job, spent, account, ending = control.job, Spent(), dict[str, float](), None
    heard: Ending | Beat = Beat({}, 0, 0, 0)
    if last:
        ending = control.ending(last)
        beat = None if ending else job.beat(last.attempt)
        spent = tally(last, ending, beat, wrote_checkpoint(job, last.attempt), not ending and _may_be_outage(job, last))
        heard = ending or beat or heard
        account = add_up(last, heard.logbook, heard.status.get("step", 0))

    if control.cancels:
        error: JobError | None = cancelled(job)
    else:
        error = exhausted(spent, ending, me.max_attempts, me.total_seconds)
        fault = ending and ending.outcome == "failed" and ending.error and ending.error["code"] != "total_seconds"
        if ending and fault and not me.retry_failed:
            raise Settled(ending)
    if error is None:
        return spent, account, heard
    if stored := control.verdict(error.outcome):
        raise Settled(stored)
    if ending and ending.error and ending.error["code"] == error.code:
        raise Settled(ending)
    if failure := control.verdict("failed"):
        raise Closed(error, control.number, failure.seq)
    raise Closed(error, control.number, heard.seq + (UNSEEN_EVENTS if last and not ending else 0))


def check_superseded(control: Control, claim: Claim) -> None:
    if control.number > claim.number:
        raise JobError("superseded", f"Attempt {control.number} has taken over from attempt {claim.number}")
    if control.number < claim.number:
        raise JobError("superseded", f"Job {control.job.id} was deleted while attempt {claim.number} was silent")


def check_owner(job: Job, claim: Claim) -> None:
    """Raises unless the attempt should go on."""
    control = job.control()
    check_superseded(control, claim)
    if ending := control.result() or control.verdict("failed"):
        raise Settled(ending)
    if control.cancels:
        raise Settled(verdict) if (verdict := control.verdict("cancelled")) else cancelled(job)


def is_still_highest(job: Job, claim: Claim) -> bool:
    """Asks by name, for a twelfth of a listing's price on S3. After False, only a listing can tell."""
    if not job.store.conditional or _has_key(job, claim_name(claim.number + 1)):
        return False
    return job.store.find(job.key("control", claim_name(claim.number))) == claim.encode()


class ClaimWatch:
    """`check_owner` for every heartbeat, with half of the listings. In between it asks for the usual news by name."""

    def __init__(self, job: Job, claim: Claim) -> None:
        self._job, self._claim, self._listed_at = job, claim, -math.inf

    def check(self) -> None:
        job, now = self._job, self._job.clock.now()
        is_listing_due = now - self._listed_at >= 1.5 * self._claim.heartbeat_seconds or not job.store.conditional
        if is_listing_due or _has_key(job, CANCEL) or _has_key(job, claim_name(self._claim.number + 1)):
            check_owner(job, self._claim)
            self._listed_at = now


def _has_key(job: Job, name: str) -> bool:
    return job.store.find(job.key("control", name)) is not None


def request_cancel(job: Job) -> None:
    job.store.put(job.key("control", CANCEL), b"")


def withdraw_cancel(job: Job) -> None:
    for key in job.control().cancels:
        job.store.delete(key)


def cancelled(job: Job) -> JobError:
    return JobError("cancelled", f"Job {job.id} was cancelled")


def busy(job: Job, holder: Claim) -> JobError:
    return JobError("busy", f"Job {job.id} is running as attempt {holder.number} on {holder.worker}")
