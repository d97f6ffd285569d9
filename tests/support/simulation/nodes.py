"""Simulated nodes. All that they do is what `decide` orders, and they check the promises as they go."""

import hashlib
from functools import cache, partial
from math import inf

from trainer.contracts import messages
from trainer.errors import CRASHED, JobError
from trainer.job import checkpoints
from trainer.job.claim import (
    PERIODS_TO_TAKEOVER,
    ClaimWatch,
    Closed,
    Settled,
    acquire,
    check_owner,
    check_superseded,
    is_still_highest,
)
from trainer.job.gang import Node, read_node, write_node
from trainer.job.records import Beat, Ending, Manifest
from trainer.store.base import NotFound
from trainer.supervisor.lifecycle import observations as seen
from trainer.supervisor.lifecycle.deadlines import interrupted
from trainer.supervisor.lifecycle.decide import decide
from trainer.supervisor.lifecycle.endings import store_result
from trainer.supervisor.lifecycle.states import Stage, State, Terms
from trainer.threads import Abandoned


@cache
def state_at(step):
    state = b"start"
    for _ in range(step):
        state = hashlib.sha256(state).digest()
    return state


class SimulatedNode:
    def __init__(self, machine, run_began, is_owner):
        self.machine, self.world, self.conditions = machine, machine.world, machine.world.conditions
        self.state = State(
            Terms(self.conditions.limits, self.conditions.checkpoint, run_began, self.world.time, is_owner)
        )
        self.claim, self.is_killed, self.is_stopping, self.is_loaded = None, False, False, False
        machine.attempt = self

    def observe(self, observation):
        if self.machine.is_dead or self.world.time < self.machine.frozen_until:
            return
        self.state, actions = decide(self.state, observation, self.world.time)
        for action in actions:
            self.act(action)

    def wait(self, seconds):
        self.machine.wait(seconds)
        self.check()

    def check(self, _=0):
        if self.state.stage == Stage.ENDED:
            raise Abandoned

    def background(self, work, on_error=None):
        def run():
            try:
                work()
            except Abandoned:
                pass
            except (JobError, Settled, Closed) as cause:
                (on_error or self.report)(cause)

        self.world.spawn(run)

    def report(self, cause):
        self.observe(seen.meaning_of(cause))

    def repeat(self, work):
        """Like the product's periodic work, it leaves an outage to the heartbeat."""

        def run():
            while self.state.stage != Stage.SUCCEEDED:
                try:
                    work()
                except JobError as error:
                    if error.code != "store_unavailable":
                        self.report(error)
                self.wait(self.conditions.period)

        self.background(run)

    def beat(self, write):
        self.observe(seen.StoreAsked())
        try:
            write()
        except JobError as error:
            self.observe(seen.StoreAnswered(error.message))
        else:
            self.observe(seen.StoreAnswered())

    def run_until(self, goal):
        has_heard_notice = False
        while self.state.stage not in (goal, Stage.ENDED):
            self.machine.wait(self.conditions.period / 5)
            if self.machine.stop_by and not has_heard_notice:
                has_heard_notice = True
                self.observe(seen.StopRequested(interrupted(), self.conditions.limits.grace_seconds))
            self.observe(seen.TimePassed())

    def crash_worker(self):
        if self.state.has_worker and not self.is_killed:
            self.is_killed = True
            self.observe(seen.Faulted(JobError("worker_killed", "The worker died")))


