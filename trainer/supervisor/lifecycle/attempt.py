"""One attempt, on the node that owns it: what `decide` hears and orders there, and how its end is recorded."""

import logging
import shutil
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import asdict
from pathlib import Path
from typing import Any, assert_never

from trainer.clock import SYSTEM
from trainer.contracts import events
from trainer.contracts.messages import Benchmarked, Exported, Sampled, Started, Stepped, Validated, Warned
from trainer.errors import CRASHED, JobError, as_job_error
from trainer.host.scratch import job_folder
from trainer.job import local_endings
from trainer.job.claim import Candidate, Settled, acquire
from trainer.job.records import Beat, Claim, Ending
from trainer.supervisor.lifecycle import announcements
from trainer.supervisor.lifecycle import observations as seen
from trainer.supervisor.lifecycle.decide import AT_WORK
from trainer.supervisor.lifecycle.endings import FinalFigures, error_for_ending, log_key, store_result
from trainer.supervisor.lifecycle.invocation import Invocation
from trainer.supervisor.lifecycle.preparation import Preparation, benchmark_command
from trainer.supervisor.lifecycle.states import Stage
from trainer.supervisor.lifecycle.supervision import Supervision
from trainer.supervisor.monitor.heartbeat import HeartbeatWriter, queued_heartbeat
from trainer.supervisor.nodes.leader import Gang, NodeError
from trainer.supervisor.notify.event_log import Sink
from trainer.supervisor.processes.process import WorkerProcess
from trainer.supervisor.processes.ranks import Ranks, Workers
from trainer.supervisor.transfer.uploads import Uploads
from trainer.threads import best_effort, in_background, log_failure

RECORD_SECONDS = 5.0  # for the attempt's ending to reach the store
CHORE_SECONDS = 1.0  # for the ledger and the last pruning
TIDY_SECONDS = 60.0
_CASTING_DOUBT = ("stalled", "device_error")  # on the host, which then gets a full benchmark

log = logging.getLogger(__name__)


