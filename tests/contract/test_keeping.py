"""A base that is kept from job to job, and quantised weights that are kept on disk, change no bit."""

import os
import shutil
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from torch import nn

from tests.support import architectures
from tests.support.keeping import BRIEF, UNCHECKED, WarmWorker
from tests.support.local import identical
from trainer import JobError
from trainer.adapters import quantise
from trainer.host import quantised_cache
from trainer.host.quantised_cache import cache_folder, give_way, room_for
from trainer.supervisor.launcher import Launcher
from trainer.supervisor.monitor.room import disk_shortages
from trainer.worker.keeping import kept
from trainer.worker.keeping.outlines import checksum, outline_of
from trainer.worker.keeping.tidying import NotAsBefore, settings_restored
from trainer.worker.keeping.watch import NeedsReading, WeightWatch
from trainer.worker.runtime.device import Device

FP8 = {"train.quantize": "fp8"}


@pytest.fixture
def warm(bench, monkeypatch):
    monkeypatch.setattr(quantised_cache, "RESERVE", 0)
    monkeypatch.setattr(kept, "HOST_RESERVE", 0)
    return WarmWorker(bench, monkeypatch)


@pytest.fixture
def conversions(monkeypatch):
    """One entry for each layer that is quantised."""
    done, convert = [], quantise._convert
    monkeypatch.setattr(quantise, "_convert", lambda *arguments: done.append(1) or convert(*arguments))
    return done


def test_a_sequence_of_language_jobs(warm, text_job):
    sequence = [
        ({"lora.targets": ["q_proj", "lm_head"], "train.gradient_checkpointing": True}, False),
        ({"lora.rank": 2, "train.seed": 5, "samples.prompts": ["a"], "samples.max_new_tokens": 2}, True),
        ({"lora.method": "lokr", "lora.dropout": 0.0}, True),
        ({"lora.new_tokens": ["<new>"]}, False),  # it changes the tables
        ({}, False),
        ({"lora.dora": True}, False),  # it reads the weights
        (FP8 | {"lora.targets": ["v_proj"]}, False),
        (FP8 | {"lora.rank": 8}, True),
        ({"train.quantize": "4bit"}, False),
        ({"train.quantize": "4bit", "train.gradient_checkpointing": True}, True),
        ({"train.precision": "bf16"}, False),
    ]
    assert [(changes, warm.run(text_job, changes)) for changes, _ in sequence] == sequence


def test_every_family_is_kept(warm, family_job):
    brief = {"train.steps": 1, "train.batch_size": 1}
    assert not warm.run(family_job, brief | {"train.gradient_checkpointing": True, "lora.rank": 2}, cold=UNCHECKED)
    assert warm.run(family_job, brief | {"train.seed": 3}, is_last=True)


def test_a_denoiser_is_kept_beside_a_text_encoder_that_is_trained(warm, image_job):
    tuned = FP8 | {"lora.text_encoder": True}
    cold = warm.cold(image_job, tuned)
    assert [warm.run(image_job, tuned, cold) for _ in range(2)] == [False, True]


@pytest.mark.parametrize("kind", ["gpt2", "qwen3_moe"])
def test_transposed_layers_and_experts_are_kept_quantised(warm, text_job, tmp_path, kind):
    job = text_job | {"model": {"name": str(architectures.tiny(tmp_path / kind, kind))}}
    cold = warm.cold(job, FP8)
    assert [warm.run(job, FP8, cold, is_last=bool(turn)) for turn in range(2)] == [False, True]


def test_weights_that_changed_in_memory_or_on_disk_are_read_again(warm, text_job, llama, tmp_path):
    def change_a_weight(session):
        session.family.model.get_input_embeddings().weight.data[3, 3] += 1

    job = text_job | {"model": {"name": str(shutil.copytree(llama, tmp_path / "model"))}}
    cold = warm.cold(job)
    assert not warm.run(job, cold=cold, meddle=change_a_weight)
    assert not warm.run(job, cold=cold)

    file = tmp_path / "model" / "model.safetensors"
    save_file({name: tensor * 2 for name, tensor in load_file(file).items()}, other := tmp_path / "other")
    other.replace(file)
    assert not warm.run(job)