class Owner(SimulatedNode):
    def __init__(self, machine, run_began, start_follower):
        super().__init__(machine, run_began, is_owner=True)
        self._start_follower, self._follower = start_follower, None
        self._start = self._upload = None
        self._is_save_wanted, self._halt_by = False, inf
        self._has_halted = False
        self._step = self._saved_step = 0
        self._files, self._damaged = {}, []
        self._pruner = checkpoints.Pruner(machine.quick_job, self.conditions.checkpoint.keep, self._damaged)
        self._forgiven_at = self._node_moved_at = self.world.time
        self._node = None

    def run(self, me, after):
        """Returns the attempt's ending, or raises what kept it from the claim."""
        self.background(lambda: self._admit(me, after), self._abort)
        self.background(self._restore)
        self.run_until(Stage.SUCCEEDED)
        state, job = self.state, self.machine.job
        cause = state.aborted_by or state.reason
        if state.ending:
            self.world.delivered_at = self.world.time
        elif isinstance(cause, Settled) or self.claim is None:
            raise cause
        else:
            self._check_ending(cause)
        ending = state.ending or self._failure(cause)
        if not self.world.is_down:
            job.end(self.claim.attempt, ending)
        self.run_until(Stage.ENDED)
        return ending

    def _abort(self, cause):
        self.observe(seen.Aborted(cause))

    def _failure(self, error):
        event = None if error.outcome == CRASHED else {"by": self.machine.name}
        return Ending(error.outcome, event, error.to_json(), self.world.time - self.state.terms.began)

    def _check_ending(self, error):
        world, limit, backlog = self.world, self.conditions.limits.store_outage_seconds, self.state.backlog
        world.counts[error.code] += 1
        if self.machine.has_frozen or self.conditions.nodes > 1:
            return
        if error.code == "store_unavailable" and not world.risk:
            down_seconds = sum(max(min(until, world.time) - began, 0) for began, until in world.outages)
            assert down_seconds >= limit - 2 * self.conditions.period, "a short outage ended the attempt"
        is_unhurried = self.machine.stop_by is None and not world.outages and not self.state.aborted_by
        if error.outcome == "cancelled" and is_unhurried and self._has_halted:
            assert backlog.durable_step == self._step, "a cancel lost steps"
            world.counts["cancels that saved"] += 1

    def _admit(self, me, after):
        claim, seq = acquire(self.machine.job, me, after, lambda: (self.check(), self.observe(seen.HolderInDoubt())))
        self.check()
        world, self.claim, self._promised = self.world, claim, self.world.durable
        assert claim.strikes < me.max_attempts
        if self.conditions.conditional:
            assert world.owners.setdefault(claim.number, me.worker) == me.worker, "two owners of one attempt"
        world.counts["attempts"] += 1
        self.observe(seen.Admitted(claim, seq))
        job = self.machine.quick_job
        self.repeat(lambda: self.beat(lambda: job.store.put(job.beat_key(claim.attempt), self._heartbeat())))
        self.repeat(partial(self._poll, ClaimWatch(job, claim)))
        if self.conditions.nodes > 1:
            self._follower, self._node_moved_at = self._start_follower(claim), world.time
            self.repeat(self._poll_follower)

    def _heartbeat(self):
        return Beat({}, self.world.time, self.world.time - self.state.terms.began, 0).encode()

    def _poll(self, watch):
        try:
            watch.check()
        except Settled as settled:
            if self.state.stage not in (Stage.CONCLUDING, Stage.SUCCEEDED):
                self.report(settled)

    def _poll_follower(self):
        asked_at = self.world.time
        if self.state.store_problem:
            self._forgiven_at = asked_at
        try:
            node = read_node(self.machine.quick_job, self.claim.attempt, "follower")
        except NotFound:
            node = None
        if node != self._node:
            self._node, self._node_moved_at = node, self.world.time
        if node and node.error:
            error = JobError(node.error["code"], node.error["message"])
            is_stop = error.code == "interrupted"
            self.observe(
                seen.StopRequested(error, self.conditions.limits.grace_seconds) if is_stop else seen.Faulted(error)
            )
        elif asked_at - max(self._node_moved_at, self._forgiven_at) > PERIODS_TO_TAKEOVER * self.conditions.period:
            self.observe(seen.Faulted(JobError("node_lost", "The follower is silent")))

    def _restore(self):
        held = self._fetch(self.machine.local_copy or (0, state_at(0)))
        while not self.claim:
            self.wait(self.conditions.period / 5)
        check_owner(self.machine.job, self.claim)
        step, state = held = self._fetch(held)
        assert step >= self._promised, "progress was lost"
        self._step = self._saved_step = step
        unstored = self._write_checkpoint(step, state) if step > self._stored_step else None
        self.observe(seen.Restored(step, self._stored_step, unstored))
        self._start = held

    def _fetch(self, held):
        job, path = self.machine.job, self.world.folder / f"{self.machine.name}.restored"
        self._stored_step = next((ref.step for ref in checkpoints.committed(job)), 0)
        if held[0] >= self._stored_step:
            return held
        manifest = checkpoints.restore(job, "print", path, self._on_damage, self.check)
        self._stored_step = manifest.step
        self.machine.local_copy = manifest.step, path.read_bytes()
        return self.machine.local_copy

    def _on_damage(self, ref, problem):
        # Only the late manifest of a replaced attempt can lack its file: a successor pruned the unfinished checkpoint.
        assert problem == "a file is missing" and ref.attempt.number <= self.machine.job.control().number
        assert ref.attempt < max(found.attempt for found in checkpoints.survey(self.machine.job))
        self._damaged.append(ref)

    def act(self, action):
        match action:
            case seen.StartWorker():
                self.background(self._train)
            case seen.KillWorker():
                self.is_killed = True
            case messages.Save():
                self._is_save_wanted = True
            case messages.Stop(wait_seconds):
                self.is_stopping, self._halt_by = True, self.world.time + wait_seconds
            case messages.Warned(code):
                self.world.counts[code] += 1
            case seen.StartUpload(number, item):
                self._upload = number
                self.background(partial(self._store, number, item), partial(self._on_upload_error, number))
            case seen.DropUpload():
                self._upload = None
            case seen.Announce(messages.CheckpointWritten(step)):
                self.world.durable = max(self.world.durable, step)
            case seen.Announce():
                pass
            case seen.KeepLocally(checkpoint):
                self._check_samples_before(checkpoint.step)
                self.machine.local_copy = checkpoint.step, self._files[checkpoint.path]
            case seen.Discard(checkpoint):
                del self._files[checkpoint.path]
            case seen.StoreResult([artifact]):
                ours = Ending("succeeded", {"adapter": artifact["state"], "by": self.machine.name})
                storing = partial(store_result, self.machine.job, self.claim, ours)
                self.background(lambda: self.observe(seen.Concluded(storing())), self._abort)
            case _:
                raise AssertionError(f"An owner cannot do {action}")

    def _work_for(self, seconds):
        """False if a stop could not wait for the end of it."""
        until = self.world.time + seconds
        while self.world.time < min(until, self._halt_by):
            self.wait(min(until - self.world.time, self.conditions.period))
            if self.is_killed:
                raise Abandoned
        return self.world.time >= until

    def _train(self):
        conditions = self.conditions
        self._work_for(conditions.start_seconds)
        while not self._start or (self._follower and not self._follower.is_loaded):
            self._work_for(conditions.period / 5)
        _, state = self._start
        self.observe(messages.Started(self._step, conditions.nodes))
        while True:
            if conditions.sample_steps and self._step % conditions.sample_steps == 0:
                self._save(state)
                self.observe(messages.Sampled(self._step, "prompt", path="sample"))
            if self._step == conditions.steps or self.is_stopping or not self._work_for(conditions.step_seconds):
                break
            if self._follower and not self._follower.can_step:  # the ranks wait for one another
                self.is_stopping = self.is_stopping or self._follower.is_stopping
                continue
            self._step, state = self._step + 1, hashlib.sha256(state).digest()
            self.observe(messages.Stepped(self._step, 0, 0, 0, conditions.step_seconds, [], 1, False))
            is_scheduled = conditions.checkpoint.every_steps and self._step % conditions.checkpoint.every_steps == 0
            if is_scheduled or self._is_save_wanted:
                self._save(state, bool(is_scheduled))
        self._save(state)
        self._has_halted = self._step < conditions.steps
        self.observe(messages.Halted() if self._has_halted else messages.Exported([state.hex()]))

    def _save(self, state, is_scheduled=False):
        if self._step > self._saved_step:
            self._saved_step, self._is_save_wanted = self._step, False
            self.observe(self._write_checkpoint(self._step, state, is_scheduled))

    def _write_checkpoint(self, step, state, is_scheduled=False):
        self._files[str(step)] = state
        sha256 = hashlib.sha256(state).hexdigest()
        return messages.CheckpointWritten(step, str(step), sha256, self.conditions.checkpoint_bytes, 0.0, is_scheduled)

    def _check_samples_before(self, step):
        """A resume from this step would not make them again."""
        earlier = range(0, step, self.conditions.sample_steps) if self.conditions.sample_steps else ()
        stored = {int(key.split("/")[-1]) for key in self.world.objects if "/samples/" in key} if earlier else set()
        assert stored >= set(earlier), "a checkpoint has overtaken a sample"

    def _store(self, number, item):
        job, size, files = self.machine.job, self.conditions.checkpoint_bytes, []

        def on_bytes(count):
            self.check()
            if self._upload != number:
                raise Abandoned
            self.observe(seen.UploadMoved(number, count))

        on_bytes(0)
        match item:
            case messages.CheckpointWritten(step):
                self._check_samples_before(step)
                (path := self.world.folder / f"{self.machine.name}.{number % 8}").write_bytes(self._files[item.path])
                self._pruner.expect(checkpoints.Ref(step, self.claim.attempt))
                checkpoints.commit(job, self.claim.attempt, Manifest(step, "print", item.sha256, size), path, on_bytes)
                if not is_still_highest(job, self.claim):
                    check_superseded(job.control(), self.claim)
            case messages.Sampled(step):
                self.machine.move(size // 20 + 1, on_bytes)
                job.store.put(job.key("samples", self.claim.attempt, step), b"")
            case messages.Exported([state]):
                self.machine.move(size // 3 + 1, on_bytes)
                files = [{"state": state}]
        self.observe(seen.Uploaded(number, files))
        if isinstance(item, messages.CheckpointWritten):
            self.machine.linger()
            self._pruner.prune(checkpoints.Ref(item.step, self.claim.attempt))

    def _on_upload_error(self, number, error):
        self.observe(seen.Aborted(error) if error.outcome == "busy" else seen.UploadFailed(number, error))


class Follower(SimulatedNode):
    def __init__(self, machine, claim):
        super().__init__(machine, machine.world.time, is_owner=False)
        self.claim, self._trouble, self._beats = claim, None, 0
        self._owners_beat, self._owner_moved_at = None, self.world.time

    @property
    def can_step(self):
        machine = self.machine
        is_running = not (machine.is_dead or self.world.time < machine.frozen_until)
        return is_running and not (self.is_killed or self.is_stopping or self.state.stage == Stage.ENDED)

    def run(self):
        self.observe(seen.Admitted(self.claim))
        self.repeat(lambda: self.beat(self._write_beat))
        self.repeat(self._poll)
        self.run_until(Stage.ENDED)
        self.world.counts["followers that ended with the owner" if self.state.ending else "followers left alone"] += 1

    def act(self, action):
        match action:
            case seen.StartWorker():
                self.background(self._load)
            case messages.Stop():
                self.is_stopping = True
            case messages.Warned():
                pass
            case seen.ReportToOwner(error):
                self._trouble = error.to_json()
            case _:
                raise AssertionError(f"A follower cannot do {action}")

    def _load(self):
        self.wait(self.conditions.start_seconds)
        self.is_loaded = True
        self.observe(messages.Started(0, self.conditions.nodes))

    def _write_beat(self):
        self._beats += 1
        node = Node("follower", self.machine.name, self._beats, error=self._trouble)
        write_node(self.machine.quick_job, self.claim.attempt, node)

    def _poll(self):
        job, asked_at = self.machine.quick_job, self.world.time
        if self.state.store_problem:
            self._owner_moved_at = asked_at
        beat, control = job.beat(self.claim.attempt), job.control()
        if beat != self._owners_beat:
            self._owners_beat, self._owner_moved_at = beat, self.world.time
        ending = control.result() or control.ending(self.claim)
        is_lost = asked_at - self._owner_moved_at > PERIODS_TO_TAKEOVER * self.conditions.period
        if ending or is_lost or control.number > self.claim.number:
            self.observe(seen.Concluded(ending))
