"""One invocation: find the job, then run attempts until there is an outcome."""

import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TypeVar

from trainer.clock import SYSTEM
from trainer.contracts.events import JobEnded
from trainer.errors import JobError, as_job_error
from trainer.events import Event
from trainer.host.identity import this_process, worker_id
from trainer.host.quantised_cache import size_limit
from trainer.host.scratch import job_folder, run_folder
from trainer.job.claim import Candidate, Closed, Settled, withdraw_cancel
from trainer.job.history import write_chunk
from trainer.job.index import update_index
from trainer.job.layout import Job, verdict_name
from trainer.job.records import Claim, Ending
from trainer.recipe.paths import with_values
from trainer.recipe.schema import Recipe
from trainer.sources.guard import Guard
from trainer.store import open_store
from trainer.store.retrying import RetryingStore
from trainer.supervisor.launcher import Launcher
from trainer.supervisor.lifecycle.attempt import Attempt
from trainer.supervisor.lifecycle.deadlines import due_to_stop, interrupted
from trainer.supervisor.lifecycle.invocation import Invocation
from trainer.supervisor.lifecycle.supervision import LOOK_SECONDS
from trainer.supervisor.monitor.heartbeat import queued_heartbeat
from trainer.supervisor.nodes.follower import Follower
from trainer.supervisor.nodes.leader import GATHER_SECONDS, incomplete, meeting_place
from trainer.supervisor.notify.event_log import EventLog, Sink
from trainer.supervisor.notify.pending_deliveries import PendingDeliveries
from trainer.supervisor.notify.trackers import Trackers, check_trackers
from trainer.supervisor.processes.ranks import count_processes
from trainer.supervisor.transfer.job_identity import JobIdentity
from trainer.supervisor.transfer.outputs import check_hub, check_output, deliver
from trainer.supervisor.transfer.stored_inputs import Received
from trainer.threads import AbandonableClock, Abandoned, best_effort, finishes_within, in_background, log_failure, spawn

T = TypeVar("T")

FIRST_CONTACT_SECONDS = 10.0  # a wrong address should not take a whole outage to report
WEBHOOK_SECONDS, HURRIED_WEBHOOK_SECONDS = 20.0, 4.0
TRACKER_SECONDS = 60.0
INDEX_SECONDS, HURRIED_INDEX_SECONDS = 5.0, 1.0

log = logging.getLogger(__name__)


def close_job(job: Job, event_log: EventLog, closed: Closed) -> Ending:
    """Store an outcome that needed no attempt: a spent budget, or the cancelling of a job that is not running."""
    error = closed.error
    event_log.route([], closed.number, closed.seq)
    event = event_log.stamp(JobEnded(error.outcome, error.to_json()))
    ours = Ending(error.outcome, event, error.to_json(), seq=event_log.seq)
    ending = Ending.decode(job.settle(verdict_name(closed.number, error.outcome), ours.encode()))
    if ending.event == event:
        write_chunk(job, f"{closed.number:06d}-verdict", [event])
    return ending


def check_setup(recipe: Recipe, output: bool = True) -> None:
    """What would otherwise be found missing only once the GPU has been paid for."""
    if recipe.output and output:
        check_output(Path(recipe.output))
    check_trackers(recipe.tracking)
    check_hub(recipe.hub)
    if recipe.train.quantize:
        size_limit()


def _index(job: Job, recipe: Recipe | None = None) -> None:
    """The attempt reports an outage itself, and a job that the index lacks is still listed."""
    try:
        update_index(job, recipe)
    except JobError as error:
        if error.code != "store_unavailable":
            raise
        log.debug("Job %s is not indexed: %s", job.id, error.message)


def _holder_to_follow(job: Job, after: Claim | None, takeover: bool) -> Claim | None:
    control = job.control()
    holder = control.claim()
    is_new = holder and (holder.number > after.number if after else not takeover)
    return holder if is_new and not control.outcome(holder) else None


