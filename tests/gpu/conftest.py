"""These tests run on the machine's GPU or, if it has none, on the stand-in card of tests/support/card."""

import os
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch

from tests.support.card.processes import VARIABLE
from tests.support.card.relay import Relay
from tests.support.jobs import Fleet
from tests.support.models import IMAGE_MODELS
from tests.support.tiny import EVERY_FAMILY, further_families

os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # as `tune_process` does in a worker
IS_STAND_IN = VARIABLE in os.environ
IS_REAL = torch.cuda.is_available() and not IS_STAND_IN
FURTHER = further_families() if IS_REAL or EVERY_FAMILY else []


def pytest_configure(config):
    if not torch.cuda.is_available() and not torch.version.cuda and sys.platform == "linux":
        config.pluginmanager.register(Relay(config, Path(__file__).parent))


@pytest.fixture(autouse=True)
def some_card():
    if not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU, or Linux and the CPU build of torch for the stand-in")
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture
def real_card():
    if IS_STAND_IN:
        pytest.skip("needs a real GPU")


@pytest.fixture
def stand_in():
    """The `Card`, with its counts at zero. The test may resize it."""
    if not IS_STAND_IN:
        pytest.skip("needs what only the stand-in card counts or limits")
    from tests.support.card import the_card

    card = the_card()
    card.counts.reset()
    card.take_peak()
    yield card
    card.resize(float(os.environ[VARIABLE]))


@pytest.fixture(params=["causal_lm", *(name for name in IMAGE_MODELS if name != "sd_v"), *FURTHER])
def family_job(request, job_on, text_job):
    """One model of each family."""
    return text_job if request.param == "causal_lm" else job_on(request.param)


@pytest.fixture
def gpu(tmp_path):
    from tests.support.local import Workbench

    (tmp_path / "gpu").mkdir()
    return Workbench(tmp_path / "gpu", "cuda")


@pytest.fixture
def on_gpu(tmp_path):
    """Makes the `Fleet` of a recipe that asks for the GPU. Its store is a folder, so it needs no server."""
    with ExitStack() as stack:

        def make(recipe, store="store"):
            recipe = recipe | {"host": recipe["host"] | {"device": "cuda"}}
            return stack.enter_context(Fleet(tmp_path, str(tmp_path / store), recipe))

        yield make
