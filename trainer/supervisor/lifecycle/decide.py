"""The life of an attempt, as one pure function. The owner, the followers and the simulation all run it.

WAITING -> PREPARING -> TRAINING -> DELIVERING -> CONCLUDING -> SUCCEEDED -> ENDED
                           |
                           +-> STOPPING -> SAVING -> ENDED     the owner, after a stop; a fault skips STOPPING
                           +-> AWAITING_OWNER -> ENDED         a follower, after either
"""

from copy import copy
from math import inf
from typing import assert_never

from trainer.contracts import messages as worker
from trainer.contracts.messages import Stop, Warned
from trainer.errors import CRASHED, JobError
from trainer.supervisor.lifecycle import backlog as uploads
from trainer.supervisor.lifecycle import observations as seen
from trainer.supervisor.lifecycle.deadlines import due_to_stop
from trainer.supervisor.lifecycle.observations import Action, KillWorker, Observation, StopRequested
from trainer.supervisor.lifecycle.states import Stage, State

CLAIM_SECONDS = 1.0  # a claim that is nearly written is worth waiting for, so that its attempt gets an ending
ENDING_SECONDS = 10.0  # kept back from a stop's time, for the record of the end and the webhook
STEP_WAIT_SECONDS = 10.0  # how long a stop with no deadline waits for the current step
QUIET_SECONDS = 6.0  # of a worker or an upload during a stop, after which it has stopped moving
DRAIN_SECONDS = 20.0  # the same for an upload, while the store answers heartbeats
WRITE_SECONDS = 60.0  # for a worker that has begun to write its last checkpoint
SLOW_ANSWER_SECONDS = 10.0  # a heartbeat that takes longer counts as failed
STUCK_SECONDS = 30.0  # an upload that gets no further for this long counts as an outage
LAST_CHECKPOINT_SECONDS = 60.0  # the longest outage that a job which has succeeded sits through

AT_WORK = (Stage.WAITING, Stage.PREPARING, Stage.TRAINING, Stage.STOPPING)  # the worker's messages count


def decide(state: State, observation: Observation, now: float) -> tuple[State, list[Action]]:
    """The next state, and what to do. `state` is left as it was."""
    if state.stage == Stage.ENDED:
        return state, []
    state = copy(state)
    state.backlog = copy(state.backlog)
    actions = _observe(state, observation, now)
    if state.stage != Stage.ENDED:
        actions += _watch_store(state, now) + _watch_time(state, now)
    if state.terms.is_owner and state.stage not in (Stage.WAITING, Stage.ENDED):
        actions += uploads.plan(state, now) + _move_on(state, now)
    return state, actions


def _observe(state: State, observation: Observation, now: float) -> list[Action]:
    match observation:
        case seen.TimePassed() | seen.PhaseEntered() | seen.Fetched():
            pass
        case seen.HolderInDoubt():
            return _start_worker(state)
        case seen.Admitted(claim):
            state.earlier_seconds = claim.seconds if state.terms.is_owner else 0.0
            state.stage = Stage.SAVING if state.reason else Stage.PREPARING
            return [] if state.reason else _start_worker(state)
        case seen.Restored(step, durable_step, unstored):
            state.step, state.backlog.durable_step = step, durable_step
            return uploads.add_checkpoint(state.backlog, unstored, now) if unstored else []
        case StopRequested():
            return _stop(state, observation, now)
        case seen.Faulted(error):
            return _fault(state, error, now)
        case seen.Aborted(cause):
            state.stage, state.aborted_by = Stage.ENDED, cause
        case seen.StoreAsked():
            state.store_asked_at = now
        case seen.StoreAnswered(problem):
            state.store_asked_at, state.store_problem = None, problem
        case seen.UploadMoved() | seen.Uploaded() | seen.UploadFailed():
            return _hear_upload(state, observation, now)
        case seen.Concluded(ending):
            state.stage, state.ending = Stage.SUCCEEDED if state.terms.is_owner else Stage.ENDED, ending
        case _:
            return _hear_worker(state, observation, now) if state.stage in AT_WORK else []
    return []


