"""Offload, the probe and the ladder of layouts, on a card."""

import gc
from pathlib import Path

import psutil
import pytest
import torch

from tests.support import models
from tests.support.local import identical
from trainer import JobError
from trainer.planning import layout
from trainer.worker.memory import card as card_memory
from trainer.worker.training.stepper import Stepper

BRIEF = {"train.steps": 2, "train.warmup_steps": 0, "train.precision": "bf16"}
OBSERVED = {"samples.prompts": ["a"], "data.validation": 0.3}


@pytest.fixture(scope="module")
def deep_llama(tmp_path_factory):
    """Its blocks outweigh everything else."""
    sizes = {"num_hidden_layers": 8, "hidden_size": 128, "intermediate_size": 512}
    return models.language_model(tmp_path_factory.mktemp("deep"), **sizes)


@pytest.fixture
def deep_job(text_job, deep_llama):
    return text_job | {"model": {"name": str(deep_llama)}, "lora": {"rank": 2, "targets": ["q_proj"]}}


@pytest.fixture
def shrink(stand_in, monkeypatch):
    """Leaves the card so many bytes more than are in use. Its headroom is then a share, as on a large card."""
    from tests.support.card import CONTEXT_BYTES

    gc.collect()
    of_earlier_tests, share = stand_in.memory.used, layout.HEADROOM_SHARE
    monkeypatch.setattr(layout, "HEADROOM_SHARE", 0)
    monkeypatch.setattr(layout, "LEAST_HEADROOM", 0)

    def leave(free):
        gc.collect()
        stand_in.resize((CONTEXT_BYTES + stand_in.memory.used + free) / 2**30)
        stand_in.take_peak()
        monkeypatch.setattr(layout, "LEAST_HEADROOM", share * (stand_in.memory.used - of_earlier_tests + free))

    return leave


def observations(training):
    samples = [sample["text"] or Path(sample["path"]).read_bytes() for sample in training.of("sample")]
    return samples, [validation["loss"] for validation in training.of("validation")]


def test_offload_changes_no_bit(gpu, family_job):
    is_text = Path(family_job["data"]["source"]).is_file()
    changes = BRIEF | OBSERVED | {"samples.max_new_tokens" if is_text else "samples.inference_steps": 2}
    whole = gpu.train(family_job, changes | {"train.offload": False})
    swapped = gpu.train(family_job, changes | {"train.offload": True, "train.gradient_checkpointing": True})
    assert identical(swapped.tensors, whole.tensors)
    assert observations(swapped) == observations(whole) and all(observations(whole))
    [started] = swapped.of("started")
    assert started["layout"]["offloaded_blocks"] == started["layout"]["blocks"] > 1
    assert not swapped.warnings


@pytest.mark.parametrize(
    "option",
    [
        {"train.quantize": "fp8"},
        {"train.quantize": "4bit", "train.gradient_checkpointing": True},
        {"lora.dora": True},
    ],
    ids=str,
)
def test_offload_may_change_on_a_resume(gpu, deep_job, option):
    if option.get("train.quantize") == "4bit":
        pytest.importorskip("bitsandbytes")
    whole = gpu.train(deep_job, BRIEF | option | {"train.offload": False})
    resumed = gpu.train(deep_job, BRIEF | option | {"train.offload": True}, whole.checkpoints[1])
    assert identical(resumed.tensors, whole.tensors)


def test_a_model_larger_than_the_card_trains_and_keeps_its_micro_batch_on_a_resume(gpu, deep_job, shrink):
    roomy = gpu.train(deep_job, BRIEF)
    single = gpu.train(deep_job, BRIEF | {"train.micro_batch_size": 1})
    weights = sum(weight.nbytes for weight in roomy.session.family.model.parameters())
    shrink(0.9 * weights)
    with pytest.raises(torch.OutOfMemoryError):
        gpu.load(deep_job, BRIEF | {"train.offload": False})

    shrink(0.9 * weights)
    tight = gpu.train(deep_job, BRIEF)
    chosen = tight.session.layout
    assert (chosen["micro_batch_size"], chosen["gradient_checkpointing"]) == (1, True)
    assert 2 < chosen["offloaded_blocks"] < chosen["blocks"]
    assert tight.warnings == ["out_of_memory"]
    assert f"{chosen['offloaded_blocks']} of 8 blocks offloaded" in tight.of("warning")[0]["message"]
    assert identical(tight.tensors, single.tensors)

    shrink(0.9 * weights)
    assert identical(gpu.train(deep_job, BRIEF, roomy.checkpoints[1]).tensors, roomy.tensors)

    shrink(0.2 * weights)
    with pytest.raises(JobError, match="every block offloaded"):
        gpu.train(deep_job, BRIEF)


