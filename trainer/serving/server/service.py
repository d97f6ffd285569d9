"""What the HTTP API can do with jobs, apart from HTTP itself."""

import threading
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, TypeVar

from cachetools import LRUCache, TTLCache

from trainer.api import complete_cancel
from trainer.errors import JobError
from trainer.events import Event
from trainer.host.nvml import device_environments
from trainer.job.claim import request_cancel
from trainer.job.details import aged_by, fields_of, full_status, status_given
from trainer.job.history import History
from trainer.job.layout import Job
from trainer.job.links import LINK_SECONDS
from trainer.job.listing import Query, Row, count_jobs, find_jobs
from trainer.job.queue import MAX_QUEUED
from trainer.job.removal import delete_jobs
from trainer.job.status import JobStatus
from trainer.job.summary import LARGE_STORE, Summary, read_summary
from trainer.serving.payload import Body, Terms, make_ticket
from trainer.serving.replies import with_links
from trainer.serving.server.admission import Admission
from trainer.serving.server.dispatcher import Dispatcher
from trainer.store import open_store
from trainer.supervisor.lifecycle.run import WEBHOOK_SECONDS
from trainer.threads import finishes_within, in_background, spawn

T = TypeVar("T")

REMEMBERED_JOBS = 10_000
FRESH_SECONDS = 1.0
CANCEL_SECONDS = 1.0  # RunPod's client waits three
TIDYING_SECONDS = 30.0  # for which a delete waits for a job that has its outcome to leave its device
COUNT_SECONDS = 30.0  # for which the counts of a large store are kept


class _Success(NamedTuple):
    """The status of a job that has succeeded, and the summary that the job had then."""

    status: JobStatus
    summary: Summary | None