class Run:
    """One call of `run_job`, from the recipe to the delivered outcome."""

    def __init__(
        self,
        stop: threading.Event,
        listener: Sink,
        takeover: bool = False,
        force: bool = False,
        guard: Guard | None = None,
        launcher: Launcher | None = None,
        received: Received | None = None,
    ) -> None:
        self._guard, self._launcher, self._received = guard, launcher or Launcher(), received
        self._owned: Invocation | None = None  # once an attempt has claimed the job
        self._stop, self._takeover, self._force = stop, takeover, force
        self._event_log, self._clock, self._began = EventLog(listener), AbandonableClock(), SYSTEM.now()
        self._cleanup = ExitStack()  # runs after the outcome has been delivered
        self.output: Path | None = None  # where the finished files were copied
        self._recipe: Recipe | None = None
        self._deliveries: PendingDeliveries | None = None
        self._trackers: Trackers | None = None
        self._adapter_folder: Path | None = None  # if this run made the adapter
        self._unsent: Event | None = None  # an earlier run's outcome, which the webhook has not taken
        self._progressed_at = self._began
        self._is_follower = False  # another node owned the last attempt, and tells the webhook and the Hub
        self._is_outcome_news = True  # to the webhook

    def execute(self, find_recipe: Callable[[], Recipe], job_id: str | None = None) -> Event:
        """Returns the outcome, which the listener has heard last. `job_id` is given when that is all the caller had."""
        self._event_log.job_id = job_id
        with self._cleanup:
            self._cleanup.callback(self._clock.over.set)
            try:
                event = self._reach_outcome(find_recipe, by_id=job_id is not None)
            except Exception as cause:
                error = as_job_error(cause)
                if error.code == "internal_error" and error is not cause:
                    log_failure("The supervisor", cause)
                elif error.code == "job_conflict":
                    self._is_outcome_news = False
                event = self._event_log.stamp(JobEnded(error.final_outcome, error.to_json()))
            self._close_trackers(0)
            self._event_log.close(event)
            if self._deliveries:
                is_owed = self._is_outcome_news and not self._is_follower and event["type"] != "job.busy"
                seconds = HURRIED_WEBHOOK_SECONDS if event["type"] == "job.suspended" else WEBHOOK_SECONDS
                self._deliveries.close(event if is_owed else None, seconds)
        if run := self._owned:  # now that the last checkpoint is stored
            seconds = HURRIED_INDEX_SECONDS if event["type"] == "job.suspended" else INDEX_SECONDS
            best_effort("Indexing the job", partial(_index, run.quick_job, run.recipe), seconds)
        return event

    def _reach_outcome(self, find_recipe: Callable[[], Recipe], by_id: bool) -> Event:
        self._recipe = recipe = self._wait(find_recipe)
        self._event_log.job_id, self._event_log.labels = recipe.job_id, recipe.labels
        if url := recipe.webhook.url:
            warn = self._event_log.warn
            self._deliveries = PendingDeliveries(url, self._guard, warn, recipe.store, recipe.webhook.events)
        folder = self._cleanup.enter_context(run_folder())
        run = self._wait(lambda: self._open(recipe, folder, by_id), "download")
        if any(place for _, place in recipe.tracking):
            self._trackers = Trackers(run)

        earlier = self._wait(lambda: self._earlier_outcome(run.job))
        was_sent = self._unsent is None
        ending = self._run_attempts(run)
        assert ending.event
        if self._deliveries:
            self._deliveries.attach(run.quick_job)
        self._is_outcome_news = ending.event != earlier or not was_sent
        self._close_trackers(HURRIED_WEBHOOK_SECONDS if ending.outcome == "suspended" else TRACKER_SECONDS)
        if ending.outcome == "succeeded":
            wanted = with_values(recipe, {"hub.repo": None}) if self._is_follower else recipe
            warnings = set()
            for code, message in deliver(
                wanted, run.job.store, ending.event["data"]["artifacts"], self._adapter_folder
            ):
                self._event_log.warn(code, message)
                warnings.add(code)
            if recipe.output and "output_failed" not in warnings:
                self.output = Path(recipe.output)
        return ending.event

    def _open(self, recipe: Recipe, folder: Path, by_id: bool) -> Invocation:
        plain = open_store(recipe.store)
        outage = recipe.limits.store_outage_seconds
        store = RetryingStore(plain, min(FIRST_CONTACT_SECONDS, outage), self._clock)
        store.probe()
        store.seconds = outage
        check_setup(recipe, output=not by_id)
        job_identity = JobIdentity(recipe, store, folder, by_id, self._guard, self._received)
        self._event_log.job_id = job_id = job_identity.identify(self._note_progress)
        job = Job(store, job_id, self._clock)
        if self._force:
            withdraw_cancel(job)
        shared = (self._event_log, folder, self._stop, self._began, self._launcher)
        return Invocation(
            recipe, job, Job(plain, job_id), job_identity, *shared, count_processes(recipe, self._launcher)
        )

    def _earlier_outcome(self, job: Job) -> Event | None:
        control = job.control()
        ending = control.outcome(control.claim())
        event = ending.event if ending and ending.outcome != "busy" else None
        if event and self._deliveries and self._deliveries.is_owed(control, event):
            self._unsent = event
        return event

    def _run_attempts(self, run: Invocation) -> Ending:
        limits = run.recipe.limits
        me = Candidate(
            worker=worker_id(),
            process=this_process(),
            heartbeat_seconds=run.recipe.heartbeat.every_seconds,
            max_attempts=limits.max_attempts,
            total_seconds=limits.total_seconds,
            takeover=self._takeover,
            retry_failed=self._force or run.job_identity.by_id or run.job_identity.is_corrected,
            outage_seconds=limits.store_outage_seconds,
            folder=str(job_folder(run.job.store.location, run.job.id)),
        )
        claim, began = None, self._began
        attempt = self._run_attempt if run.recipe.train.nodes == 1 else self._run_as_node
        while True:
            ending, claim = attempt(run, me, claim, began)
            self._event_log.route([])
            if ending.event:
                return ending
            began = SYSTEM.now()

    def _run_as_node(
        self, run: Invocation, me: Candidate, after: Claim | None, began: float
    ) -> tuple[Ending, Claim | None]:
        """Every node runs this. The one that claims an attempt owns it, and the others follow."""
        since, train = SYSTEM.now(), run.recipe.train
        while True:
            if holder := self._wait(partial(_holder_to_follow, run.job, after, me.takeover)):
                self._is_follower, self._unsent = True, None
                if ending := Follower(run, holder).follow():
                    return ending, holder
                after = holder
                began = since = SYSTEM.now()
            self._is_follower = False
            may_own = self._wait(partial(meeting_place, train.rendezvous)) is not None
            try:
                return self._run_attempt(run, replace(me, may_own=may_own), after, began)
            except JobError as error:
                if error.outcome != "busy":
                    raise
            if after and self._wait(run.job.control).number > after.number:
                after = None
            if SYSTEM.now() - since > run.recipe.limits.gang_seconds:
                raise incomplete(run.recipe, f"no node joined at {train.rendezvous}, which is not this machine")
            self._clock.sleep(GATHER_SECONDS)

    def _run_attempt(
        self, run: Invocation, me: Candidate, after: Claim | None, began: float
    ) -> tuple[Ending, Claim | None]:
        self._check_stop()
        with ExitStack() as closing:
            attempt = Attempt(run, began, lambda: self._open_sinks(run))
            closing.callback(attempt.close)
            try:
                ending = attempt.run(me, after)
            except Settled as settled:
                return settled.ending, after
            except Closed as closed:
                ending = self._wait(partial(close_job, run.job, self._event_log, closed))
                best_effort("Indexing the job", partial(_index, run.quick_job), INDEX_SECONDS)
                return ending, after
            if ending.outcome == "succeeded":  # the user has the outcome while the last checkpoint is on its way
                self._adapter_folder = attempt.adapter_folder
                closing.callback(in_background("Finishing the job", attempt.finish).result)
                self._cleanup.enter_context(closing.pop_all())
        return ending, attempt.claim

    def _open_sinks(self, run: Invocation) -> list[Sink]:
        self._owned = run
        in_background("Indexing the job", partial(_index, run.quick_job, run.recipe))
        sinks: list[Sink] = [self._trackers.send] if self._trackers else []
        if self._deliveries:
            self._deliveries.attach(run.quick_job)
            sinks.append(self._deliveries.send)
            if self._unsent:
                self._deliveries.send(self._unsent)
                self._unsent = None
        return sinks

    def _close_trackers(self, seconds: float) -> None:
        trackers, self._trackers = self._trackers, None
        if trackers and (problem := trackers.close(seconds)) and seconds:
            self._event_log.warn("tracker_failed", f"The trackers lack figures: {problem}")

    def _note_progress(self, _: int) -> None:
        if self._clock.over.is_set():
            raise Abandoned
        self._progressed_at = SYSTEM.now()

    def _check_stop(self) -> None:
        if self._stop.is_set():
            raise interrupted()
        if self._recipe and (request := due_to_stop(self._recipe.limits, SYSTEM.now() - self._began, 0)):
            raise request.reason

    def _wait(self, work: Callable[[], T], phase: str | None = None) -> T:
        """Does work outside an attempt so that a stop can end it. In a named phase the listener hears heartbeats."""
        task: Future[T] = spawn(work)
        since = beaten_at = SYSTEM.now()
        while not finishes_within(task, LOOK_SECONDS):
            now = SYSTEM.now()
            if now - since > 1:  # a store request that is nearly through is worth finishing
                self._check_stop()
            if phase and self._recipe and now - beaten_at >= max(self._recipe.heartbeat.every_seconds, 1):
                beaten_at = now
                self._event_log.emit(queued_heartbeat(phase, now - self._progressed_at))
        return task.result()
