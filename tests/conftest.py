import functools
import os
import secrets
from contextlib import ExitStack
from pathlib import Path

import pytest
from hypothesis import settings

from tests.support import models, plants, tiers
from tests.support.jobs import Fleet
from tests.support.servers import AWS, BUCKET, Proxy, s3_server
from tests.support.tiny import EVERY_FAMILY, further_families, tiny_models
from trainer.files import sha256_file
from trainer.recipe.documents import apply_overrides

for name in [name for name in os.environ if name.startswith(("AWS_", "TRAIN_LORA_", "RUNPOD_"))]:
    del os.environ[name]
# Port 9 answers nothing, so a test that forgets its server fails here and reaches no cloud.
os.environ |= AWS | {"AWS_ENDPOINT_URL": "http://127.0.0.1:9", "HF_HUB_OFFLINE": "1", "NO_PROXY": "127.0.0.1"}
os.environ["USE_HUB_KERNELS"] = "0"  # as in a worker; the libraries read it as they are imported
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ |= plants.planted_in_every_test()

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(items):
    for test in items:
        if tiers.is_slow(test):
            test.add_marker("slow")


@pytest.fixture(autouse=True)
def own_folders(tmp_path, monkeypatch):
    monkeypatch.setenv("TRAIN_LORA_WORKDIR", str(tmp_path / ".scratch"))
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def shared_data():
    folder = Path(__file__).parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the public datasets are not beside the checkout")
    return folder


@pytest.fixture(scope="session")
def s3_url(tmp_path_factory):
    with s3_server(tmp_path_factory.mktemp("s3")) as url:
        yield url


@pytest.fixture
def s3(s3_url, monkeypatch):
    """The location of an empty store."""
    monkeypatch.setenv("AWS_ENDPOINT_URL", s3_url)
    return f"s3://{BUCKET}/{secrets.token_hex(4)}"


@pytest.fixture
def proxy(s3_url):
    with Proxy(s3_url) as server:
        yield server


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return models.language_model(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="session")
def image_model(tmp_path_factory):
    writers = models.IMAGE_MODELS | {name: tiny.write for name, tiny in tiny_models().items()}
    return functools.cache(lambda name: writers[name](tmp_path_factory.mktemp(name)))


@pytest.fixture(scope="session")
def sd(image_model):
    return image_model("sd")


@pytest.fixture
def text_job(llama, tmp_path):
    return models.small_job(llama, models.write_rows(tmp_path / "rows.jsonl", models.sums(7)))


@pytest.fixture
def image_job(sd, tmp_path):
    return models.small_job(sd, models.write_photos(tmp_path / "photos"))


@pytest.fixture(params=["text_job", "image_job"])
def any_job(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def job_on(image_job, image_model, tmp_path):
    def job(name):
        recipe = image_job | {"model": {"name": str(image_model(name))}, "data": image_job["data"] | {"resolution": 32}}
        return apply_overrides(recipe, tiny_models()[name].settings(tmp_path)) if name in tiny_models() else recipe

    return job


@pytest.fixture(params=["causal_lm", *models.IMAGE_MODELS, *(further_families() if EVERY_FAMILY else [])])
def family_job(request, job_on, text_job):
    return text_job if request.param == "causal_lm" else job_on(request.param)


@pytest.fixture
def bench(tmp_path):
    from tests.support.local import Workbench

    return Workbench(tmp_path)


@pytest.fixture
def fleet(tmp_path, s3):
    with ExitStack() as stack:
        yield lambda recipe, store=s3: stack.enter_context(Fleet(tmp_path, store, recipe))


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
