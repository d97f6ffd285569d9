"""Puts the page together, with its script, its style and the chart library inside it."""

import base64
import hashlib
from concurrent.futures import ThreadPoolExecutor
from importlib.resources import files
from string import Template
from typing import Any

from trainer.events import to_line
from trainer.job.layout import Job
from trainer.report.story import Story

MOST_VIDEO_BYTES = 100_000_000  # in one file

# In scripts/. Those of a page are joined in this order, and share their names.
_COMMON = ("dom", "words", "widgets", "charts", "samples", "attempts", "advice", "job")
_FILE = (*_COMMON, "file")
_LIVE = (*_COMMON, "server", "actions", "list", "compare", "hosts", "live")


def report_page(job: Job, price_per_hour: float | None) -> str:
    story = Story(job)
    content = story.read(price_per_hour)
    names, room = [], MOST_VIDEO_BYTES
    for sample in reversed(content["samples"]):  # the newest videos are kept
        room -= sample.get("video_bytes", 0)
        if "image" in sample and (room >= 0 or "video_bytes" not in sample):
            names.append(sample["image"])
    with ThreadPoolExecutor(8) as pool:
        images = {name: data for name, data in zip(names, pool.map(story.thumbnail, names), strict=True) if data}
    encoded = {name: base64.b64encode(data).decode() for name, (data, _) in images.items()}
    return render(content | {"images": encoded, "made_at": job.clock.wall()})


def render(story: dict[str, Any] | None = None) -> str:
    """Without a story, the live page, which asks its server."""
    scripts = [
        files("plotly").joinpath("package_data/plotly.min.js").read_text("utf-8"),
        "\n".join(['"use strict";', *(_read(f"scripts/{name}.js") for name in (_FILE if story else _LIVE))]),
    ]
    hashes = (base64.b64encode(hashlib.sha256(script.encode()).digest()).decode() for script in scripts)
    return Template(_read("page.html")).substitute(
        allowed=" ".join(f"'sha256-{value}'" for value in hashes),
        connect="'none'" if story else "'self'",
        style=_read("page.css"),
        story=to_line(story).replace("<", "\\u003c"),
        scripts="".join(f"<script>{script}</script>" for script in scripts),
    )


def _read(name: str) -> str:
    return files(__package__).joinpath(name).read_text("utf-8")