def _hear_worker(state: State, reply: worker.Reply, now: float) -> list[Action]:
    backlog = state.backlog
    match reply:
        case worker.Phase() | worker.Downloaded() | worker.Benchmarked() | worker.Loaded() | worker.Validated():
            pass
        case worker.Kept():  # the launcher's business, after the attempt
            pass
        case worker.Warned():
            return [reply]
        case worker.Tick(warming):
            if warming and state.stage == Stage.STOPPING:
                state.halt_by = max(state.halt_by, now + WRITE_SECONDS)
        case worker.Started(step):
            state.stage, state.step, backlog.last_asked_at = Stage.TRAINING, step, now
        case worker.Stepped():
            state.step, state.step_seconds = reply.step, reply.seconds
        case worker.CheckpointWritten():
            return uploads.add_checkpoint(backlog, reply, now)
        case worker.ShardWritten():
            backlog.shards += (reply,)
        case worker.Sampled(path=None):
            pass
        case worker.Sampled() | worker.SnapshotWritten():
            backlog.outputs += (reply,)
        case worker.Exported():
            is_wanted = not (backlog.is_closed or (state.reason and state.reason.outcome == "cancelled"))
            state.stage, backlog.adapter = Stage.DELIVERING if is_wanted else Stage.SAVING, reply
        case worker.Halted():
            if state.reason is None:  # the signal went to the worker, or to another node
                _set_deadline(state, state.terms.limits.grace_seconds, now)
            return _fault(state, state.reason or JobError("interrupted", "The worker was asked to stop"), now, False)
        case worker.Failed(code, message):
            return _fault(state, JobError(code, message), now)
        case _:
            assert_never(reply)
    return []


def _hear_upload(state: State, news: seen.UploadMoved | seen.Uploaded | seen.UploadFailed, now: float) -> list[Action]:
    backlog, upload = state.backlog, state.backlog.upload
    if upload is None or upload.number != news.number:  # it was dropped
        return []
    match news:
        case seen.UploadMoved():
            backlog.upload = uploads.note_progress(upload, news.bytes, now)
            return []
        case seen.Uploaded():
            if isinstance(upload.item, worker.Exported):
                state.artifacts, state.delivered_at = news.files, now
            announcement = seen.Announce(upload.item, news.files, now - upload.began)
            return [announcement, *uploads.note_stored(backlog, upload, now)]
        case seen.UploadFailed(error=error) if isinstance(upload.item, worker.Exported):
            state.stage, state.reason, backlog.upload = Stage.SAVING, error, None  # the checkpoint may get through
            return []
        case seen.UploadFailed(error=error):
            return _lose_store(state, error, now)


def _start_worker(state: State) -> list[Action]:
    if state.has_worker:
        return []
    state.has_worker = True
    return [seen.StartWorker()]


def _set_deadline(state: State, seconds: float | None, now: float) -> None:
    if seconds is not None and now + seconds < state.stop_by:
        state.stop_by = now + seconds
        state.give_up_at = min(state.give_up_at, state.stop_by - min(ENDING_SECONDS, seconds / 3))


def _stop(state: State, request: StopRequested, now: float) -> list[Action]:
    _set_deadline(state, request.seconds, now)
    is_cancel = request.reason.outcome == "cancelled"
    # A signal to the whole process group may kill the worker first, and that is no crash.
    if state.reason is None or state.reason.outcome == CRASHED or is_cancel:
        state.reason = request.reason
    if state.stage == Stage.WAITING:
        state.give_up_at = min(state.give_up_at, now + CLAIM_SECONDS if state.terms.is_owner else now)
    elif state.stage in (Stage.PREPARING, Stage.TRAINING) and not state.terms.is_owner:
        state.stage = Stage.AWAITING_OWNER
        return [Stop(state.terms.limits.grace_seconds), seen.ReportToOwner(request.reason)]
    elif state.stage == Stage.PREPARING:
        state.stage = Stage.SAVING
        return [KillWorker()]
    elif state.stage == Stage.TRAINING:
        wait_seconds = _time_for_step(state, now)
        state.stage, state.halt_by = Stage.STOPPING, now + wait_seconds + QUIET_SECONDS
        return [Stop(wait_seconds)]
    elif state.stage == Stage.DELIVERING and is_cancel:
        state.stage = Stage.SAVING
    return []


def _time_for_step(state: State, now: float) -> float:
    """How long the current step may still take, if a checkpoint is to be written and stored after it."""
    if state.stop_by == inf:
        return STEP_WAIT_SECONDS
    spare = state.give_up_at - now - uploads.MARGIN * uploads.seconds_to_save(state.backlog)
    return max(min(spare, STEP_WAIT_SECONDS + 2 * (state.step_seconds or 0)), 0)


def _fault(state: State, error: JobError, now: float, kill: bool = True) -> list[Action]:
    if state.stage not in AT_WORK:  # the worker has done its part, and may go
        return []
    if state.reason is None or error.outcome != CRASHED:
        state.reason = error
    if state.terms.is_owner:
        if state.stage != Stage.WAITING:  # a fault belongs to an attempt, so it waits for the claim
            state.stage = Stage.SAVING
        return [KillWorker()] if kill else []
    if state.stage == Stage.WAITING:
        state.stage = Stage.ENDED
        return []
    if error.outcome != CRASHED:
        _set_deadline(state, state.terms.limits.grace_seconds, now)
    state.stage = Stage.AWAITING_OWNER
    return [seen.ReportToOwner(error)]


