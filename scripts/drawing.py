"""Draws the pictures of recipes/ddpm.yaml: python -m scripts.drawing [FILE.zip]"""

import io
import random
import sys
import zipfile
from pathlib import Path

from PIL import Image, ImageDraw

SUNS = Path(__file__).parents[1] / "recipes/data/suns.zip"
SIDE, COUNT, FINER = 32, 80, 4


def sun(draw):
    """A yellow disc of any size, anywhere on a blue sky. It is drawn larger and shrunk, for a smooth edge."""
    whole, radius = SIDE * FINER, draw.uniform(6, 10) * FINER
    image = Image.new("RGB", (whole, whole), (draw.randint(10, 40), draw.randint(50, 90), draw.randint(170, 220)))
    centre = [draw.uniform(radius, whole - radius) for _ in range(2)]
    ImageDraw.Draw(image).circle(centre, radius, (255, draw.randint(200, 230), 30))
    return image.reduce(FINER)


def write_suns(path):
    draw = random.Random(0)
    with zipfile.ZipFile(path, "w") as archive:
        for number in range(COUNT):
            sun(draw).save(file := io.BytesIO(), "PNG", optimize=True)
            archive.writestr(zipfile.ZipInfo(f"{number:02d}.png"), file.getvalue())  # undated, so always the same


if __name__ == "__main__":
    write_suns(sys.argv[1] if sys.argv[1:] else SUNS)
