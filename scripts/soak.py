"""Real jobs under random faults against a real S3 server: python -m scripts.soak [FAULTS] [SEED]

The faults are dealt out evenly over tiny jobs of every family, objective and adapter method. Every job must finish with
the adapter of an unbroken run. A machine's restart has empty scratch space. EVERY_FAMILY=1 adds the families' variants.
"""

import argparse
import os
import random
import signal
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

os.environ |= {"OMP_NUM_THREADS": "1", "USE_HUB_KERNELS": "0", "HF_HUB_OFFLINE": "1"}  # before the libraries read them

from safetensors.torch import load_file

from tests.support import architectures, models, plants, preferences, vision_models
from tests.support.jobs import Fleet
from tests.support.local import Workbench, identical
from tests.support.servers import AWS, BUCKET, Proxy, s3_server
from tests.support.tiny import Tiny, further_families, tiny_models
from trainer.entry.drill.run import damage_newest_checkpoint
from trainer.recipe.documents import apply_overrides

OF_THE_STORE = {"503s": 503, "resets": "reset", "lost answers": "lose", "stalled request": "stall"}
OF_THE_WORKER = {"worker killed": signal.SIGKILL, "worker frozen": signal.SIGSTOP}
OF_THE_MACHINE = {"machine killed": signal.SIGKILL, "checkpoint damaged": signal.SIGKILL, "SIGTERM": signal.SIGTERM}
STEPS = 60
SETTINGS = {"train.steps": STEPS, "train.learning_rate": 1e-3}
SUPERVISION = {"heartbeat": {"every_seconds": 1, "stall_seconds": 10}, "checkpoint": {"every_steps": 2, "keep": 5}}


def text_job(rows, folder):
    return models.small_job(models.language_model(folder / "model"), models.write_rows(folder / "rows.jsonl", rows))


def experts_job(folder):
    model = architectures.tiny(folder, "qwen3_moe", num_experts_per_tok=3)
    job = models.small_job(model, models.write_rows(folder / "rows.jsonl", models.sums(7)))
    return apply_overrides(job, {"lora.targets": architectures.EXPERTS})


def vision_job(folder):
    model = vision_models.vision_model(folder / "model", "idefics3")
    return models.small_job(model, vision_models.write_pictured_rows(folder / "data").parent)


def image_job(tiny, folder):
    job = models.small_job(tiny.write(folder / "model"), models.write_photos(folder / "photos"))
    return apply_overrides(job, {"data.resolution": 32} | tiny.settings(folder))


def with_method(name):
    return Tiny(models.stable_diffusion, lambda folder: {"lora.method": name, "lora.dropout": 0})


IMAGE_KINDS = {name: Tiny(write) for name, write in models.IMAGE_MODELS.items()}
IMAGE_KINDS |= {name: with_method(name) for name in ("lokr", "loha")}
IMAGE_KINDS |= {name: tiny_models()[name] for name in further_families()}
KINDS = {
    "text": partial(text_job, models.sums(7)),
    "dpo": partial(text_job, preferences.pairs(7)),
    "kto": partial(text_job, preferences.verdicts(7)),
    "experts": experts_job,
    "vision": vision_job,
    **{name: partial(image_job, tiny) for name, tiny in IMAGE_KINDS.items()},
}


def upset_store(proxy, fault, draw):
    """Makes the next few requests fail, and returns whether that happened within 20 seconds."""
    left, met = [fault] * (1 if fault == "stall" else draw.randint(1, 6)), threading.Event()

    def rule(request):
        if len(left) == 1:
            met.set()
        return left.pop() if left else None

    proxy.rule = rule
    return met.wait(20)


