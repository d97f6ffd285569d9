"""What keeps a running job's requests few: events in heartbeats, news asked for by name, and pruning from memory."""

import random
from dataclasses import replace

import pytest

from trainer import JobError
from trainer.clock import Clock
from trainer.events import make_event
from trainer.job import checkpoints
from trainer.job.checkpoints import MANIFEST, STATE, Pruner, Ref
from trainer.job.claim import Candidate, ClaimWatch, acquire, is_still_highest, request_cancel, withdraw_cancel
from trainer.job.history import CARRY_SECONDS, MOST_CARRIED, History, UnstoredEvents
from trainer.job.layout import Job, claim_name
from trainer.job.records import AttemptId, Beat
from trainer.store.local import LocalStore

ME = Candidate("me", {}, heartbeat_seconds=5, max_attempts=9, takeover=True)


class SetClock(Clock):
    time = 0.0

    def now(self):
        return self.time


class WatchedStore(LocalStore):
    def __init__(self, root):
        super().__init__(root)
        self.listings, self.after_listing, self.loses_answer = 0, None, False
        self.during_next_put = None

    def list(self, prefix):
        self.listings += 1
        entries = super().list(prefix)
        if self.after_listing:
            self.after_listing()
        return entries

    def put(self, key, data):
        meanwhile, self.during_next_put = self.during_next_put, None
        if meanwhile:
            meanwhile()
        super().put(key, data)
        if self.loses_answer:
            self.loses_answer = False
            raise JobError("store_unavailable", "The answer was lost")


@pytest.fixture
def job(tmp_path):
    return Job(WatchedStore(tmp_path / "store"), "job", SetClock())


class Writer:
    def __init__(self, job, number):
        self.job, self.attempt, self.sent = job, AttemptId(number, "abc"), []
        self.unstored = UnstoredEvents(self.attempt)
        self.add()
        self.flush()

    def add(self):
        self.sent.append(make_event("progress", attempt=self.attempt.number, seq=len(self.sent) + 1, note="é\n"))
        self.unstored.add(self.sent[-1])

    def beat(self):
        self.job.store.put(self.job.beat_key(self.attempt), self.unstored.carried_by(Beat({}, 0, 0, 0)).encode())

    def flush(self):
        self.unstored.flush(self.job)

    def beat_while_flushing(self):
        def meanwhile():
            self.add()
            self.beat()

        self.add()
        self.job.store.during_next_put = meanwhile
        self.flush()

    def flush_unanswered(self):
        self.add()
        self.job.store.loses_answer = True
        with pytest.raises(JobError):
            self.flush()


@pytest.mark.parametrize("seed", range(10))
def test_each_event_is_read_once_and_in_order_whenever_its_attempt_writes_or_dies(job, seed):
    draw, follower, read, sent = random.Random(seed), History(job), [], []
    for number in (1, 2):
        writer = Writer(job, number)

        def write(writer=writer):
            actions = [writer.add, writer.beat, writer.flush, writer.flush_unanswered, writer.beat_while_flushing]
            for action in draw.choices(actions, [5, 3, 1, 1, 1], k=3):
                action()

        job.store.after_listing = write
        for _ in range(12):
            read += follower.unread()
        job.store.after_listing = None
        writer.add()
        writer.beat()  # its last write
        sent += writer.sent
    assert [*read, *follower.unread()] == sent == list(History(job).unread())


def test_a_last_heartbeat_written_during_a_flush_repeats_nothing_after_the_outcome(job):
    writer = Writer(job, 1)
    writer.beat_while_flushing()
    writer.add()
    writer.flush()
    assert list(History(job).unread()) == writer.sent


def test_skipping_covers_what_a_heartbeat_carries(job):
    writer, history = Writer(job, 1), History(job)
    writer.add()
    writer.beat()
    history.skip()
    writer.add()
    writer.flush()
    assert list(history.unread()) == writer.sent[2:]


def test_events_do_not_wait_when_they_are_the_first_or_many_or_old(job):
    assert not UnstoredEvents(AttemptId(1, "abc")).can_wait(0)
    writer = Writer(job, 1)
    assert writer.unstored.can_wait(CARRY_SECONDS - 1) and not writer.unstored.can_wait(CARRY_SECONDS)
    for _ in range(2 * MOST_CARRIED):
        writer.add()
    assert not writer.unstored.can_wait(0)
    assert len(writer.unstored.carried_by(Beat({}, 0, 0, 0)).events) == MOST_CARRIED


def cancel_as_the_first_release(job):
    job.store.put(job.key("control", "cancel-0123456789ab"), b"")


def take_over(job):
    acquire(job, ME)


def delete_claim(job):
    job.store.delete(job.key("control", claim_name(1)))


@pytest.mark.parametrize("quiet_beats", [1, 2])
@pytest.mark.parametrize(
    ("news", "code", "most_beats"),
    [
        (request_cancel, "cancelled", 1),
        (take_over, "superseded", 1),
        (cancel_as_the_first_release, "cancelled", 2),
        (delete_claim, "superseded", 2),
    ],
)
def test_an_owner_hears_the_news_in_time(job, quiet_beats, news, code, most_beats):
    watch = ClaimWatch(job, acquire(job, ME)[0])

    def beat(times):
        for _ in range(times):
            job.clock.time += ME.heartbeat_seconds
            watch.check()

    job.store.listings = 0
    beat(10 + quiet_beats)
    assert job.store.listings == 6
    news(job)
    with pytest.raises(JobError) as raised:
        beat(most_beats)
    assert raised.value.code == code


def test_a_cancel_can_be_repeated_and_lifted(job):
    watch = ClaimWatch(job, acquire(job, ME)[0])
    request_cancel(job)
    request_cancel(job)
    withdraw_cancel(job)
    watch.check()
    assert not job.control().cancels


def test_a_claim_is_vouched_for_only_while_it_is_the_highest(job):
    first, _ = acquire(job, ME)
    assert is_still_highest(job, first) and not is_still_highest(job, replace(first, token="of-a-deleted-job"))
    second, _ = acquire(job, ME)
    assert is_still_highest(job, second) and not is_still_highest(job, first)
    job.store.conditional = False  # where a claim lies under a name that only a listing shows
    assert not is_still_highest(job, second)


def test_pruning_lists_seldom_and_still_removes_dropped_uploads_and_late_ones(job):
    zombie, owner, pruner = AttemptId(1, "a"), AttemptId(2, "b"), Pruner(job, keep=2)
    for step in range(10, 11 + checkpoints.PRUNINGS_PER_LISTING + 1):
        pruner.expect(ref := Ref(step, owner))
        job.store.put(ref.key(job, STATE), b"")
        if step == 12:
            job.store.put(Ref(9, zombie).key(job, MANIFEST), b"")
        else:
            job.store.put(ref.key(job, MANIFEST), b"")
            pruner.prune(ref)
    assert job.store.listings == 2
    assert checkpoints.survey(job) == {Ref(step - 1, owner): True, Ref(step, owner): True}
