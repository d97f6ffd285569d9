"""Budget arithmetic. Each claim carries the totals before it, so only the last attempt is ever read."""

from typing import NamedTuple

from trainer.errors import CRASHED, JobError
from trainer.job.checkpoints import committed
from trainer.job.layout import Job
from trainer.job.records import Beat, Claim, Ending


class Spent(NamedTuple):
    strikes: int = 0  # attempts in a row that died with no new checkpoint
    refusals: int = 0  # refusals since an accepted host last wrote a checkpoint
    seconds: float = 0.0


def seconds_of(claim: Claim, ending: Ending | None, beat: Beat | None) -> float:
    """An attempt that left no ending was killed, and is charged up to its next heartbeat."""
    return ending.seconds if ending else (beat.seconds if beat else 0) + claim.heartbeat_seconds


def tally(claim: Claim, ending: Ending | None, beat: Beat | None, checkpointed: bool) -> Spent:
    """The totals after an attempt."""
    outcome = ending.outcome if ending else CRASHED
    strikes = 0 if checkpointed else claim.strikes + (outcome == CRASHED)
    refusals = claim.refusals + 1 if outcome == "refused" else 0 if checkpointed else claim.refusals
    return Spent(strikes, refusals, claim.seconds + seconds_of(claim, ending, beat))


def exhausted(spent: Spent, last: Ending | None, max_attempts: int, total_seconds: float | None) -> JobError | None:
    if spent.strikes >= max_attempts:
        cause = f"{last.error['code']}: {last.error['message']}" if last and last.error else "it vanished"
        return JobError("max_attempts", f"{spent.strikes} attempts in a row made no checkpoint. The last one: {cause}")
    if total_seconds is not None and spent.seconds >= total_seconds:
        return out_of_time(total_seconds)
    return None


def last_advance(job: Job) -> int:
    """The last attempt that stored a checkpoint or encoded samples; 0 if none has."""
    caching = [entry.key.split("/")[-2].partition("-")[0] for entry in job.store.list(job.key("cache/"))]
    return max([0, *(ref.attempt.number for ref in committed(job)), *map(int, filter(str.isdigit, caching))])


def out_of_time(total_seconds: float) -> JobError:
    return JobError("total_seconds", f"The job has used its limits.total_seconds of {total_seconds:g}")
