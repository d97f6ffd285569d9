import pytest

from tests.support.jobs import Fleet
from trainer.files import sha256_file


@pytest.fixture
def fleet(tmp_path, s3):
    made = []
    yield lambda recipe, store=s3: made.append(Fleet(tmp_path, store, recipe)) or made[-1]
    for jobs in made:
        jobs.close()


@pytest.fixture
def jobs(fleet, text_job):
    return fleet(text_job)


@pytest.fixture
def is_unbroken(bench, text_job):
    """Whether a run of `text_job` gave the adapter of one that nothing happened to."""

    def check(child, changes=()):
        reference = sha256_file(bench.train(text_job, changes).files[0])
        return child.of("succeeded")[0]["artifacts"][0]["sha256"] == reference

    return check