def _lose_store(state: State, error: JobError, now: float) -> list[Action]:
    """The worker still saves, for the next attempt on this machine."""
    actions = uploads.drop_upload(state.backlog)
    state.backlog.is_closed = True
    if state.stage == Stage.SUCCEEDED:
        state.stage = Stage.ENDED
        return [*actions, Warned("checkpoint_not_stored", f"The last checkpoint was not stored: {error.message}")]
    if state.artifacts is not None and state.stage != Stage.SAVING and not state.store_problem:
        return actions  # the adapter is there, and the result may still get through
    actions += _stop(state, StopRequested(error), now)
    if not state.terms.is_owner:
        state.stage = Stage.ENDED
    elif state.stage != Stage.STOPPING:
        state.stage = Stage.SAVING
    return actions


def _watch_store(state: State, now: float) -> list[Action]:
    upload, limit = state.backlog.upload, state.terms.limits.store_outage_seconds
    is_moving = upload is not None and upload.furthest > 0 and now - upload.moved < QUIET_SECONDS
    if state.store_asked_at is not None and now - state.store_asked_at > SLOW_ANSWER_SECONDS and not is_moving:
        state.store_problem = state.store_problem or "The store does not answer"
    problem, since = state.store_problem, min(now, state.store_asked_at or now)
    if state.stage == Stage.SUCCEEDED:  # heartbeats have ended
        problem, limit = None, min(limit, LAST_CHECKPOINT_SECONDS)
    if not problem and upload and now - upload.moved > STUCK_SECONDS:
        problem, since = "An upload to the store gets no further", upload.moved
    if not problem:
        state.unreachable_since = None
    elif state.unreachable_since is None:
        state.unreachable_since = since
        if state.stage != Stage.SUCCEEDED:
            advice = f"The job goes on with the local disk for up to {limit:g} s, and catches up afterwards."
            return [Warned("store_unreachable", f"{problem.rstrip('.')}. {advice}")]
    elif now - state.unreachable_since >= limit and state.stage != Stage.STOPPING:
        return _lose_store(state, JobError("store_unavailable", f"{problem.rstrip('.')}, after {limit:g} s"), now)
    return []


def _watch_time(state: State, now: float) -> list[Action]:
    terms = state.terms
    if state.stage in (Stage.WAITING, Stage.AWAITING_OWNER) and now >= state.give_up_at:
        state.stage = Stage.ENDED
    elif state.stage == Stage.STOPPING and now >= state.halt_by:
        state.stage = Stage.SAVING
        return [KillWorker()]
    elif state.stop_by == inf and state.stage not in (Stage.SUCCEEDED, Stage.ENDED):
        saving = (state.step_seconds or 0) + uploads.seconds_to_save(state.backlog)
        spent = state.earlier_seconds + now - terms.began if terms.is_owner and state.stage != Stage.WAITING else 0
        is_starting = state.stage in (Stage.WAITING, Stage.PREPARING)
        if request := due_to_stop(terms.limits, now - terms.run_began, spent, saving, is_starting):
            return _stop(state, request, now)
    return []


def _stands_still(state: State, now: float) -> bool:
    """Of the upload, or the result. While heartbeats get through, its bytes may be draining from a socket's buffer."""
    upload, asked_at = state.backlog.upload, state.store_asked_at
    is_store_silent = state.store_problem or (asked_at is not None and now - asked_at > QUIET_SECONDS)
    quiet = now - (upload.moved if upload else state.delivered_at)
    return quiet > (QUIET_SECONDS if is_store_silent else DRAIN_SECONDS)


def _move_on(state: State, now: float) -> list[Action]:
    """Leaves the stages that wait for the store. An upload that is moving is waited for, even past the deadline."""
    upload = state.backlog.upload
    is_overdue = now >= state.give_up_at and _stands_still(state, now)
    if state.stage == Stage.DELIVERING and state.artifacts is not None:
        is_quick = uploads.seconds_to_save(state.backlog) <= uploads.QUICK_SECONDS
        if upload and is_quick and now - state.delivered_at < uploads.QUICK_SECONDS:
            return []
        state.stage = Stage.CONCLUDING
        return [seen.StoreResult(state.artifacts)]
    if state.stage == Stage.SUCCEEDED and (is_overdue or not upload):
        state.stage = Stage.ENDED
        if upload or state.backlog.checkpoints:
            return [Warned("checkpoint_not_stored", "The job was stopped before its last checkpoint was stored")]
    elif (state.stage == Stage.SAVING and not upload) or (state.stage not in AT_WORK and is_overdue):
        state.stage = Stage.ENDED
        return uploads.left_behind(state)
    return []
