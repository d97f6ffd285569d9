"""Each family of tests/support/tiny, killed in a real worker."""

import pytest

from tests.support.jobs import Fleet
from tests.support.resuming import assert_a_kill_changes_nothing
from tests.support.tiny import further_families


@pytest.mark.parametrize("name", further_families())
def test_a_killed_worker_gives_the_unbroken_adapter(name, job_on, bench, tmp_path):
    job = job_on(name)
    with Fleet(tmp_path, str(tmp_path / "store"), job) as jobs:
        assert_a_kill_changes_nothing(jobs, bench, job)
