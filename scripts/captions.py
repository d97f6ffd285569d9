"""Shows `data.autocaption` on SmolVLM's real weights: python -m scripts.captions

It draws shapes without captions, and trains a tiny image model on them. The job is killed, and resumed with empty
scratch space, no pictures and no way to SmolVLM. It takes a few minutes on a CPU.
"""

import itertools
import shutil
import signal
import sys
import tempfile
from pathlib import Path

from PIL import Image, ImageDraw

from tests.support import plants
from tests.support.jobs import Fleet
from tests.support.models import small_job, stable_diffusion
from trainer.report.story import Story

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
COLOURS, SHAPES = ("red", "green", "blue"), ("circle", "square")


def draw_shapes(folder):
    folder.mkdir()
    for colour, shape in itertools.product(COLOURS, SHAPES):
        pen = ImageDraw.Draw(image := Image.new("RGB", (256, 256), "white"))
        (pen.ellipse if shape == "circle" else pen.rectangle)((48, 48, 208, 208), colour)
        image.save(folder / f"{colour}-{shape}.png")
    return folder


def main():
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        recipe = small_job(stable_diffusion(folder / "model"), draw_shapes(folder / "shapes"))
        recipe["data"] |= {"resolution": 32, "autocaption": MODEL}
        with Fleet(folder, str(folder / "store"), recipe) as jobs:
            first = jobs.start(plant=plants.pace(0.25))
            if not first.until("checkpoint"):
                sys.exit(str(first.events[-1:]))
            first.signal_all(signal.SIGKILL)
            first.finish()
            shutil.rmtree(folder / "shapes")
            second = jobs.run(by_id=True, HF_HUB_OFFLINE="1", HF_HUB_CACHE=str(folder / "empty"))
            rows = Story(jobs.job).read()["captions"]["rows"]
    print(*(f"{row['source']}: {row['caption']}" for row in rows), sep="\n")
    right = sum(all(word in row["caption"].lower() for word in Path(row["source"]).stem.split("-")) for row in rows)
    print(f"{right} of {len(rows)} captions name the colour and the shape")
    print(f"The job went on from step {second.of('started')[0]['from_step']} without the captioner")
    sys.exit(right <= len(COLOURS) * len(SHAPES) / 2)


if __name__ == "__main__":
    main()
