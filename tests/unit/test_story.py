"""What a job's page is told about it."""

from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.stored_jobs import KILLED, StoredJob
from trainer.report import story
from trainer.report.story import Story
from trainer.store import open_store

# Of a killed attempt: its steps until its last heartbeat, from there until it saved, and after that.
LIVES = st.tuples(st.integers(1, 9), st.integers(0, 9), st.integers(0, 9))


@settings(max_examples=15)
@given(lives=st.lists(LIVES, min_size=1, max_size=3))
def test_the_steps_of_killed_attempts_agree_with_their_losses_and_checkpoints(tmp_path_factory, lives):
    job, expected = StoredJob(open_store(str(tmp_path_factory.mktemp("store"))), "job"), []
    for until_beat, until_save, after_save in lives:
        first = job.begin(KILLED).step
        job.train(first + until_beat).beat()
        job.step += until_save  # their events were never stored
        job.save()
        if after_save:
            job.train(job.step + after_save)
        expected.append((first, job.step, job.saved, "lost"))
    told = Story(job.job).read()
    fields = ("from_step", "to_step", "saved_step", "outcome")
    assert [tuple(attempt[name] for name in fields) for attempt in told["attempts"]] == expected
    assert (told["status"]["step"], told["status"]["durable_step"]) == (job.step, job.saved)


def test_thinned_samples_keep_the_steps_that_have_a_snapshot(monkeypatch):
    monkeypatch.setattr(story, "MOST_SAMPLES", 6)
    job = StoredJob(open_store("runs"), "job").begin()
    for step in range(1, 21):
        job.train(step).sample("a prompt", text="an answer")
        if step in (7, 14):
            job.snapshot()
    steps = [sample["step"] for sample in Story(job.job).read()["samples"]]
    assert len(steps) <= 6 and {1, 7, 14, 20} <= set(steps)


def test_a_picture_is_found_by_a_name_that_an_earlier_server_gave():
    job = StoredJob(open_store("runs"), "job").begin().sample("a dog")
    [sample] = Story(job.job).read()["samples"]
    assert Story(job.job).thumbnail(sample["image"])[0].startswith(b"RIFF")
    assert Story(job.job).thumbnail("another") is None
