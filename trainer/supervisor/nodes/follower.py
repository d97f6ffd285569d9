"""A node of a job that another node owns. It gates its host, runs its ranks, and ends as the owner's attempt does."""

import secrets
from dataclasses import replace
from math import inf

from trainer.clock import SYSTEM
from trainer.contracts.events import JobHeartbeat
from trainer.contracts.messages import Load, Started, Train, Warned
from trainer.errors import CRASHED, JobError
from trainer.host.identity import is_dead, worker_id
from trainer.job.claim import PERIODS_TO_TAKEOVER, busy
from trainer.job.gang import Node, Roster, read_roster, write_node
from trainer.job.records import Beat, Claim, Ending
from trainer.supervisor.lifecycle import observations as seen
from trainer.supervisor.lifecycle.captioning import with_captions
from trainer.supervisor.lifecycle.invocation import Invocation
from trainer.supervisor.lifecycle.preparation import examine_room, has_remote_model, measure
from trainer.supervisor.lifecycle.states import Stage
from trainer.supervisor.lifecycle.supervision import Supervision
from trainer.supervisor.monitor.heartbeat import heartbeat_repeater, store_repeater
from trainer.supervisor.nodes.leader import GATHER_SECONDS
from trainer.supervisor.processes.ranks import Ranks, Workers
from trainer.threads import best_effort, in_background


class Follower(Supervision):
    """It follows one attempt. Its heartbeat carries its trouble to the owner, so that every node ends alike."""

    def __init__(self, run: Invocation, claim: Claim) -> None:
        super().__init__(run, SYSTEM.now(), is_owner=False)
        self._claim, self._node = claim, Node(secrets.token_hex(6), worker_id())
        self._roster: Roster | None = None
        self._trouble: JobError | None = None
        self._has_concluded = False
        self._owners_beat: Beat | None = None
        self._owner_moved_at = self._store_doubted_at = SYSTEM.now()
        self._beaten_at = -inf
        self._repeaters = [
            heartbeat_repeater(self._write_beat, self._inbox),
            store_repeater("Watching the owner", self._poll, self._inbox),
        ]

    def follow(self) -> Ending | None:
        """Returns how the attempt ended, or None if its owner is lost. Raises what ends this node alone."""
        self._run.event_log.route([], self._claim.number)
        self._inbox.background("Joining the other nodes", self._take_place, self._inbox.abort)
        try:
            self._run_until(Stage.ENDED)
        finally:
            for repeater in self._repeaters:
                repeater.close()
            self.close()
        if self._has_concluded:
            return self._state.ending
        cause = self._state.aborted_by or self._state.reason
        assert cause
        raise cause

    def _note(self, observation: seen.Observation) -> None:
        if isinstance(observation, seen.Concluded):
            self._has_concluded = True
        elif isinstance(observation, Started):
            in_background("The ledger", self._gate.record)

    def _perform(self, action: seen.OwnerAction | seen.ReportToOwner | Warned) -> None:
        if isinstance(action, Warned):
            self._run.event_log.warn(action.code, action.message)
            return
        assert isinstance(action, seen.ReportToOwner), "A follower stores nothing"
        error, job = action.error, self._run.quick_job
        if error.outcome == CRASHED and (worker := self._worker):
            key = job.key("attempts", self._claim.attempt, f"node-{self._node.token}.log")
            best_effort("Storing the log", lambda: job.store.put(key, worker.log_tail().encode()), 1)
            error = JobError(error.code, f"{error.message} (its log: {job.store.uri(key)})")
        self._trouble, self._beaten_at = error, -inf
        in_background("The ledger", lambda: self._gate.record_fault(error.code, job.id))

    def _keep_time(self, now: float) -> None:
        if self._is_store_in_doubt(now):
            self._store_doubted_at = now
        period = self._claim.heartbeat_seconds
        if now - self._beaten_at >= (period if self._state.stage == Stage.TRAINING else min(period, 1)):
            self._beaten_at = now
            for repeater in self._repeaters:
                repeater.request()

    def _is_waiting_for_others(self) -> bool:
        return isinstance(self._worker, Ranks) and self._worker.all_waiting

    def _take_place(self) -> None:
        """A full gang may hold a dead node, whose place comes free once the owner has noticed."""
        job, claim, full_since = self._run.job, self._claim, inf
        self._inbox.enter("gang", on_store=True)
        while not ((roster := read_roster(job, claim.attempt)) and self._node.token in roster.tokens):
            if roster or (self._owners_beat and "nodes" not in self._owners_beat.status):
                full_since = min(full_since, SYSTEM.now())
            if self._owner_moved_at - full_since > (PERIODS_TO_TAKEOVER + 2) * claim.heartbeat_seconds:
                raise busy(job, claim)
            self._pause()
        self._roster = roster
        self._inbox.post(seen.Admitted(claim))

    def _prepare(self, worker: Workers) -> None:
        run, inbox, job_identity = self._run, self._inbox, self._run.job_identity
        assert isinstance(worker, Ranks) and self._roster
        self._gate.check_blocks()
        worker.start(self._roster, 1 + self._roster.tokens.index(self._node.token), run.recipe.limits.gang_seconds)
        self._gate.examine(lambda: measure(run, inbox, worker, self._folder))

        inbox.enter("wait", on_store=True)
        while not job_identity.adopt(run.job, inbox.fetched):
            self._pause()
        inbox.enter("download", on_store=True)
        job_identity.inputs.restore(run.frozen, inbox.fetched)
        if has_remote_model(run.recipe):
            examine_room(inbox, self._gate, self._room.judge_from_afar)
            inbox.enter("download", on_store=True)
        spec = job_identity.worker_spec(run.job.id, run.cache, self._folder, inbox.fetched)
        examine_room(inbox, self._gate, self._room.judge)
        spec = with_captions(run, inbox, spec, is_owner=False)
        inbox.enter("load")
        worker.send(Load(spec))
        inbox.wait_for_answer()
        worker.send(Train(checkpoint=None))  # rank 0 hands its checkpoint round

    def _pause(self) -> None:
        self._run.job.clock.sleep(GATHER_SECONDS)
        self._inbox.check()

    def _write_beat(self) -> None:
        error = self._trouble.to_json() if self._trouble else None
        self._node = replace(self._node, beat=self._node.beat + 1, waiting=self._is_waiting_for_others(), error=error)
        write_node(self._run.quick_job, self._claim.attempt, self._node)

    def _poll(self) -> None:
        job, claim, asked_at = self._run.quick_job, self._claim, SYSTEM.now()
        beat, control = job.beat(claim.attempt), job.control()
        ending = control.result() or control.ending(claim)
        self._inbox.check()
        if beat and beat != self._owners_beat:
            if self._owners_beat:
                self._owner_moved_at = SYSTEM.now()
                self._run.event_log.emit(JobHeartbeat(beat.status))
            self._owners_beat = beat
        silence = asked_at - max(self._owner_moved_at, self._store_doubted_at)
        is_lost = silence > PERIODS_TO_TAKEOVER * claim.heartbeat_seconds or is_dead(claim.process)
        if ending or is_lost or control.number > claim.number:
            self._inbox.post(seen.Concluded(ending))
