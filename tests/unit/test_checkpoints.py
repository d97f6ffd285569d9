import os

import pytest

from trainer import JobError
from trainer.files import ignore, sha256_file
from trainer.job import checkpoints
from trainer.job.checkpoints import MANIFEST, STATE, Ref
from trainer.job.layout import Job
from trainer.job.records import AttemptId, Manifest
from trainer.store import open_store

FIRST, SECOND = AttemptId(1, "a"), AttemptId(2, "b")


@pytest.fixture
def job():
    return Job(open_store("store"), "job")


@pytest.fixture
def commit(job, tmp_path):
    def commit(step, attempt=FIRST):
        (path := tmp_path / "state").write_bytes(b"state of step %d" % step)
        checkpoints.commit(job, attempt, Manifest(step, "print", sha256_file(path), path.stat().st_size), path)
        return Ref(step, attempt)

    return commit


@pytest.mark.parametrize(
    ("name", "damage", "reported"),
    [
        (MANIFEST, None, False),  # killed between the two writes
        (STATE, None, True),
        (STATE, lambda data: data[:-1], True),
        (STATE, lambda data: b"S" + data[1:], True),
        (MANIFEST, lambda data: data[:20], True),
        (MANIFEST, lambda data: data.replace(b'"step": 2', b'"step": 3'), True),
    ],
)
def test_a_damaged_checkpoint_gives_way_to_the_one_before(job, commit, tmp_path, name, damage, reported):
    commit(1)
    key, heard = commit(2).key(job, name), []
    job.store.put(key, damage(job.store.get(key))) if damage else job.store.delete(key)
    assert checkpoints.restore(job, "print", tmp_path / "out", lambda ref, _: heard.append(ref.step)).step == 1
    assert (tmp_path / "out").read_bytes() == b"state of step 1"
    assert heard == [2] * reported


def test_with_no_sound_checkpoint_the_job_never_restarts_silently(job, commit, tmp_path):
    assert checkpoints.restore(job, "print", tmp_path / "out", ignore) is None
    job.store.put(commit(1).key(job, STATE), b"")
    with pytest.raises(JobError, match="none of them verifies"):
        checkpoints.restore(job, "print", tmp_path / "out", ignore)


def test_retention_goes_by_step_and_clears_leftovers(job, commit, tmp_path):
    job.store.put(Ref(5000, FIRST).key(job, STATE), b"never committed")
    refs = [commit(step, SECOND) for step in (9, 10, 11)]
    for path in (tmp_path / "store").rglob("*"):
        os.utime(path, (0, 0))
    checkpoints.Pruner(job, keep=1).prune(refs[-1])
    assert checkpoints.survey(job) == {refs[-1]: True}


def test_pruning_leaves_the_upload_that_has_begun_since(job, commit):
    stored = commit(1)
    job.store.put(Ref(2, FIRST).key(job, STATE), b"its manifest is yet to come")
    checkpoints.Pruner(job, keep=1).prune(stored)
    assert checkpoints.survey(job) == {stored: True, Ref(2, FIRST): False}


def test_a_zombie_prunes_nothing_of_its_successor(job, commit):
    theirs = commit(2, SECOND)
    checkpoints.Pruner(job, keep=1).prune(commit(3, FIRST))
    assert theirs in checkpoints.committed(job)