def test_a_sample_that_needs_more_room_gets_it_for_a_while(gpu, deep_job, shrink):
    training = gpu.load(deep_job, BRIEF | {"samples.prompts": ["fits", "never fits"], "samples.max_new_tokens": 2})
    family, generate = training.session.family, training.session.family.generate
    weights = sum(weight.nbytes for weight in family.model.parameters())

    def greedy(prompt, *arguments):
        held = torch.empty(int(2.4 * weights), dtype=torch.uint8, device="cuda")
        if prompt == "never fits":
            held.repeat(2)
        del held
        return generate(prompt, *arguments)

    family.generate = greedy
    shrink(2 * weights)
    assert [sample["prompt"] for sample in training.run().of("sample")] == ["fits"] * 2
    assert training.warnings == ["sample_failed"] * 2
    assert training.session.layout["offloaded_blocks"] == 0


@pytest.mark.parametrize("name", ["causal_lm", "z_image"])
def test_no_step_takes_more_than_the_probe(gpu, text_job, job_on, stand_in, tmp_path, monkeypatch, name):
    if name == "causal_lm":  # the longest rows share their opening and have the fewest labels
        job = text_job
        rows = [{"question": "x" * 60 + str(n), "answer": "y"} for n in range(2)]
        rows += [{"question": str(n), "answer": str(n) * 55} for n in range(4)]
        job["data"]["source"] = str(models.write_rows(tmp_path / "uneven.jsonl", rows))
    else:
        job = job_on(name)
        Path(job["data"]["source"], "4.txt").write_text("a long caption " * 20)
    changes = {"train.steps": 3, "lora.rank": 32, "lora.dropout": 0, "train.ema_decay": 0.9}
    peaks, probe = [], Stepper.probe
    monkeypatch.setattr(Stepper, "probe", lambda stepper: (probe(stepper), peaks.append(stand_in.take_peak())))
    training = gpu.load(job, BRIEF | changes)
    gc.collect()
    stand_in.take_peak()
    training.run()
    assert 0.8 * peaks[0] < stand_in.take_peak() <= peaks[0]


def test_varying_captions_do_not_keep_t5_on_the_card(gpu, job_on):
    changes = BRIEF | {"data.shuffle_tags": True}
    streamed = gpu.train(job_on("flux"), changes)
    blocks = streamed.session.family.component("text_encoder_2").encoder.block
    assert not any(weight.untyped_storage().nbytes() for weight in blocks.parameters() if weight.dim() > 1)
    assert identical(streamed.tensors, gpu.train(job_on("flux"), changes | {"train.offload": False}).tensors)


def test_a_host_that_cannot_pin_the_blocks_says_so_and_trains_alike(gpu, text_job, monkeypatch):
    changes = BRIEF | {"train.offload": True}
    pinned = gpu.train(text_job, changes)
    monkeypatch.setattr(card_memory, "PINNED_SHARE", 0)
    unpinned = gpu.train(text_job, changes)
    assert (pinned.warnings, unpinned.warnings) == ([], ["offload_unpinned"])
    assert identical(unpinned.tensors, pinned.tensors)


def test_quantised_blocks_that_fill_the_host_are_pinned_in_their_own_place(gpu, text_job, monkeypatch):
    full = psutil.virtual_memory()._replace(available=0)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: full)
    changes = BRIEF | {"train.offload": True, "train.quantize": "fp8"}
    monkeypatch.setattr(card_memory, "PROCESS_BYTES", 0)  # all that this process holds is taken for weights
    assert gpu.train(text_job, changes).warnings == []
    monkeypatch.setattr(card_memory, "PROCESS_BYTES", full.total)
    assert gpu.train(text_job, changes).warnings == ["offload_unpinned"]
