"""The disk space that a job takes on its host."""

from typing import NamedTuple

from trainer.planning.activations import FP32
from trainer.planning.adapter import checkpoint_bytes
from trainer.planning.footprint import Footprint
from trainer.store import is_bucket, store_location

LOCAL_CHECKPOINTS = 3  # the one that is kept for a restart, the one on its way to the store, and the next
FILES_OF_AN_ADAPTER = 2  # an image model's is written in two formats


class Disk(NamedTuple):
    """In bytes, on a host that has nothing cached."""

    model: float
    data: float  # the frozen dataset, and its encoded samples
    checkpoints: float  # with the exported adapters
    store: float  # if that is a folder


def plan_disk(footprint: Footprint, total_steps: int) -> Disk:
    subject = footprint.subject
    recipe, settings = subject.recipe, subject.recipe.checkpoint
    dataset = sum(path.stat().st_size for path in subject.dataset.folder.rglob("*") if path.is_file())
    data = dataset + encoded_bytes(footprint)
    checkpoint = checkpoint_bytes(footprint.trained_shapes, recipe.train)
    exports = 1 + (total_steps // settings.snapshot_steps if settings.snapshot_steps else 0)
    adapter = FILES_OF_AN_ADAPTER * FP32 * footprint.trained
    stored = data + (settings.keep + 1) * checkpoint + exports * adapter
    return Disk(
        model=sum(network.stored_bytes for network in subject.networks.values()),
        data=data,
        checkpoints=LOCAL_CHECKPOINTS * checkpoint + adapter,
        store=0 if is_bucket(store_location(recipe.store)) else stored,
    )


def encoded_bytes(footprint: Footprint) -> float:
    """If every sample were as large as the largest. A sample is encoded once, however often it repeats."""
    return footprint.encoded * sum(1 for _ in footprint.subject.dataset.read("train"))


def least_encoded_bytes(footprint: Footprint) -> float:
    """Images that are scaled to the recipe's resolutions are alike in size. Of other samples nothing is certain."""
    data = footprint.subject.recipe.data
    workload = footprint.subject.workload
    if not (workload.pixels and data.upscale) or workload.frames > 1:
        return 0
    return encoded_bytes(footprint) * (min(data.resolutions) / max(data.resolutions)) ** 2
