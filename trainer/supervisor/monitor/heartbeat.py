"""An attempt's periodic traffic: its heartbeat and events go out, and news of a cancel or a successor comes in."""

import json
import logging
from collections.abc import Callable
from contextlib import suppress

from trainer.contracts.events import JobHeartbeat
from trainer.errors import JobError
from trainer.events import Event
from trainer.files import replacing
from trainer.host.identity import worker_id
from trainer.host.scratch import heartbeat_file
from trainer.job.claim import ClaimWatch, Settled
from trainer.job.history import UnstoredEvents
from trainer.job.layout import Job
from trainer.job.records import Beat, Claim
from trainer.job.status import FIELDS
from trainer.supervisor.lifecycle.inbox import Inbox
from trainer.supervisor.lifecycle.observations import StoreAnswered, StoreAsked
from trainer.threads import Repeater

_STORE_FAULTS = ("store_unavailable", "store_invalid", "store_full")

log = logging.getLogger(__name__)


def queued_heartbeat(phase: str, seconds_since_progress: float) -> JobHeartbeat:
    """What the listener hears while the job is not yet this process's own."""
    status = {"state": "queued", "phase": phase, "step": 0, "durable_step": 0, "worker": worker_id()}
    times = {"seconds_since_progress": round(seconds_since_progress, 2), "seconds_since_heartbeat": 0.0}
    return JobHeartbeat(dict.fromkeys(FIELDS) | status | times)


def store_repeater(name: str, work: Callable[[], None], inbox: Inbox) -> Repeater:
    """For periodic work on the store. An outage is left to the heartbeat to report, and any other fault is posted."""

    def on_error(cause: Exception) -> None:
        if isinstance(cause, JobError) and cause.code in _STORE_FAULTS:
            log.debug("%s will be tried again: %s", name, cause)
        else:
            inbox.report(cause)

    return Repeater(name, work, on_error)


def heartbeat_repeater(write: Callable[[], None], inbox: Inbox) -> Repeater:
    """For the one periodic write by which a node knows whether the store can be reached."""

    def work() -> None:
        inbox.post(StoreAsked())
        try:
            write()
        except JobError as error:
            inbox.post(StoreAnswered(error.message))
        else:
            inbox.post(StoreAnswered())

    return Repeater("The heartbeat", work, inbox.report)


class HeartbeatWriter:
    """Each kind of request has a thread of its own, so that one that hangs delays no other."""

    def __init__(self, job: Job, claim: Claim, inbox: Inbox) -> None:
        """`job` should be on a store that does not retry: the next beat is better than a repeat of the last."""
        self._job, self._claim, self._inbox = job, claim, inbox
        self._beat: Beat | None = None
        self._events, self._watch = UnstoredEvents(claim.attempt), ClaimWatch(job, claim)
        self._can_write_locally = True
        self.expects_result = False  # the attempt is writing it, so it is no news
        self._flusher = store_repeater("Storing events", lambda: self.flush(job), inbox)
        self._local_writer = Repeater("The local heartbeat", self._write_local_beat, inbox.report)
        self._repeaters = [
            self._local_writer,
            heartbeat_repeater(self._write_beat, inbox),
            store_repeater("Checking the claim", self._poll, inbox),
        ]

    def record(self, event: Event) -> None:
        """A checkpoint's event is stored at once, with those before it: no later attempt repeats those steps."""
        self._events.add(event)
        if event["type"] not in ("job.progress", "job.heartbeat"):
            self._flusher.request()

    def beat(self, beat: Beat) -> None:
        self._beat = beat
        for repeater in self._repeaters:
            repeater.request()
        if not self._events.can_wait(self._job.clock.now()):
            self._flusher.request()

    def flush(self, job: Job) -> None:
        self._events.flush(job)

    def close(self) -> None:
        for repeater in (self._flusher, *self._repeaters):
            repeater.close()
        self._local_writer.close(1)
        path = heartbeat_file(self._job.id)
        with suppress(OSError, ValueError):  # it was never written
            if json.loads(path.read_bytes())["token"] == self._claim.token:  # else it is a successor's
                path.unlink()

    def _write_beat(self) -> None:
        assert self._beat
        self._job.store.put(self._job.beat_key(self._claim.attempt), self._events.carried_by(self._beat).encode())

    def _write_local_beat(self) -> None:
        assert self._beat
        local = {**vars(self._claim), **vars(self._beat), "store": self._job.store.location}
        try:
            with replacing(heartbeat_file(self._job.id)) as partial:
                partial.write_text(json.dumps(local))
        except OSError as error:
            if self._can_write_locally:
                self._can_write_locally = False
                log.warning("The heartbeat that `status --probe` reads cannot be written: %s", error)

    def _poll(self) -> None:
        try:
            self._watch.check()
        except Settled:
            if not self.expects_result:
                raise
