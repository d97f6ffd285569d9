"""The whole command line on CUDA, with real workers."""

import json
import signal
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.support import plants
from tests.support.jobs import command, warnings
from tests.support.local import identical
from trainer.host.nvml import device_environments, read_card


def test_a_killed_job_resumes_on_another_machine_to_the_same_files(on_gpu, gpu, family_job):
    brevity = {"inference_steps": 1} if "resolution" in family_job["data"] else {"max_new_tokens": 2}
    family_job["samples"] = family_job.get("samples", {}) | {"prompts": ["a"], **brevity}
    family_job["data"]["validation"] = 0.2
    family_job["train"] |= {"steps": 3, "precision": "bf16", "processes": 1}
    jobs, unbroken = on_gpu(family_job), gpu.train(family_job)

    first = jobs.start(plant=plants.at_step(3, plants.block))
    assert first.until("checkpoint", lambda data: data["step"] == 2), first.events[-1:]
    first.signal_all(signal.SIGKILL)
    first.finish()
    second = jobs.run({"output": "out"}, by_id=True)

    assert [start["from_step"] for start in second.of("started")] == [2]
    assert set(warnings(first) + warnings(second)) == set(unbroken.warnings)
    for observation in ("validation", "sample"):
        assert [event["step"] for event in first.of(observation) + second.of(observation)] == [0, 3]
    for path in unbroken.files:
        if path.suffix == ".safetensors":
            assert identical(load_file(Path("out", path.name)), load_file(path))


def test_the_benchmark_measures_the_card():
    found = json.loads(command("bench", "--json").stdout)
    assert (found["kind"], found["correct"], found["device"]) == ("cuda", True, torch.cuda.get_device_name())
    assert found["precision"] == ("bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16")
    assert min(found["tflops"], found["memory_gb_per_second"], found["copy_gb_per_second"]) > 0


def test_the_benchmark_reads_the_driver(real_card):
    found = json.loads(command("bench", "--json").stdout)
    assert min(found["tflops"], found["memory_gb_per_second"], found["copy_gb_per_second"]) > 1
    assert found["nvml"]["driver"] == read_card(found["gpu_uuid"])["driver"]
    assert len(device_environments()) == torch.cuda.device_count()


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_killed_rank_changes_nothing(on_gpu, any_job):
    any_job["train"]["processes"] = 2
    kill = [plants.pace(0.2), plants.at_step(6, plants.on_rank(1, plants.once(plants.die)))]
    runs = [on_gpu(any_job, "unbroken").run(), on_gpu(any_job, "killed").run(plant=kill)]
    assert [[start["ranks"] for start in run.of("started")] for run in runs] == [[2], [2, 2]]
    assert len({run.of("succeeded")[0]["artifacts"][0]["sha256"] for run in runs}) == 1
