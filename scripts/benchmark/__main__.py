"""train-lora beside its peers, on this machine's GPU or CPU: python -m scripts.benchmark GSM8K.jsonl [PART...]

Every trainer gets the same data, rank, layers, precision and batch, and they take turns. Medians are printed.
"""

import argparse
import gc
import itertools
import json
import os
import sys
import tempfile
import threading
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import median

import psutil
import torch

from scripts.benchmark import subjects
from scripts.benchmark.runs import Run
from tests.support import models
from tests.support.servers import AWS, BUCKET, s3_server
from trainer import run_job
from trainer.supervisor.launcher import Launcher
from trainer.supervisor.processes.process import HUGE_PAGES

HERE, GPU = Path(__file__).parent, torch.cuda.is_available()
PRECISION, RANK = "bf16" if GPU else "fp32", 16
ATTENTION = ["to_q", "to_k", "to_v", "to_out.0"]  # all that the DreamBooth script trains
TRANSFORMER = [*ATTENTION, "proj_in", "proj_out", "ff.net.0.proj", "ff.net.2"]  # kohya's layers, and our default


class Benchmark:
    def __init__(self, options, folder):
        self.options, self._folder, self._count = options, folder, itertools.count()
        if GPU:
            self._language_model = subjects.billion_parameter_model(self.fresh())
        else:
            from huggingface_hub import snapshot_download

            patterns = ["*.json", "*.txt", "model.safetensors"]
            self._language_model = snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=patterns)

    def fresh(self):
        (folder := self._folder / str(next(self._count))).mkdir()
        return folder

    def store(self, name=None):
        root = self._folder / "stores" if self.options.no_s3 else f"s3://{BUCKET}"
        return f"{root}/{name or self.fresh().name}"

    def recipe(self, model, data, lora=(), **train):
        settings = {"model": {"name": str(model)}, "data": data, "lora": {"rank": RANK, **dict(lora)}}
        settings["train"] = {"learning_rate": 1e-4, "precision": PRECISION, "processes": 1} | train
        (path := self.fresh() / "recipe.json").write_text(json.dumps(settings))
        return path

    def text_recipe(self, rows, distinct=None):
        lines = self.options.rows.read_text().splitlines(keepends=True)[:distinct]
        (source := self.fresh() / "rows.jsonl").write_text("".join(itertools.islice(itertools.cycle(lines), rows)))
        return self.recipe(self._language_model, {"source": str(source)}, epochs=1, batch_size=4)

    def ours(self, recipe, *flags, job=None, **options):
        """At its default settings, with empty scratch space."""
        line = [sys.executable, "-m", "trainer", recipe, "--json", "--store", self.store(job)]
        return Run([*line, *flags], {"TRAIN_LORA_WORKDIR": str(self.fresh())}, **options)

    def peer(self, script, *arguments, python=sys.executable, **options):
        return Run([python, HERE / "timed.py", script, *arguments], **options)

    def text_peer(self, name, recipe, folder=None, *more, **options):
        return self.peer(HERE / "text_peer.py", name, recipe, folder or self.fresh(), *more, **options)

    def in_turns(self, starters):
        rounds = [{name: start() for name, start in starters.items()} for _ in range(self.options.rounds)]
        return {name: [turn[name] for turn in rounds] for name in starters}

    def our_starters(self, recipe, variants=True):
        starters = {"train-lora": partial(self.ours, recipe)}
        for setting in self.options.variants if variants else ():
            starters[f"  {setting}"] = partial(self.ours, recipe, "--set", setting)
        return starters

    def text(self):
        recipe = self.text_recipe(480 if GPU else 48)
        starters = self.our_starters(recipe)
        starters |= {name: lambda name=name: self.text_peer(name, recipe) for name in self.options.text_peers}
        runs = self.in_turns(starters)
        show("Text: seconds for one pass", runs, "training")
        show("Text: seconds from launch to the first step", runs, "ready")
        show("  and to its end", runs, "first_step")
        show("Text: seconds a step", runs, "per_step")
        show("Text: peak GB of host memory", runs, "gigabytes")
        if GPU:
            show("Text: peak GB of GPU memory", runs, "card_gigabytes")

    def images(self):
        for name in ["sdxl"] if GPU else subjects.IMAGE_MODELS:
            side = subjects.image_model(name, model := self.fresh())
            photos = models.write_photos(self.fresh() / "1_sks dog", [(side, side)] * 8)
            for caption in photos.glob("*.txt"):
                caption.unlink()
            for layers, targets in (("transformer", TRANSFORMER), ("attention", ATTENTION)):
                data = {"source": str(photos), "caption": "sks dog", "resolution": side}
                recipe = self.recipe(model, data, {"targets": targets}, steps=self.options.image_steps, batch_size=2)
                if peers := self.image_peers(layers, recipe, model, photos, side):
                    runs = self.in_turns(self.our_starters(recipe, variants=layers == "transformer") | peers)
                    show(f"Images, {name} model, {layers} layers: seconds a step", runs, "per_step")
                    show("  and to the end of the first step", runs, "first_step")
                    if GPU:
                        show("  peak GB of GPU memory", runs, "card_gigabytes")

    def image_peers(self, layers, recipe, model, photos, side):
        options, peers = self.options, {}
        common = [f"--pretrained_model_name_or_path={model}", f"--resolution={side}", "--train_batch_size=2"]
        common += [f"--max_train_steps={options.image_steps}", f"--mixed_precision={'bf16' if GPU else 'no'}"]
        common += ["--learning_rate=1e-4", f"--output_dir={self.fresh()}"]
        if layers == "transformer":
            peers["diffusers loop"] = lambda: self.peer(HERE / "image_peer.py", recipe)
        if layers == "transformer" and options.kohya:
            script = options.kohya / ("sdxl_train_network.py" if GPU else "train_network.py")
            flags = [f"--train_data_dir={photos.parent}", "--network_module=networks.lora", f"--network_dim={RANK}"]
            flags += ["--network_train_unet_only", "--cache_latents", "--sdpa", "--max_data_loader_n_workers=0"]
            line = [HERE / "kohya_peer.py", script, model, *common, *flags]
            peers["kohya"] = lambda: self.peer(*line, python=options.kohya_python)
        if layers == "attention" and options.diffusers:
            path = options.diffusers / f"examples/dreambooth/train_dreambooth_lora{'_sdxl' * GPU}.py"
            own = [f"--instance_data_dir={photos}", "--instance_prompt=sks dog", f"--rank={RANK}"]
            peers["DreamBooth script"] = lambda: self.peer(path, *common, *own, python=options.diffusers_python)
        return peers

    def supervision(self):
        recipe = self.text_recipe(2000 if GPU else 160, distinct=1)  # equal steps
        bare = [sys.executable, "-m", "scripts.benchmark.unsupervised", recipe]
        runs = self.in_turns(
            {"supervised, on S3": lambda: self.ours(recipe), "bare": lambda: Run([*bare, self.fresh()], HUGE_PAGES)}
        )
        show("Supervision: seconds of training", runs, "training")
        shares = [(run.cpu_seconds[-1] - run.cpu_seconds[0]) / run.training for run in runs["supervised, on S3"]]
        print(f"  the supervisor used {median(shares):.1%} of a core")
        lost = [run.lost_to_checkpoints for run in runs["supervised, on S3"]]
        print(f"  steps beside checkpoints lost {median(lost):.1%} of the time ({min(lost):.1%} to {max(lost):.1%})")

    def warm(self):
        """As `serve` and `worker` run jobs: the last job's worker keeps the base, and a spare has done its imports."""
        recipe, launcher = self.text_recipe(400, distinct=1), Launcher(keep_spare=True)  # equal first steps
        launcher.warm()
        gc.freeze()  # a real supervisor has not imported torch, so its collections do not walk torch's objects
        lives = []
        for _ in range(self.options.rounds):
            before = [f"store={self.store()}", "train.epochs=null", "train.steps=1", "train.seed=1"]
            assert run_job(recipe, overrides=before, launcher=launcher).outcome == "succeeded"
            time.sleep(15)  # the new spare does its imports
            lives.append(self._killed_once(recipe, launcher))
        launcher.close()
        cold = [self.text_peer("trainer", recipe, kill_after=20) for _ in range(self.options.rounds)]
        for title, name in (("Warm worker: seconds to the first step", "started"), ("  and to its end", "progress")):
            ours = {kind: [life[at, name] for life in lives] for at, kind in ((1, "next job"), (2, "restart"))}
            show(title, {"trainer, cold": [run.times(name)[0] for run in cold], **ours})

    def _killed_once(self, recipe, launcher):
        """Seconds to the first event of each kind and attempt, from the call or from the kill."""
        stop, since, firsts = threading.Event(), {1: time.monotonic()}, {}

        def on_event(event):
            attempt, name = event["data"]["attempt"], event["type"].removeprefix("job.")
            if attempt in since:
                firsts.setdefault((attempt, name), time.monotonic() - since[attempt])
            if name == "checkpoint" and attempt == 1:
                workers = [child for child in psutil.Process().children() if "trainer.worker" in child.cmdline()]
                min(workers, key=psutil.Process.create_time).kill()
                since[2] = time.monotonic()
            if name == "checkpoint" and attempt == 2:
                stop.set()

        changes = [f"store={self.store()}", "checkpoint.every_steps=2"]
        run_job(recipe, overrides=changes, stop=stop, on_event=on_event, launcher=launcher)
        return firsts

    def faults(self):
        """The job takes Trainer five minutes when nothing happens. Both save every 15 seconds."""
        recipe = self.text_recipe(4 * round(300 * 12 / self.text_peer("trainer", self.text_recipe(48)).training))
        kept, runs = self.fresh(), {}
        for name, start in (
            ("train-lora", lambda: self.ours(recipe, job="killed", kill_after=60)),
            ("trainer", lambda: self.text_peer("trainer", recipe, kept, 15, kill_after=60)),
        ):
            runs[name] = [start()]
            while not runs[name][-1].finished:
                runs[name].append(start())
        show(
            "Killed every 60 s: seconds to finish",
            {name: [sum(run.seconds for run in lives)] for name, lives in runs.items()},
        )
        pauses = {
            name: [1000 * s for run in lives for s in run.values("checkpoint", "pause_seconds")]
            for name, lives in runs.items()
        }
        show("Milliseconds of pause for a checkpoint", pauses)


