"""Models from a stand-in for the Hub: downloads that are killed, cut and shared, and caches without the Hub."""

import json
import os
import random
import shutil
import subprocess
import sys
from contextlib import ExitStack

import pytest

from tests.support.hub import COMMIT, MODEL, MockHub
from tests.support.jobs import command
from tests.support.link import Link
from tests.support.servers import eventually

WEIGHTS = random.Random(0).randbytes(6_000_000)
DOWNLOAD = f"""
from trainer.sources.hub import download
download("{MODEL}", "{COMMIT}", ["*.json", "model*.safetensors"], lambda count: print(count, flush=True))
"""
NO_HUB = "http://127.0.0.1:9"


def settings(url, cache):
    folders = {"HF_HUB_CACHE": str(cache), "HF_HOME": str(cache.parent / "home")}
    return {"HF_ENDPOINT": url, "HF_HUB_OFFLINE": "0", "HF_TOKEN": "", "HF_HUB_DISABLE_TELEMETRY": "1", **folders}


class SlowHub(ExitStack):
    """A model of one large file, behind a link that takes two seconds for it."""

    def __init__(self, folder):
        super().__init__()
        (source := folder / "source").mkdir()
        (source / "model.safetensors").write_bytes(WEIGHTS)
        self.cache = folder / "cache"
        self.link = self.enter_context(Link(self.enter_context(MockHub(source)).url, down=3e6))

    def start(self):
        environment = os.environ | settings(self.link.url, self.cache)
        process = subprocess.Popen([sys.executable, "-c", DOWNLOAD], env=environment, stdout=subprocess.PIPE, text=True)
        self.enter_context(process)
        self.callback(process.kill)
        return process

    def start_and_hold_halfway(self):
        process = self.start()
        eventually(lambda: self.link.down.bytes > 3_000_000)
        self.link.down.rate = 100_000
        return process

    def finish(self, process):
        self.link.down.rate = None
        assert process.wait(120) == 0
        [weights] = self.cache.glob("*/snapshots/*/model.safetensors")
        assert weights.read_bytes() == WEIGHTS
        assert not list(self.cache.rglob("*.incomplete"))


@pytest.fixture
def slow(tmp_path):
    with SlowHub(tmp_path) as hub:
        yield hub


@pytest.mark.parametrize("damaged", [False, True])
def test_a_killed_download_is_continued_unless_its_bytes_are_wrong(slow, damaged):
    (killed := slow.start_and_hold_halfway()).kill()
    killed.wait()
    leftover = next(slow.cache.rglob("*.incomplete"))
    leftover.with_name("of-another-revision.1234.incomplete").write_bytes(b"stray")
    if damaged:
        with leftover.open("r+b") as file:
            file.write(bytes(100))
    slow.link.down.rate = None
    slow.finish(slow.start())
    assert (slow.link.down.bytes > 1.2 * len(WEIGHTS)) == damaged


def test_an_outage_that_outlasts_the_library_loses_little(slow):
    process = slow.start_and_hold_halfway()
    eventually(lambda: list(slow.cache.rglob("*.kept.incomplete")))
    slow.link.take_down()
    eventually(lambda: len(list(slow.cache.rglob("*.incomplete"))) == 1)  # the library has deleted its own
    slow.link.bring_back()
    slow.finish(process)
    assert slow.link.down.bytes < 1.2 * len(WEIGHTS)


def test_waiting_for_another_download_is_progress_and_takes_over_when_that_dies(slow):
    holder, waiter = slow.start_and_hold_halfway(), slow.start()
    heard = 0
    while heard < 500_000:
        heard += int(waiter.stdout.readline())
    assert holder.poll() is None
    holder.kill()
    holder.wait()
    slow.finish(waiter)
    assert slow.link.down.bytes < 1.2 * len(WEIGHTS)


def renamed(folder, target, suffix, within="**"):
    shutil.copytree(folder, target)
    for path in list(target.glob(f"{within}/*.safetensors")):
        path.rename(path.with_suffix(suffix))
    return target


def bake(hub, cache):
    line = [sys.executable, "-m", "trainer.entry.bake", MODEL]
    subprocess.run(line, env=os.environ | settings(hub.url, cache), check=True, capture_output=True)


@pytest.mark.parametrize("name", ["sd", "ddpm"])
def test_baking_takes_the_weights_of_the_model_s_own_family_and_no_others(name, image_model, tmp_path):
    folder = shutil.copytree(image_model(name), tmp_path / "model")
    needed = {str(path.relative_to(folder)) for path in folder.rglob("*.safetensors")}
    if name == "sd":  # SDXL's repository has such a spare, which pixel diffusion's patterns would match
        shutil.copytree(folder / "vae", folder / "vae_1_0")
    with MockHub(folder) as hub:
        bake(hub, tmp_path / "cache")
    assert {file for file in hub.fetched if file.endswith(".safetensors")} == needed


def test_a_baked_image_model_with_only_fp16_files_trains_without_the_hub(fleet, image_job, sd, tmp_path):
    with MockHub(renamed(sd, tmp_path / "half", ".fp16.safetensors")) as hub:
        bake(hub, tmp_path / "cache")
    jobs = fleet(image_job | {"model": {"name": MODEL}}, str(tmp_path / "store"))
    assert jobs.run({"train.steps": 2}, **settings(NO_HUB, tmp_path / "cache")).of("succeeded")


def test_a_language_model_with_only_fp16_files_trains_from_a_read_only_cache(fleet, text_job, llama, tmp_path):
    with MockHub(renamed(llama, tmp_path / "half", ".fp16.safetensors")) as hub:
        bake(hub, tmp_path / "baked")
    jobs = fleet(text_job | {"model": {"name": MODEL}}, str(tmp_path / "store"))
    environment = settings(NO_HUB, tmp_path / "volume") | {"TRAIN_LORA_MODEL_CACHES": str(tmp_path / "baked")}
    assert jobs.run({"train.steps": 2}, **environment).of("succeeded")
    assert not (tmp_path / "volume").exists()


def test_check_refuses_a_component_with_only_pickled_weights(image_job, sd, tmp_path):
    (recipe := tmp_path / "recipe.json").write_text(json.dumps(image_job | {"model": {"name": MODEL}}))
    with MockHub(renamed(sd, tmp_path / "pickled", ".bin", "vae")) as hub:
        checked = command("check", recipe, environment=settings(hub.url, tmp_path / "cache"))
    assert checked.returncode == 2
    assert f"{MODEL}/vae has no .safetensors weights" in " ".join(checked.stderr.split())
    assert hub.fetched and all(name.endswith(".json") for name in hub.fetched)
