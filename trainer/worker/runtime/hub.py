"""Downloads a hub model's weights. It runs in the worker so that a download that hangs can be killed."""

import glob
from collections.abc import Callable, Collection, Mapping
from pathlib import Path

from trainer.contracts.messages import Downloaded, Place
from trainer.sources.component_files import COMPONENT_FILES
from trainer.sources.hub import download
from trainer.worker.runtime.link import Link


def gather_model(
    model: Place, weights: Mapping[str, Place], patterns: Callable[[Collection[str]], list[str]], link: Link
) -> tuple[Path, dict[str, Path]]:
    """The model's folder, and the place of each component that comes from elsewhere."""

    def find(place: Place, wanted: list[str]) -> Path:
        if "path" in place:
            return Path(place["path"])
        link.phase("download")
        file = place.get("file", "")
        wanted = [glob.escape(file)] if file else wanted
        return download(place["name"], place["commit"], wanted, lambda count: link.send(Downloaded(count))) / file

    return find(model, patterns(weights)), {name: find(place, COMPONENT_FILES) for name, place in weights.items()}
