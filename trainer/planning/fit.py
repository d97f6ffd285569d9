"""Whether a job fits a card, and how: the worker's ladder of layouts, climbed on paper."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from trainer.planning.adapter import checkpoint_bytes
from trainer.planning.footprint import Footprint
from trainer.planning.layout import GIB, PINNED_SHARE, PROCESS_BYTES, Layout, budget, ladder

GB = 1e9
CONTEXT_BYTES = 1e9  # what the driver and CUDA's libraries take of a card
CARD_SIZES = (8, 12, 16, 24, 32, 40, 48, 80, 96, 140, 180)  # in GiB

Settings = dict[str, Any]


@dataclass(frozen=True)
class Fit:
    """The layout that a job would settle on, or the smallest if none fits."""

    fits: bool
    layout: Layout
    offloaded_blocks: int
    phases: dict[str, float]  # the peak of each, in bytes

    @property
    def peak(self) -> float:
        return max(self.phases.values())


def usable_bytes(gib: float) -> float:
    return gib * GIB - CONTEXT_BYTES


def fit_into(footprint: Footprint, capacity: float) -> Fit:
    """`capacity` is the bytes that torch can get."""
    room, layouts, choices = budget(capacity), ladder(_asked_layout(footprint)), _offloading_choices(footprint)
    rungs = [(layout, choices[0]) for layout in layouts] + [(layouts[-1], count) for count in choices]
    layout, offloaded = next((rung for rung in rungs if footprint.step(*rung) <= room), rungs[-1])
    least = least_bytes(footprint)
    # Encoding and sampling offload more blocks when they run out, so they take the whole card at most.
    phases = {
        "encode": min(footprint.encoding(room), max(capacity, least["encode"])),
        "step": footprint.step(layout, offloaded),
        "sample": min(footprint.sampling(offloaded, room), max(capacity, least["sample"])),
    }
    fits = max(least.values()) <= capacity
    return Fit(fits, Layout(footprint.samples_in(layout), layout.gradient_checkpointing), offloaded, phases)


def least_bytes(footprint: Footprint) -> dict[str, float]:
    """For each phase, with all that saves memory turned on."""
    offloaded = _offloading_choices(footprint)[-1]
    return {
        "encode": footprint.encoding(0),
        "step": footprint.step(Layout(1, True), offloaded),
        "sample": footprint.sampling(offloaded, 0),
    }


def smallest_card(footprint: Footprint) -> int | None:
    """In GiB."""
    least = max(least_bytes(footprint).values())
    return next((gib for gib in CARD_SIZES if least <= usable_bytes(gib)), None)


def host_bytes(footprint: Footprint, offloaded: int, processes: int) -> float:
    """With which the job runs at its full speed."""
    checkpoint = checkpoint_bytes(footprint.trained_shapes, footprint.subject.recipe.train)
    pinned = processes * footprint.on_host(offloaded)
    training = pinned + 2 * checkpoint  # pinned memory is rounded up
    return processes * PROCESS_BYTES + max(footprint.converted, training, pinned / PINNED_SHARE)


def least_host_bytes(footprint: Footprint, offloaded: int, processes: int) -> float:
    """Without which it cannot run. Weights that are used as their files hold them can be read again from the disk."""
    subject = footprint.subject
    is_mapped = subject.main.is_stored_in(footprint.size) and not subject.recipe.train.quantize
    return max(footprint.converted, 0 if is_mapped else processes * footprint.main.on_host(offloaded))


def find_remedy(footprint: Footprint, suffices: Callable[[Footprint], bool]) -> Settings | None:
    """The mildest change of settings with which the job `suffices`."""
    subject = footprint.subject
    return next((change for change in _changes(footprint) if suffices(Footprint(subject.with_settings(change)))), None)


def _changes(footprint: Footprint) -> Iterator[Settings]:
    """Each alone, then those that leave the data as it is together, then those with ever smaller samples."""
    subject, together = footprint.subject, Settings()
    train, data = subject.recipe.train, subject.recipe.data
    if train.offload is False:
        together["train.offload"] = "auto"
    if subject.ranks > 1 and train.offload is not True:
        yield {"train.shard": not train.shard}
    if train.precision == "fp32":
        together["train.precision"] = "bf16"
    yield from ({key: value} for key, value in together.items())
    kinds = {None: ["fp8", "4bit"], "fp8": ["4bit"], "4bit": []}[train.quantize]
    yield from ({"train.quantize": kind} for kind in kinds)
    packed = together | ({"train.quantize": "4bit"} if kinds else {})
    yield from (together, packed)
    if "data.max_length" in subject.family.settings:
        smaller = [{"data.max_length": 1 << n} for n in range(17, 6, -1) if 1 << n < subject.workload.tokens]
    else:
        smaller = [{"data.resolution": side} for side in (1536, 1024, 768, 512, 256) if side < max(data.resolutions)]
        if (frames := subject.workload.frames) > 1:
            shorter = [{"data.frames": length} for length in (49, 33, 17) if length < frames]
            smaller = [*shorter, *(shorter[-1] | size if shorter else size for size in smaller)]
    for size in smaller:
        yield from (size, together | size, packed | size)


def _asked_layout(footprint: Footprint) -> Layout:
    train = footprint.subject.recipe.train
    size = train.batch_size if train.micro_batch_size == "auto" else min(train.micro_batch_size, train.batch_size)
    return Layout(size, train.gradient_checkpointing)


def _offloading_choices(footprint: Footprint) -> range:
    """How many blocks may be offloaded."""
    offload, blocks = footprint.subject.recipe.train.offload, len(footprint.main.blocks)
    if offload is False or footprint.is_sharded:
        return range(1)
    return range(blocks if offload is True else 0, blocks + 1)
