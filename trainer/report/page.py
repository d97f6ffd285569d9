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


def report_page(job: Job, price_per_hour: float | None) -> str:
    story = Story(job)
    content = story.read(price_per_hour)
    names = [sample["image"] for sample in content["samples"] if "image" in sample]
    with ThreadPoolExecutor(8) as pool:
        images = {name: data for name, data in zip(names, pool.map(story.thumbnail, names), strict=True) if data}
    return render(content | {"images": {name: base64.b64encode(data).decode() for name, data in images.items()}})


def render(story: dict[str, Any] | None = None) -> str:
    """Without a story, the live page, which asks its server."""
    own = {name: files(__package__).joinpath(name).read_text("utf-8") for name in ("page.html", "page.css", "job.js")}
    scripts = [
        files("plotly").joinpath("package_data/plotly.min.js").read_text("utf-8"),
        own["job.js"] + files(__package__).joinpath("file.js" if story else "live.js").read_text("utf-8"),
    ]
    hashes = (base64.b64encode(hashlib.sha256(script.encode()).digest()).decode() for script in scripts)
    return Template(own["page.html"]).substitute(
        allowed=" ".join(f"'sha256-{value}'" for value in hashes),
        connect="'none'" if story else "'self'",
        style=own["page.css"],
        story=to_line(story).replace("<", "\\u003c"),
        scripts="".join(f"<script>{script}</script>" for script in scripts),
    )