def show(title, runs, figure=None):
    values = {name: [getattr(run, figure) if figure else run for run in some] for name, some in runs.items()}
    first = median(next(iter(values.values())))
    print(title)
    for name, some in values.items():
        spread = f"{min(some):.3g} to {max(some):.3g}"
        print(f"  {name:30} {median(some):8.3f}  {median(some) / first:6.2f}x  ({spread})", flush=True)


PARTS = ["text", "images", "supervision", "warm", "faults"]
parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("rows", type=Path, help="GSM8K's training rows")
parser.add_argument("parts", nargs="*", default=PARTS, help=", ".join(PARTS))
parser.add_argument("--variants", nargs="*", default=[], help="further runs of ours, such as train.compile=true")
parser.add_argument("--no-s3", action="store_true", help="store in a folder, where there is no MinIO")
parser.add_argument("--rounds", type=int, default=3)
parser.add_argument("--image-steps", type=int, default=23)
parser.add_argument("--text-peers", nargs="*", default=["trainer", "trl", "trl-padding-free"])
for checkout in ("kohya", "diffusers"):
    parser.add_argument(f"--{checkout}", type=Path, help=f"a checkout of {checkout}, to include its script")
    parser.add_argument(
        f"--{checkout}-python", default=sys.executable, help="the interpreter that has its requirements"
    )
arguments = parser.parse_args()
with tempfile.TemporaryDirectory() as scratch, ExitStack() as servers:
    if not arguments.no_s3:
        os.environ |= AWS | {"AWS_ENDPOINT_URL": servers.enter_context(s3_server(f"{scratch}/s3"))}
    os.environ["TRAIN_LORA_WORKDIR"] = f"{scratch}/work"
    benchmark = Benchmark(arguments, Path(scratch))
    os.environ |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    for part in arguments.parts:
        getattr(benchmark, part)()
