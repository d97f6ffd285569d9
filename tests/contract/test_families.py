"""What every family must do, on the real model classes at small size."""

import copy
import shutil

import pytest
import torch

from tests.support.local import identical


def losses(training):
    return [step["loss"] for step in training.of("step")]


def validated_on_itself(data, folder):
    """Held-out images may not share the files of the training images' controls, so they get copies."""
    controls = data.get("control") or []
    sources = controls if isinstance(controls, list) else [controls]
    copies = [str(shutil.copytree(source, folder / f"held-out-{n}")) for n, source in enumerate(sources)]
    return {"validation": data["source"]} | ({"validation_control": copies} if copies else {})


def test_a_resume_from_any_step_ends_bit_identical(bench, family_job):
    changes = {"train.micro_batch_size": 1, "train.steps": 6}
    unbroken = bench.train(family_job, changes)
    assert list(unbroken.checkpoints) == list(range(1, 7))
    for step, checkpoint in unbroken.checkpoints.items():
        resumed = bench.train(family_job, changes, checkpoint)
        assert losses(resumed) == losses(unbroken)[step:]
        assert identical(resumed.tensors, unbroken.tensors)


def test_saving_validating_and_sampling_change_nothing(bench, family_job, tmp_path):
    unvalidated = copy.deepcopy(family_job)
    family_job["data"] |= validated_on_itself(family_job["data"], tmp_path)
    samples = {"prompts": ["a dog"], "every_steps": 5, "max_new_tokens": 3, "inference_steps": 2}
    samples |= family_job.get("samples", {})
    watched = bench.train(family_job, {"train.validation_steps": 4, "samples": samples})
    unwatched = bench.train(unvalidated, {"checkpoint.every_steps": None})
    assert [message["step"] for message in watched.of("sample")] == [0, 5, 10, 12]
    assert [message["step"] for message in watched.of("validation")] == [0, 4, 8, 12]
    assert watched.of("validation")[-1]["loss"] < watched.of("validation")[0]["loss"]
    assert identical(watched.tensors, unwatched.tensors)


@pytest.mark.parametrize("layout", [{"train.micro_batch_size": 1}, {"train.gradient_checkpointing": True}])
def test_the_memory_layout_changes_only_rounding(bench, family_job, layout):
    family_job["train"] |= {"batch_size": 4, "steps": 4}
    expected = losses(bench.train(family_job))
    assert len(expected) == 4
    assert losses(bench.train(family_job, layout)) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("change", [{"train.seed": 1}, {"lora.dropout": 0}])
def test_the_seed_and_dropout_matter(bench, family_job, change):
    family_job["train"]["steps"] = 3
    assert not identical(bench.train(family_job, change).tensors, bench.train(family_job).tensors)


def test_the_adapter_stays_fp32_on_a_half_precision_base(bench, family_job):
    family_job["train"] |= {"precision": "bf16", "steps": 4}
    samples = {"prompts": ["a"], "every_steps": 3, "max_new_tokens": 2, "inference_steps": 1}
    family_job["samples"] = samples | family_job.get("samples", {})
    unbroken = bench.train(family_job)
    resumed = bench.train(family_job, checkpoint=unbroken.checkpoints[2])
    assert {tensor.dtype for tensor in resumed.tensors.values()} == {torch.float32}
    assert "sample_failed" not in resumed.warnings
    assert identical(resumed.tensors, unbroken.tensors)


def test_a_job_starts_from_any_exported_file_whatever_its_alpha(bench, family_job, tmp_path):
    family_job["data"] |= validated_on_itself(family_job["data"], tmp_path)
    first = bench.train(family_job, {"train.steps": 4})
    adapters = [path for path in first.files if path.suffix == ".safetensors"]
    adapters = [path for path in adapters if "_noise.kohya" not in path.name]  # one expert's file is refused
    assert adapters
    for path in adapters:
        second = bench.train(family_job, {"lora.init_from": str(path), "lora.alpha": 2, "train.steps": 1})
        assert second.of("validation")[0]["loss"] == pytest.approx(first.of("validation")[-1]["loss"], rel=1e-5)