def test_a_tokenizer_that_was_read_ahead_is_new_and_follows_its_files(warm, text_job, llama, tmp_path):
    job = text_job | {"model": {"name": str(shutil.copytree(llama, tmp_path / "model"))}}
    plain = warm.cold(job)
    warm.run(job, {"lora.new_tokens": ["what"]}, cold=UNCHECKED)
    ready, sessions = warm.kept.read_ahead["tokenizer"].value, []
    warm.run(job, cold=plain, meddle=sessions.append)
    assert sessions[0].family.renderer.tokenizer is ready is not warm.kept.read_ahead["tokenizer"].value

    template = tmp_path / "model" / "chat_template.jinja"
    template.write_text("Be brief." + template.read_text())
    assert not identical((changed := warm.cold(job))[0], plain[0])
    assert warm.run(job, cold=changed)


@pytest.mark.slow
def test_an_assistant_adapter_comes_and_goes_on_a_kept_base(warm, bench, job_on, tmp_path):
    job, brief = job_on("z_image"), FP8 | {"train.steps": 1, "train.batch_size": 1}
    training = bench.train(job, BRIEF | brief)
    plain = training.tensors, training.of("started")[0]["layout"]
    assisted = brief | {"model.assistant_adapter": str(shutil.copy(training.files[0], tmp_path))}
    cold = warm.cold(job, assisted)
    assert not identical(cold[0], plain[0])
    assert not warm.run(job, assisted, cold)
    assert warm.run(job, brief, plain) and warm.run(job, assisted, cold)


def test_a_host_with_no_room_for_the_encoders_too_drops_the_base(warm, image_job, monkeypatch):
    cold = warm.cold(image_job)
    warm.run(image_job, cold=cold)
    monkeypatch.setattr(kept, "usable_memory", lambda reclaimable: reclaimable)
    monkeypatch.setattr(kept.psutil, "swap_memory", lambda: SimpleNamespace(free=0))
    assert not warm.run(image_job, cold=cold)


def test_a_new_worker_quantises_only_the_layers_whose_files_are_damaged(warm, text_job, conversions):
    def converted_by_a_new_worker(changes, cold):
        warm.kept.drop()
        conversions.clear()
        warm.run(text_job, changes, cold)
        return len(conversions)

    cold = warm.cold(text_job, FP8)
    assert converted_by_a_new_worker(FP8, cold) == 14
    assert converted_by_a_new_worker(FP8, cold) == 0
    more = FP8 | {"lora.new_tokens": ["<new>"], "lora.rank": 2}
    assert converted_by_a_new_worker(more, warm.cold(text_job, more)) == 0

    flipped, cut, gone, misplaced, other, *_ = sorted(cache_folder().glob("*/*"))
    flipped.write_bytes((content := flipped.read_bytes())[:-1] + bytes([content[-1] ^ 1]))
    cut.write_bytes(cut.read_bytes()[:-9])
    gone.unlink()
    shutil.copy(other, misplaced)
    assert converted_by_a_new_worker(FP8, cold) == 4
    assert converted_by_a_new_worker(FP8, cold) == 0


@pytest.mark.parametrize("obstacle", ["switched off", "too small", "unwritable"])
def test_a_job_runs_whatever_is_in_the_way_of_the_cache(warm, text_job, monkeypatch, obstacle):
    cache_folder().parent.mkdir(exist_ok=True)
    if obstacle == "unwritable":
        cache_folder().touch()
    else:
        monkeypatch.setenv("TRAIN_LORA_QUANTISED_GB", "0" if obstacle == "switched off" else "0.000004")
    warm.run(text_job, FP8)
    assert len(list(cache_folder().glob("*/*"))) in {"too small": range(1, 14)}.get(obstacle, [0])


