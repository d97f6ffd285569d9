"""A job's events in the store: chunks of JSON lines that sort in the order they were written.

An attempt's heartbeat carries the beginning of its next chunk, so the newest events cost no write of their own.
"""

import json
import re
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import groupby

from trainer.errors import JobError
from trainer.events import Event, outcome_of, to_line
from trainer.job.layout import Job
from trainer.job.queue import read_ticket
from trainer.job.records import AttemptId, Beat

MOST_CARRIED = 100  # events in a heartbeat, which has to stay small enough for a slow link
CARRY_SECONDS = 60.0  # after which they are stored even so, since earlier releases read chunks alone
_ATTEMPT = re.compile(r"\d+-[0-9a-f]+")


def write_chunk(job: Job, writer: object, events: Sequence[Event]) -> int:
    """`writer` is an attempt, or sorts directly after one. Repeating a write is harmless. Returns its size."""
    job.store.put(_chunk_key(job, writer, events), data := _lines(events))
    return len(data)


def _chunk_key(job: Job, writer: object, events: Sequence[Event]) -> str:
    return job.key("events", writer, f"{events[0]['data']['seq']:012d}.jsonl")


def _lines(events: Sequence[Event]) -> bytes:
    return "".join(to_line(event) + "\n" for event in events).encode()


class UnstoredEvents:
    """The events of one attempt that no chunk holds yet. Only `flush` waits for the store."""

    def __init__(self, attempt: AttemptId) -> None:
        self._attempt = attempt
        self._events: list[Event] = []
        self._stored_bytes, self._stored_at = 0, 0.0
        self._in_flight = 0  # the events of the chunk that is being written
        self._flushing, self._changing = threading.Lock(), threading.Lock()

    def add(self, event: Event) -> None:
        self._events.append(event)

    def can_wait(self, now: float) -> bool:
        """Whether a heartbeat may carry them in place of a chunk. Readers find an attempt by its first chunk."""
        return self._stored_bytes > 0 and len(self._events) < MOST_CARRIED and now - self._stored_at < CARRY_SECONDS

    def carried_by(self, beat: Beat) -> Beat:
        """No more than a chunk that is on its way holds: a reader would meet the rest again in the one after."""
        with self._changing:
            count = min(self._in_flight or MOST_CARRIED, MOST_CARRIED)
            return replace(beat, events=self._events[:count], stored_event_bytes=self._stored_bytes)

    def flush(self, job: Job) -> None:
        with self._flushing:
            with self._changing:
                events = self._events[:]
                self._in_flight = len(events)
            if not events:
                return
            try:
                size = write_chunk(job, self._attempt, events)
                with self._changing:
                    del self._events[: len(events)]
                    self._stored_bytes, self._stored_at = self._stored_bytes + size, job.clock.now()
            finally:
                self._in_flight = 0


class History:
    """Reads each stored event once."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._sizes: dict[str, int] = {}  # what has been read of each chunk, there or in a heartbeat
        self._replaced: set[AttemptId] = set()  # those whose heartbeat was read after they had a successor

    def skip(self) -> None:
        """Take what is stored by now as read."""
        for _ in self._unread_parts(is_skipping=True):
            pass

    def unread(self) -> Iterator[Event]:
        for part in self._unread_parts():
            yield from map(json.loads, part.splitlines())

    def _unread_parts(self, is_skipping: bool = False) -> Iterator[bytes]:
        prefix = self._job.key("events/")
        chunks = [entry for entry in self._job.store.list(prefix) if entry.key.endswith(".jsonl")]
        by_writer = groupby(chunks, lambda entry: entry.key.removeprefix(prefix).partition("/")[0])
        listed = {writer: {entry.key: entry.size for entry in entries} for writer, entries in by_writer}
        attempts = [writer for writer in listed if _ATTEMPT.fullmatch(writer)]
        for writer, sizes in listed.items():
            if is_skipping:
                self._sizes |= sizes
            # A chunk grows when its write is repeated with later events.
            yield from self._read([key for key, size in sizes.items() if size > self._sizes.get(key, 0)])
            if writer in attempts and (attempt := AttemptId.parse(writer)) not in self._replaced:
                yield self._carried(attempt, sizes)
                if writer != attempts[-1]:
                    self._replaced.add(attempt)

    def _read(self, keys: list[str]) -> Iterator[bytes]:
        with ThreadPoolExecutor(16) as pool:
            for batch in (keys[start : start + 256] for start in range(0, len(keys), 256)):
                yield from map(self._new_part, batch, pool.map(self._job.store.get, batch))

    def _carried(self, attempt: AttemptId, sizes: dict[str, int]) -> bytes:
        """Nothing if a chunk was stored after the listing of `sizes`: that one's events have to come first."""
        try:
            beat = self._job.beat(attempt)
        except JobError as error:
            if error.code != "store_damaged":  # `status` reports that, and the chunks can still be read
                raise
            return b""
        if not (beat and beat.events):
            return b""
        key = _chunk_key(self._job, attempt, beat.events)
        is_next = sum(size for earlier, size in sizes.items() if earlier < key) == beat.stored_event_bytes
        return self._new_part(key, _lines(beat.events)) if is_next else b""

    def _new_part(self, key: str, data: bytes) -> bytes:
        done = self._sizes.get(key, 0)
        self._sizes[key] = max(done, len(data))
        return data[done:]


def read_history(job: Job, follow: bool = False) -> Iterator[Event]:
    """Every stored event. With `follow`, it goes on until the job has an outcome."""
    history, outcomes = History(job), []
    while True:
        control = job.control()
        if not (control.keys or read_ticket(job.store, job.id)):
            raise job.unknown()
        ending = control.outcome(control.claim())
        for event in history.unread():
            if outcome_of(event):
                outcomes.append(event)
            yield event
        if ending and ending.event and ending.event not in outcomes:  # its attempt died before writing it here too
            yield ending.event
        if not follow or ((not control.number or (ending and ending.event)) and not read_ticket(job.store, job.id)):
            return
        job.clock.sleep(1)
