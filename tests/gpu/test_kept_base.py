"""A base that stays on the card from job to job."""

import pytest
import torch

from tests.support import models
from tests.support.keeping import BRIEF, Service, WarmWorker
from trainer.host import quantised_cache
from trainer.worker.keeping import kept
from trainer.worker.keeping.shelf import KeepingShelf

BF16 = {"train.precision": "bf16"}


@pytest.fixture
def warm(gpu, monkeypatch):
    monkeypatch.setattr(quantised_cache, "RESERVE", 0)
    monkeypatch.setattr(kept, "HOST_RESERVE", 0)
    return WarmWorker(gpu, monkeypatch)


@pytest.mark.parametrize("quantize", [None, "fp8", "4bit"])
def test_a_base_goes_from_the_card_to_the_host_and_back_unchanged(warm, text_job, quantize):
    base = BF16 | {"train.quantize": quantize, "train.steps": 1}
    assert not warm.run(text_job, base | {"lora.rank": 2})
    whole = warm.kept.card_bytes
    assert whole and not warm.kept.host_bytes

    assert warm.run(text_job, base | {"train.offload": True, "train.gradient_checkpointing": True})
    warm.kept.unpin()
    assert warm.kept.host_bytes and warm.kept.host_bytes + warm.kept.card_bytes == whole
    assert not any(values.is_cpu and values.is_pinned() for values, _ in warm.kept.weights.values())

    cold = warm.cold(text_job, base)
    assert warm.run(text_job, base, cold, is_last=True) and warm.kept.card_bytes == whole
    if quantize:  # and from the disk
        warm.kept.drop()
        assert not warm.run(text_job, base, cold)


def test_encoders_find_the_card_as_empty_as_on_a_cold_worker(warm, job_on, monkeypatch):
    job, changes = job_on("flux"), BF16 | {"train.quantize": "fp8", "train.steps": 1}
    cold, in_use, read = warm.cold(job, changes), [], KeepingShelf._read

    def note_the_first(shelf, name, work):
        return read(shelf, name, lambda: in_use.append(torch.cuda.memory_allocated()) or work())

    warm.run(job, changes, cold, is_last=True)  # its tidying frees what earlier jobs of this process left on the card
    warm.kept.drop()
    monkeypatch.setattr(KeepingShelf, "_read", note_the_first)
    assert not warm.run(job, changes, cold, is_last=True) and warm.kept.card_bytes
    on_a_cold_worker = in_use[0]
    in_use.clear()
    assert warm.run(job, changes, cold) and in_use[0] == on_a_cold_worker


def test_a_service_counts_its_kept_base_as_free_and_gives_a_cold_workers_bits(gpu, text_job, tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 1024}
    job = text_job | {"model": {"name": str(models.language_model(tmp_path / "wide", **sizes))}}
    changes = BF16 | {"host.device": "cuda", "train.processes": 1, "train.quantize": "fp8", "train.steps": 1}
    with Service(tmp_path) as service:
        assert service.run(job, changes | {"lora.rank": 2, "train.offload": True}) == "succeeded"
        free = service.host["free_memory_gb"]
        for more in ({"train.seed": 1}, {"train.compile": "aot_eager"}):
            worker = service.workers()[0]
            assert service.run(job, changes | more) == "succeeded" and not service.read
            assert service.host["free_memory_gb"] == pytest.approx(free, abs=1)
            assert service.has_made(gpu.train(job, BRIEF | changes | more))
        assert not worker.is_running()  # it has compiled
