"""Each family of tests/support/tiny, killed in a real worker on CUDA."""

import pytest

from tests.support.resuming import assert_a_kill_changes_nothing
from tests.support.tiny import further_families


@pytest.mark.parametrize("name", further_families())
def test_a_killed_worker_gives_the_unbroken_adapter(name, job_on, on_gpu, gpu):
    job = job_on(name)
    assert_a_kill_changes_nothing(on_gpu(job), gpu, job, {"train.precision": "bf16", "train.processes": 1})