def test_the_longest_unused_model_makes_room_for_another_and_all_do_for_a_job(monkeypatch, tmp_path):
    for age, name in enumerate(["new", "middle", "old"]):
        (cache_folder() / name).mkdir(parents=True)
        (cache_folder() / name / "layer").write_bytes(bytes(100))
        os.utime(cache_folder() / name, (1000 - age, 1000 - age))

    def left():
        return sorted(path.name for path in cache_folder().iterdir())

    monkeypatch.setattr(quantised_cache, "RESERVE", 0)
    monkeypatch.setattr(quantised_cache, "LEAST_FREE", 0)
    monkeypatch.setenv("TRAIN_LORA_QUANTISED_GB", "350e-9")
    assert room_for(cache_folder() / "another", 100) and left() == ["middle", "new"]
    give_way(tmp_path, 1)
    assert left() == ["middle", "new"]
    assert disk_shortages({tmp_path: 1e18}) and not left()


@pytest.mark.parametrize("value", ["soon", "-1", "nan"])
def test_a_wrong_limit_is_named(monkeypatch, value):
    monkeypatch.setenv("TRAIN_LORA_KEEP_SECONDS", value)
    with pytest.raises(JobError, match="TRAIN_LORA_KEEP_SECONDS"):
        Launcher(keep_spare=True)


@pytest.mark.parametrize(
    ("action", "is_used", "is_as_loaded"),
    [
        (lambda layer: (layer.weight.T.shape, len(layer.weight), layer.requires_grad_(False)), False, True),
        (lambda layer: layer.weight.norm(), True, True),
        (lambda layer: torch.cat([torch.ones(1, 3), layer.weight.detach()]), True, True),
        (lambda layer: layer.weight.data.__setitem__(0, 1), True, False),
        (lambda layer: layer.weight.detach().T.mul_(2), True, False),
        (lambda layer: torch.add(torch.ones(2, 3), 1, out=layer.weight.data), True, False),
        (lambda layer: nn.init.zeros_(layer.weight), True, False),
        (lambda layer: setattr(layer.weight, "data", layer.weight.data * 2), True, False),
    ],
)
def test_the_watch_sees_each_way_of_using_a_weight(action, is_used, is_as_loaded):
    layer, watch = nn.Linear(3, 2), WeightWatch()
    outline = outline_of(layer)
    watch.add("real", layer, is_outline=False)
    watch.add("outline", outline, is_outline=True)
    with watch:
        action(layer)
        if is_used:
            with pytest.raises(NeedsReading):
                action(outline)
        else:
            action(outline)
    assert ("real" in watch.used, watch.identify(layer.weight) is not None) == (is_used, is_as_loaded)


@given(st.binary(min_size=1, max_size=50), st.integers(0, 9), st.integers(0, 399))
def test_a_checksum_ignores_where_the_bytes_lie_and_sees_any_bit(content, offset, bit):
    tensor = torch.tensor(list(content), dtype=torch.uint8)
    moved = torch.cat([tensor.new_zeros(offset), tensor])[offset:]
    assert checksum(moved) == checksum(tensor)
    moved[bit // 8 % len(content)] ^= 1 << bit % 8
    assert checksum(moved) != checksum(tensor)


def test_the_settings_of_a_job_are_set_back_or_end_the_process():
    device, state = Device(torch.device("cpu"), "fp32"), torch.get_rng_state()
    with settings_restored(device):
        os.environ["OF_ONE_JOB"] = "secret"
        torch.manual_seed(5)
        torch.use_deterministic_algorithms(True)
    assert "OF_ONE_JOB" not in os.environ and torch.equal(torch.get_rng_state(), state)
    assert not torch.are_deterministic_algorithms_enabled()
    with pytest.raises(NotAsBefore, match="gradients"), torch.enable_grad(), settings_restored(device):
        torch.set_grad_enabled(False)
