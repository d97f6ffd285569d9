"""`generate` and `merge` as a user meets them."""

import json
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
from PIL import Image

from tests.support import models
from tests.support.vision_models import vision_model
from trainer import JobError, generate_job, merge_job, run_job
from trainer.contracts.use import Generate
from trainer.datasets.order import derive_seed
from trainer.files import ignore
from trainer.supervisor.use import program
from trainer.supervisor.use.destination import UNFINISHED, model_folder
from trainer.worker.runtime.link import Link
from trainer.worker.use.generate import generate

PROMPT = "what is 3 + 3?"
SAMPLING = {"samples.prompts": [PROMPT], "train.steps": 4, "train.learning_rate": 0.05, "checkpoint.every_steps": None}


def content(sample):
    return sample["text"] if sample["path"] is None else Image.open(sample["path"]).tobytes()


def generated(training, adapter):
    request = Generate(replace(training._spec, dataset="nowhere"), adapter, derive_seed(0, "sample", 0))
    return content(vars(generate(request, Link(training))))


@pytest.mark.parametrize(
    "recipe",
    [{"train.quantize": "fp8", "lora.rslora": True}, {"lora.new_tokens": ["It is"]}, {"model.name": "gemma3"}],
)
def test_an_answer_is_the_job_s_own_last_sample(bench, text_job, tmp_path, recipe):
    if "model.name" in recipe:
        recipe = {"model.name": str(vision_model(tmp_path / "base", recipe["model.name"]))}
    training = bench.train(text_job, SAMPLING | {"samples.max_new_tokens": 12} | recipe)
    first, last = map(content, training.of("sample"))
    assert generated(training, str(training.files[0])) == last != first
    if "lora.new_tokens" in recipe:  # the base model has none of them
        first = content(bench.train(text_job, SAMPLING | {"samples.max_new_tokens": 12}).of("sample")[0])
    assert generated(training, None) == first


def test_a_picture_is_the_job_s_own_last_sample(bench, job_on):
    training = bench.train(job_on("sd"), SAMPLING | {"samples.inference_steps": 2, "lora.text_encoder": True})
    first, last = map(content, training.of("sample"))
    assert generated(training, str(training.files[0])) == last != first
    assert generated(training, None) == first


@pytest.mark.slow
def test_from_the_id_alone_on_an_empty_machine(text_job, llama, tmp_path, monkeypatch):
    def command(*arguments):
        line = [sys.executable, "-m", "trainer", *arguments, "--store", store, "--json"]
        done = subprocess.run(line, capture_output=True, text=True)
        return done.returncode, json.loads(done.stdout)

    store, base, events = str(tmp_path / "store"), shutil.copytree(llama, tmp_path / "base"), []
    (template := tmp_path / "own.jinja").write_text(models.CHAT_TEMPLATE.replace("|>", "|>:"))
    job = text_job | {"job_id": "sums", "store": store, "model": {"name": str(base)}, "host": {"check": False}}
    job |= {
        "data": text_job["data"] | {"template": str(template)},
        "samples": {"prompts": [PROMPT], "max_new_tokens": 20},
    }
    assert run_job(job, overrides=["host.device=cpu"], on_event=events.append).outcome == "succeeded"
    template.unlink()
    shutil.rmtree(Path(store, "datasets"))
    monkeypatch.setenv("TRAIN_LORA_WORKDIR", str(tmp_path / "empty"))

    code, answer = command("generate", "sums", PROMPT)
    assert (code, answer["text"]) == (0, [event["data"]["text"] for event in events if "text" in event["data"]][-1])

    moved = base.rename(tmp_path / "moved")
    code, refusal = command("merge", "sums", "out")
    assert (code, refusal["error"]["code"], Path("out").exists()) == (2, "model_invalid", False)
    written = merge_job("sums", "out", store=store, overrides=[f"model.name={moved}"])
    assert written["files"] == sorted(path.name for path in Path("out").iterdir())
    assert {"config.json", "model.safetensors", "tokenizer.json"} < set(written["files"])

    for call, said in [
        (lambda: merge_job("sums", "out", store=store), "already holds"),
        (lambda: merge_job("sums", "new", store=store, step=3), "no snapshot of step 3"),
        (lambda: generate_job("other", PROMPT, store=store), "no job other"),
        (lambda: generate_job("sums", " ", store=store), "empty"),
        (lambda: generate_job("sums", PROMPT, store=store, seed=1), "nor a seed"),
        (lambda: generate_job("sums", PROMPT, store=store, overrides=["lora.rank=2"]), "lora.rank cannot be set"),
    ]:
        with pytest.raises(JobError, match=said):
            call()


def test_an_unfinished_job_is_named_as_one(tmp_path):
    store = shutil.copytree(Path(__file__).parents[1] / "fixtures/format-1/store", tmp_path / "store")
    [job] = Path(store, "jobs").iterdir()
    with pytest.raises(JobError, match="has no adapter yet"):
        generate_job(job.name, PROMPT, store=str(store))


def test_a_folder_is_whole_or_holds_no_model(tmp_path):
    folder = tmp_path / "model"
    with pytest.raises(KeyboardInterrupt), model_folder(folder) as out:
        (out / "config.json").touch()
        assert [path.name for path in folder.iterdir()] == [UNFINISHED]
        with pytest.raises(JobError, match="Another merge"), model_folder(folder):
            pass
        assert (out / "config.json").exists()
        raise KeyboardInterrupt
    assert not folder.exists()

    out.mkdir(parents=True)
    (out / "left by a killed merge").touch()
    with model_folder(folder) as out:
        (out / "config.json").write_text("whole")
    assert {path.name: path.read_text() for path in folder.iterdir()} == {"config.json": "whole"}


def test_a_file_that_appears_meanwhile_is_not_replaced(tmp_path):
    with pytest.raises(JobError, match="already holds"), model_folder(folder := tmp_path / "model") as out:
        (out / "config.json").write_text("ours")
        (folder / "config.json").write_text("theirs")
    assert {path.name: path.read_text() for path in folder.iterdir()} == {"config.json": "theirs"}


def test_a_program_that_neither_speaks_nor_works_is_given_up(monkeypatch):
    monkeypatch.setattr(program, "IDLE_SECONDS", 0.01)
    was_busy = [False, True, True]
    with pytest.raises(JobError, match="done nothing"):
        program._next_reply(SimpleNamespace(was_busy=was_busy.pop), program.queue.SimpleQueue(), ignore, False)
    assert not was_busy


def test_an_unattended_program_that_works_without_a_word_is_given_up(monkeypatch):
    monkeypatch.setattr(program, "IDLE_SECONDS", 0.01)
    monkeypatch.setattr(program, "SILENT_SECONDS", 0.05)
    with pytest.raises(JobError, match="said nothing"):
        program._next_reply(SimpleNamespace(was_busy=lambda: True), program.queue.SimpleQueue(), ignore, True)