class Service:
    """While the store is down it answers from memory what it can, and refuses the rest at once."""

    def __init__(self, terms: Terms, max_queued: int = MAX_QUEUED) -> None:
        self.terms, self.store = terms, open_store(terms.store)
        self.store.probe()
        self.dispatcher = Dispatcher(self.store, terms, device_environments(), self._forget)
        self._queue, self._admission = self.dispatcher.queue, Admission(self.dispatcher, terms.guard, max_queued)
        self._lock, self._counting = threading.Lock(), threading.Lock()
        self._counts: dict[str, int] = {}
        self._counts_until = 0.0
        self._finished: TTLCache[str, _Success] = TTLCache(REMEMBERED_JOBS, LINK_SECONDS / 24)
        self._recent: TTLCache[str, JobStatus] = TTLCache(REMEMBERED_JOBS, FRESH_SECONDS)
        self._streams: LRUCache[str, tuple[threading.Lock, History]] = LRUCache(REMEMBERED_JOBS)

    def with_store(self, work: Callable[[], T]) -> T:
        """Raises as soon as the store is known to be down, where a request to it may hang for half a minute."""
        self._queue.check_store()
        task = spawn(work)
        while not finishes_within(task, 0.25):
            self._queue.check_store()
        return task.result()

    def submit(self, body: Body) -> JobStatus:
        """The job is in the store when this returns. One that is already there is not queued again."""
        return self.with_store(partial(self._submit, body))

    def remembered(self, job_id: str) -> JobStatus | None:
        """The status, if it is known without asking the store."""
        running = self.dispatcher.running.get(job_id)
        if running and running.before and not running.is_replaced and running.status.state != "succeeded":
            return with_links(running.shown, self.store)
        with self._lock:
            return self._recent.get(job_id)

    def status(self, job_id: str) -> JobStatus:
        job = Job(self.store, job_id)
        try:
            return self.remembered(job_id) or self.with_store(partial(self._read, job))
        except JobError as error:
            if error.code == "store_unavailable" and (status := self._last_known(job_id)):
                return status
            raise

    def find(self, query: Query) -> list[Row]:
        """A job that runs here is shown as `status` shows it."""

        def freshened(row: Row) -> Row:
            if row["job_id"] not in self.dispatcher.running or not (status := self.remembered(row["job_id"])):
                return row
            fresh = {name: value for name, value in status.to_json().items() if name != "snapshots"}
            return fresh | {"cursor": row["cursor"]} if query.admits(fresh) else row

        return list(map(freshened, self.with_store(partial(find_jobs, self.store, query, self.dispatcher.positions))))

    def counts(self) -> dict[str, int]:
        with self._counting:
            if time.monotonic() >= self._counts_until:
                self._counts = self.with_store(partial(count_jobs, self.store, is_served=True))
                if sum(self._counts.values()) >= LARGE_STORE:
                    self._counts_until = time.monotonic() + COUNT_SECONDS
            return self._counts

    def delete(self, job_id: str) -> dict[str, Any]:
        return self.with_store(partial(self._delete, Job(self.store, job_id)))

    def cancel(self, job_id: str) -> JobStatus:
        """Says `cancelled` only once the request is stored. A running job then saves, and is `running` until it has."""
        return self.with_store(partial(self._cancel, Job(self.store, job_id)))

    def retry(self, job_id: str) -> JobStatus:
        """Lifts a cancel, and gives a job whose attempts are spent one more."""
        return self.with_store(partial(self._retry, Job(self.store, job_id)))

    def unread_events(self, job_id: str) -> list[Event]:
        """As on RunPod, each event goes to whoever asks first."""
        with self._lock:
            lock, history = self._streams.setdefault(job_id, (threading.Lock(), History(Job(self.store, job_id))))
        with lock:
            return self.read_events(history) or []

    def read_events(self, history: History) -> list[Event] | None:
        """None while the store is down. What was read before it broke off is returned, since that counts as read."""
        events: list[Event] = []
        try:
            self._queue.check_store()
            events.extend(history.unread())
        except JobError as error:
            if error.code != "store_unavailable":
                raise
            return events or None
        return events

    def _submit(self, body: Body) -> JobStatus:
        ticket = make_ticket(body, self.terms, store=self.store)
        job = Job(self.store, ticket.job_id)
        if not (summary := self._admission.submit(job, ticket)):
            return self._afresh(job)
        self._forget(job.id)
        place = {"queue_position": self.dispatcher.positions().get(job.id, 1), "snapshots": []}
        details = {"loss": None, "cost": None, **fields_of(summary), **place}
        return JobStatus(job.id, "queued", step=0, durable_step=0, attempt=0, details=details)

    def _cancel(self, job: Job) -> JobStatus:
        if (status := self._unplaced(job)).is_final:
            return status
        request_cancel(job)
        if running := self.dispatcher.running.get(job.id):
            running.is_cancelling = True
        complete = partial(self._complete_cancel, job, WEBHOOK_SECONDS if status.state == "running" else 0)
        # It waits out an owner that may be dead, which can take three heartbeats. If this server dies meanwhile, the
        # ticket is still there, and running it stores the outcome.
        finishes_within(in_background(f"Cancelling job {job.id}", complete), CANCEL_SECONDS)
        status = self._unplaced(job)
        return status if status.is_final else replace(status, state="cancelled", health=None)

    def _complete_cancel(self, job: Job, webhook_wait_seconds: float) -> None:
        with self._admission.locks[job.id], self._queue.locks[job.id]:  # a retry or a delete comes after this
            complete_cancel(job, self.terms.guard, webhook_wait_seconds)
            self._queue.reread(job.id)
        self.dispatcher.redelivery.notice()
        self._forget(job.id)

    def _retry(self, job: Job) -> JobStatus:
        with self._admission.locks[job.id]:
            self._admission.retry(job, self._afresh(job))
        return self._afresh(job)

    def _delete(self, job: Job) -> dict[str, Any]:
        if (running := self.dispatcher.running.get(job.id)) and self._afresh(job).is_final:
            running.done.wait(TIDYING_SECONDS)
        with self._admission.locks[job.id]:
            if job.id in self._queue and self._afresh(job).state == "cancelled":  # by a server that then died
                self._complete_cancel(job, 0)
            try:
                return delete_jobs(self.store, [job.id])
            finally:
                self._forget(job.id)
                with self._lock:
                    self._streams.pop(job.id, None)

    def _read(self, job: Job) -> JobStatus:
        """A success that is known costs one request: only a deletion changes it, and that begins with the summary."""
        summary = read_summary(job)
        with self._lock:
            known = self._finished.get(job.id)
        if known and summary and summary.row and summary == known.summary:
            return aged_by(summary, job, known.status)
        try:
            status = with_links(status_given(job, summary, self.dispatcher.positions), self.store)
        except JobError as error:
            if error.code == "job_unknown":
                self._forget(job.id)
            raise
        with self._lock:
            self._finished.pop(job.id, None)
            if status.is_active:  # one that has ended may be deleted at any moment
                self._recent[job.id] = status
            if status.state == "succeeded":
                self._finished[job.id] = _Success(status, summary)
        return status

    def _last_known(self, job_id: str) -> JobStatus | None:
        if (running := self.dispatcher.running.get(job_id)) and not running.is_replaced:
            return with_links(running.shown, self.store)
        if job_id in self._queue:
            return JobStatus(job_id, "queued", details={"store_unreachable_seconds": round(self._queue.outage_seconds)})
        with self._lock:
            known = self._finished.get(job_id)
        return known.status if known else None

    def _afresh(self, job: Job) -> JobStatus:
        self._forget(job.id)
        return self.remembered(job.id) or self._read(job)

    def _unplaced(self, job: Job) -> JobStatus:
        """`_afresh` without the place in the queue, for which a server that has just started lists the whole queue."""
        self._forget(job.id)
        return self.remembered(job.id) or with_links(full_status(job, dict), self.store)

    def _forget(self, job_id: str) -> None:
        with self._lock:
            self._finished.pop(job_id, None)
            self._recent.pop(job_id, None)
