"""Real jobs on this machine's GPUs, with generated models. scripts/gpu_checks.sh runs each trial as a part."""

import argparse
import json
import statistics
import tempfile
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from itertools import pairwise
from pathlib import Path

import torch
from safetensors.torch import load

from tests.support import models, plants
from tests.support.jobs import Fleet, last, warnings

WARM_UP_STEPS, TIMED_STEPS = 4, 20
# A few blocks of Llama-8B and of Flux, the latter's two kinds in their real proportion.
LLAMA_BLOCKS = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8}
LLAMA_BLOCKS |= {"head_dim": 128, "max_position_embeddings": 2048}
FLUX_BLOCKS = {"num_single_layers": 2, "num_attention_heads": 24, "attention_head_dim": 128}
FLUX_BLOCKS |= {"axes_dims_rope": (16, 56, 56)}


def small_jobs(folder, device):
    rows, photos = models.write_rows(folder / "rows.jsonl", models.sums(9)), models.write_photos(folder / "photos")
    text = models.small_job(models.language_model(folder / "llama"), rows)
    image = models.small_job(models.flux(folder / "flux"), photos)
    image["data"]["resolution"] = 32
    text["host"]["device"] = image["host"]["device"] = device
    return {"llama": text, "flux": image}


def wide_jobs(folder):
    """Rows of 2,048 tokens, and images with the 4,096 patches that Flux sees at 1,024 pixels."""
    rows = models.write_rows(folder / "rows.jsonl", [{"text": f"{n} and so on " * 200} for n in range(8)])
    text = models.small_job(models.language_model(folder / "llama", **LLAMA_BLOCKS), rows)
    text["data"]["max_length"] = 2048
    photos = models.write_photos(folder / "photos", [(512, 512)] * 4)
    image = models.small_job(models.flux(folder / "flux", **FLUX_BLOCKS), photos)
    image["data"]["resolution"] = 512
    text["host"]["device"] = image["host"]["device"] = "cuda"
    return {"llama": text, "flux": image}


def fleet(folder, recipe):
    own = Path(tempfile.mkdtemp(dir=folder))
    return Fleet(own, str(own / "store"), recipe)


def gate(folder, device):
    """This host passes the gate, and is refused by a floor that no card reaches."""
    recipe = small_jobs(folder, device)["llama"]
    with fleet(folder, recipe) as jobs:
        for precision in ("auto", "fp32"):
            measured = jobs.ask("bench", "--precision", precision, "--json")
            print(measured.stdout, measured.stderr, end="")
            assert (measured.returncode, json.loads(measured.stdout)["kind"]) == (0, device)
        assert last(jobs.run())["artifacts"]
    with fleet(folder, recipe) as jobs:
        print("refused:", last(jobs.run({"host.min_tflops": 1e6}, expect=76))["error"]["message"])


def shard(folder, device):
    """Two sharded ranks, of which one is killed, arrive where two unbroken replicas do."""
    if device == "cuda" and torch.cuda.device_count() < 2:
        print("Skipped: sharding needs two GPUs")
        return
    kill = [plants.pace(0.2), plants.at_step(6, plants.on_rank(1, plants.once(plants.die)))]
    for name, recipe in small_jobs(folder, device).items():
        recipe["train"] |= {"processes": 2, "batch_size": 3, "micro_batch_size": 1, "learning_rate": 1e-3}
        recipe["train"]["gradient_checkpointing"] = name == "flux"
        recipe["data"]["validation"] = 0.2
        recipe["samples"] = {"prompts": ["a"], "inference_steps" if name == "flux" else "max_new_tokens": 2}
        adapters = []
        for is_sharded in (False, True):
            with fleet(folder, recipe) as jobs:
                run = jobs.run({"train.shard": is_sharded}, plant=kill if is_sharded else None)
                adapters.append(load(jobs.job.store.get(last(run)["artifacts"][0]["key"])))
            assert ("worker_killed" in warnings(run)) == is_sharded and "sample_failed" not in warnings(run)
        difference = max((adapters[0][key] - adapters[1][key]).abs().max().item() for key in adapters[0])
        print(f"{name}: the sharded adapter differs from the replicated one by at most {difference:.1e}")
        torch.testing.assert_close(*adapters, rtol=0, atol=2e-4)


def bits(folder, device):
    """At real widths, where other kernels run than for tiny models, a killed job still ends on the same bits."""
    kill = [plants.pace(0.2), plants.at_step(6, plants.once(plants.die))]

    def compare(case):
        name, recipe, is_compiled = case
        changes = {"train.processes": 1, "train.learning_rate": 1e-4, "lora.rank": 16, "train.compile": is_compiled}
        hashes = []
        for plant in (None, kill):
            with fleet(folder, recipe) as jobs:
                run = jobs.run(changes, plant=plant)
            assert ("worker_killed" in warnings(run)) == bool(plant)
            hashes.append(last(run)["artifacts"][0]["sha256"])
        print(f"{name}{', compiled' * is_compiled}: {'the same' if len(set(hashes)) == 1 else 'OTHER'} bits")
        return len(set(hashes)) == 1

    recipes = wide_jobs(folder) if device == "cuda" else small_jobs(folder, device)
    with ThreadPoolExecutor(4) as pool:
        assert all(list(pool.map(compare, [(*job, flag) for job in recipes.items() for flag in (False, True)])))


def timing(folder, device):
    """What `train.deterministic` costs."""
    changes = {"train.steps": WARM_UP_STEPS + TIMED_STEPS, "train.processes": 1, "train.learning_rate": 1e-4}
    changes |= {"lora.rank": 16, "lora.dropout": 0, "checkpoint.every_steps": None}
    for name, recipe in (wide_jobs(folder) if device == "cuda" else small_jobs(folder, device)).items():
        seconds = {}
        for is_deterministic in (True, False):
            with fleet(folder, recipe) as jobs:
                run = jobs.run(changes | {"train.deterministic": is_deterministic})
            steps = [event for event in run.events if event["type"] == "job.progress"][WARM_UP_STEPS - 1 :]
            times = [datetime.fromisoformat(step["timestamp"]).timestamp() for step in steps]
            seconds[is_deterministic] = statistics.median(end - start for start, end in pairwise(times))
        print(
            f"{name} on {run.of('started')[0]['host']['device']}: {1000 * seconds[True]:.0f} ms a step, and "
            f"{1000 * seconds[False]:.0f} ms without train.deterministic ({seconds[False] / seconds[True] - 1:+.0%})"
        )


TRIALS = {"gate": gate, "bits": bits, "shard": shard, "timing": timing}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("trial", choices=TRIALS)
parser.add_argument("--rehearse", action="store_true", help="on the CPU, at small sizes")
arguments = parser.parse_args()
with tempfile.TemporaryDirectory() as temporary:
    TRIALS[arguments.trial](Path(temporary), "cpu" if arguments.rehearse else "cuda")