def run_job(jobs, proxy, draw, wanted, restarts):
    """Strikes up to `wanted` times. Returns the faults that met the job, and its last event."""

    def start():
        changes, worker = {"output": str(jobs.folder / "output")}, f"machine-{draw.random()}"
        return jobs.start(changes, plant=plants.pace(0.1), AWS_ENDPOINT_URL=proxy.url, worker=worker)

    child, since, struck = start(), 0, Counter()
    while struck.total() < wanted and (durable := child.until("checkpoint", lambda data: data["step"] > since)):  # noqa: B023
        if durable["step"] > STEPS - 10:
            break
        time.sleep(draw.uniform(0, 0.3))
        fault = draw.choice([*OF_THE_WORKER, *OF_THE_MACHINE] if draw.random() < restarts else [*OF_THE_STORE])
        since = durable["step"]
        if fault in OF_THE_STORE:
            if upset_store(proxy, OF_THE_STORE[fault], draw):
                struck[fault] += 1
        elif not child.workers():
            continue
        elif fault in OF_THE_WORKER:
            child.signal_workers(OF_THE_WORKER[fault])
            if child.until("started"):
                struck[fault] += 1
        else:
            child.signal_all(OF_THE_MACHINE[fault])
            child.finish()
            if fault == "checkpoint damaged" and not damage_newest_checkpoint(jobs.job, draw):
                fault = "machine killed"
            struck[fault] += 1
            child = start()
    while child.finish() in (75, 77):
        child = start()
    return struck, child.events[-1]


def soak(kind, recipe, reference, wanted, options, folder, url):
    """Runs jobs of one kind until they have met `wanted` faults. Returns those, and how the jobs ended."""
    draw, struck, endings = random.Random(f"{options.seed} {kind}"), Counter(), Counter()
    while struck.total() < wanted and not endings["lost"]:
        (own := folder / f"job-{endings.total()}").mkdir()
        with Proxy(url) as proxy, Fleet(own, f"s3://{BUCKET}/{kind}/{own.name}", recipe) as jobs:
            faults, outcome = run_job(jobs, proxy, draw, wanted - struck.total(), options.restarts)
        if outcome["type"] != "job.succeeded":
            ending = "lost"
        elif all(identical(load_file(path), load_file(own / "output" / path.name)) for path in reference):
            ending = "identical"
        else:
            ending = "changed"
        struck += faults
        endings[ending] += 1
        print(f"{kind}: {ending} after {dict(faults)}", outcome if ending == "lost" else "", flush=True)
    return struck, endings


def unbroken_files(recipe, folder):
    """Trained in this process, which spares a worker's start."""
    files = Workbench(folder, probes=False).train(recipe, {"checkpoint.every_steps": None}).files
    return [path for path in map(Path, files) if path.suffix == ".safetensors"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("faults", nargs="?", type=int, default=200)
    parser.add_argument("seed", nargs="?", type=int, default=0)
    parser.add_argument("--at-once", type=int, default=2 * os.cpu_count(), help="jobs; each waits much of its time")
    parser.add_argument("--restarts", type=float, default=0.5, help="the share of faults that force one, which is slow")
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=list(KINDS))
    options, tasks, began = parser.parse_args(), [], time.monotonic()
    kinds = options.kinds
    shares = Counter(kinds[number % len(kinds)] for number in range(options.faults))
    with tempfile.TemporaryDirectory() as temporary, s3_server(f"{temporary}/s3") as url:
        os.environ |= AWS | {"AWS_ENDPOINT_URL": url, "TRAIN_LORA_WORKDIR": f"{temporary}/work"}
        os.environ |= plants.planted_in_every_test()  # a shorter host check, since starts take most of the time
        with ThreadPoolExecutor(options.at_once) as pool:
            for kind, share in shares.items():
                (folder := Path(temporary, "kinds", kind)).mkdir(parents=True)
                recipe = apply_overrides(KINDS[kind](folder), SETTINGS) | SUPERVISION
                reference = unbroken_files(recipe, folder)
                tasks.append(pool.submit(soak, kind, recipe, reference, share, options, folder, url))
    struck, endings = (sum(counts, Counter()) for counts in zip(*(task.result() for task in tasks), strict=True))
    print(f"{struck.total()} faults {dict(struck)}; jobs of {len(shares)} kinds: {dict(endings)}")
    print(f"It took {time.monotonic() - began:.0f} s")
    return set(endings) != {"identical"}


if __name__ == "__main__":
    sys.exit(main())