class Attempt(Supervision):
    """Call `run`; after a success, `finish`; and always `close`."""

    claim: Claim | None = None
    adapter_folder: Path | None = None  # where the finished files are until `close`
    _exported: Exported | None = None

    def __init__(self, run: Invocation, began: float, open_sinks: Callable[[], list[Sink]]) -> None:
        """`open_sinks` is called once the job is claimed, and gives those who then hear the events."""
        super().__init__(run, began, is_owner=True)
        self._open_sinks, self._gang = open_sinks, Gang(run, self._inbox)
        self._preparation = Preparation(run, self._inbox, self._folder, self._gate, self._room, self._gang)
        self._early_warnings: list[Warned] = []  # from before the claim
        self._chores: list[Future[None]] = []
        self._beaten_at, self._beaten_phase = SYSTEM.now(), ""
        self._has_judged_network = False

    def run(self, me: Candidate, after: Claim | None) -> Ending:
        """Claims the job, and returns how the attempt ended. Raises what kept it from the claim."""

        def claim_job() -> None:
            admission = acquire(self._run.job, me, after, lambda: self._inbox.post(seen.HolderInDoubt()))
            self._inbox.post(seen.Admitted(*admission))

        self._run.launcher.await_keeper(self._run.recipe, self._run.stop)  # now, while no heartbeat is due
        self._inbox.background("Claiming the job", claim_job, self._inbox.abort)
        self._preparation.begin_restoring()
        self._run_until(Stage.SUCCEEDED)
        cause = self._state.aborted_by or self._state.reason
        if self.claim is None:
            assert cause
            raise cause
        return self._end(self.claim, cause)

    def finish(self) -> None:
        """Stores the last checkpoint of a job that this attempt has completed, and removes the others."""
        if self._state.ending is None:  # the result is another attempt's
            return
        if self._state.backlog.upload:
            log.info("The adapter is stored. The last checkpoint, from which the job can be extended, follows it.")
        self._run_until(Stage.ENDED)
        if cause := self._state.aborted_by:
            log_failure("Storing the last checkpoint", cause)
        elif not (self._state.backlog.upload or self._state.backlog.is_closed):
            seconds = RECORD_SECONDS if self._run.stop.is_set() else TIDY_SECONDS
            best_effort("Removing old checkpoints", self._uploads.tidy_finished_job, seconds)
        shutil.rmtree(job_folder(self._run.job.store.location, self._run.job.id), ignore_errors=True)

    def _prepare(self, worker: Workers) -> None:
        self._preparation.lead(worker)

    def _note(self, observation: seen.Observation) -> None:
        if self._state.stage not in AT_WORK:
            return
        emit = self._run.event_log.emit
        match observation:
            case seen.Admitted(claim, seq):
                self._take_charge(claim, seq)
            case Started():
                self._note_start(observation)
            case Stepped():
                self._note_step(observation)
            case Benchmarked() if self._state.stage == Stage.TRAINING:
                self._note_benchmark(observation)
            case Validated(step, loss, metrics):
                emit(events.JobValidation(step, loss, metrics))
            case Sampled(step, prompt, text, path=None):
                emit(events.JobSample(step, prompt, {}, text))
            case Exported(files):
                self.adapter_folder, self._exported = Path(files[0]).parent, observation

    def _perform(self, action: seen.OwnerAction | seen.ReportToOwner | Warned) -> None:
        match action:
            case Warned():
                if self.claim:
                    self._run.event_log.warn(action.code, action.message)
                else:
                    self._early_warnings.append(action)
            case seen.StartUpload(number, item):
                self._uploads.start(number, item)
            case seen.DropUpload():
                self._uploads.drop()
            case seen.Announce():
                if (news := announcements.stored(action)) and not self._heartbeat.expects_result:
                    self._run.event_log.emit(news)
            case seen.KeepLocally(checkpoint):
                self._preparation.restorer.keep(checkpoint.step, checkpoint.sha256, Path(checkpoint.path))
            case seen.Discard(checkpoint):
                Path(checkpoint.path).unlink(missing_ok=True)
            case seen.StoreResult(artifacts):
                self._store_result(artifacts)
            case seen.ReportToOwner():
                raise AssertionError("The owner reports to nobody")
            case _:
                assert_never(action)

    def _keep_time(self, now: float) -> None:
        period, silence = self._run.recipe.heartbeat.every_seconds, now - self._beaten_at
        if self._state.stage == Stage.WAITING:
            if silence >= max(period, 1):
                self._beaten_at = now
                self._run.event_log.emit(queued_heartbeat("wait", now - self._state.terms.began))
        elif self._state.stage != Stage.SUCCEEDED:
            if self._is_store_in_doubt(now):
                self._gang.discount_silence()
            # A new phase is announced early, but not so often that short phases flood the store.
            if not self._beaten_phase or silence >= period or (self._beaten_phase != self._phase and silence > 1):
                self._beat()
            self._judge_network()

    def _is_waiting_for_others(self) -> bool:
        return isinstance(self._worker, Ranks) and self._worker.all_waiting and self._gang.is_working

    def _declare_stall(self, error: JobError) -> None:
        assert self.claim
        job, status = self._run.job, self._beat(is_stalled=True)
        uri = job.store.uri(log_key(job, self.claim, error.code))
        self._run.event_log.emit(events.JobStalled(status, error.to_json(), uri))
        self._monitor.watchdog.note_stall(self._state.step)
        super()._declare_stall(error)

    def _take_charge(self, claim: Claim, seq: int) -> None:
        run, self.claim = self._run, claim
        self._heartbeat = HeartbeatWriter(run.quick_job, claim, self._inbox)
        self._uploads = Uploads(run, claim, self._inbox, self._preparation.restorer.damaged)
        run.event_log.route([self._heartbeat.record, *self._open_sinks()], claim.number, seq)
        local_endings.begin(claim)
        if not run.job.store.conditional:
            run.event_log.warn("no_conditional_writes", "The store has no put-if-absent; ties are settled by listing")
        for warning in self._early_warnings:
            self._perform(warning)
        if claim.number > 1:
            self._chores.append(in_background("Removing unfinished uploads", self._uploads.sweep_last_attempt))

    def _note_start(self, started: Started) -> None:
        run, seconds, report = self._run, self._monitor.timer.start_seconds, self._gate.report
        assert self.claim and report and seconds is not None
        total, host = run.frozen.total_steps, asdict(report)
        step, worker = started.step, self.claim.worker
        run.event_log.emit(events.JobStarted(step, total, worker, seconds, host, started.ranks, started.layout))
        self._preparation.restorer.path.unlink(missing_ok=True)
        rate = self._monitor.downloads.mb_per_second
        self._chores += [
            in_background("The ledger", lambda: self._gate.record(start_seconds=seconds, download_mb_per_second=rate)),
            # A `delete` may have removed the shared copy just as this job found it there.
            in_background("Storing the dataset", lambda: run.job_identity.inputs.upload(run.frozen, self._inbox.check)),
        ]

    def _note_step(self, step: Stepped) -> None:
        run, pace, total = self._run, self._monitor.pace, self._run.frozen.total_steps
        assert self.claim
        self._monitor.timer.note_step(step.seconds, redone=step.step <= self.claim.account.get("furthest", 0))
        run.launcher.warm()  # not before, or the spare's imports would hold up the first step
        run.event_log.emit(announcements.progress(step, total, pace.step_seconds or 0))
        if self._gate.wants_benchmark(pace, total - step.step, self._monitor.timer.start_seconds or 0):
            self._request_benchmark()

    def _note_benchmark(self, answer: Benchmarked) -> None:
        try:
            if self._gate.needs_second_look(answer.report):
                self._request_benchmark()
        except JobError as error:
            self._inbox.post(seen.StopRequested(refusal := error))
            self._chores.append(in_background("The ledger", lambda: self._gate.quarantine(refusal)))

    def _request_benchmark(self) -> None:
        assert self._worker
        self._run.launcher.recent_benchmark.forget()
        self._worker.send(benchmark_command(self._run.recipe, self._folder))

    def _judge_network(self) -> None:
        floor, rate = self._run.recipe.host.min_download_mb_per_second, self._monitor.downloads.mb_per_second
        if floor and rate is not None and rate < floor and not self._has_judged_network:
            self._has_judged_network = True
            message = f"host.min_download_mb_per_second is {floor:g}, and this host downloads at {rate:.3g}"
            self._inbox.background("The gate", lambda: self._gate.refuse(JobError("host_below_floor", message)))

    @property
    def _phase(self) -> str:
        return self._monitor.watchdog.phase

    def _status(self, is_stalled: bool = False) -> dict[str, Any]:
        assert self.claim
        return announcements.status(self._run, self.claim, self._state, self._monitor, self._gang.joined, is_stalled)

    def _beat(self, is_stalled: bool = False) -> dict[str, Any]:
        status, event_log, monitor = self._status(is_stalled), self._run.event_log, self._monitor
        self._beaten_at, self._beaten_phase = SYSTEM.now(), self._phase
        if not self._heartbeat.expects_result:  # else the outcome has its number, which is the last
            event_log.emit(events.JobHeartbeat(status))
        self._heartbeat.beat(Beat(status, SYSTEM.wall(), monitor.timer.seconds, event_log.seq, monitor.logbook()))
        self._gang.poll()
        return status

    def _final_figures(self, claim: Claim) -> FinalFigures:
        return FinalFigures(self._run, claim, self._status(), self._monitor.logbook(), self._monitor.timer.seconds)

    def _store_result(self, artifacts: seen.StoredFiles) -> None:
        claim, inbox = self._inbox.wait_for_claim(), self._inbox
        self._heartbeat.expects_result = True
        ours = self._final_figures(claim).success(artifacts, self._exported)
        inbox.background(
            "The result", lambda: inbox.post(seen.Concluded(store_result(self._run.job, claim, ours))), inbox.abort
        )

    def _end(self, claim: Claim, cause: Exception | None) -> Ending:
        is_reachable, ending = self._state.unreachable_since is None, self._state.ending
        self._gang.close()
        if ending and ending.outcome == "succeeded" and not cause:
            self._hand_over_worker()
        self._kill_worker()
        self._heartbeat.close()
        if is_reachable:
            wait(self._chores, CHORE_SECONDS)
        if ending is None:
            assert cause
            self._inbox.close()
            self._uploads.close(CHORE_SECONDS if is_reachable else 0)
            ending = cause.ending if isinstance(cause, Settled) else self._fail(claim, cause)
        if isinstance(cause, Settled) and ending.outcome == "succeeded":  # it is another attempt's
            local_endings.forget(claim)
            return ending
        if ending.event and ending.outcome != "busy" and not isinstance(cause, Settled):  # else the history is theirs
            self._heartbeat.record(ending.event)
        local_endings.keep(claim, ending)
        seconds = RECORD_SECONDS if is_reachable else CHORE_SECONDS
        best_effort("Recording the end", lambda: self._record(claim, ending), seconds)
        return ending

    def _hand_over_worker(self) -> None:
        if isinstance(self._worker, WorkerProcess) and not self._has_killed:
            worker, self._worker = self._worker, None
            self._run.launcher.keep(worker, self._run.recipe)

    def _fail(self, claim: Claim, cause: Exception) -> Ending:
        run, error, is_ours = self._run, as_job_error(cause), not isinstance(cause, NodeError)
        if error.code == "internal_error" and error is not cause:
            log_failure("The supervisor", cause)
        if error.code in _CASTING_DOUBT or error.outcome == "refused":
            run.launcher.recent_benchmark.forget()
        if is_ours and not run.stop.is_set():
            best_effort("The ledger", lambda: self._gate.record_fault(error.code, run.job.id), 2 * CHORE_SECONDS)
        has_trained = self._monitor.timer.start_seconds is not None
        counted = error_for_ending(self._room.explain(error, has_trained), run, claim, has_trained)
        report = self._gate.report if is_ours and counted.outcome == "refused" else None
        return self._final_figures(claim).failure(counted, asdict(report) if report else None)

    def _record(self, claim: Claim, ending: Ending) -> None:
        job = self._run.job
        if ending.error and ending.outcome in (CRASHED, "failed"):
            output = self._worker.log_tail() if self._worker else ""
            job.store.put(log_key(job, claim, ending.error["code"]), output.encode())
        self._heartbeat.flush(job)
        job.end(claim.attempt, ending)
        local_endings.forget(claim)
