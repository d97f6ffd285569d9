"""The layouts that a job tries, and the room that it leaves. It imports no torch, so that `check` plans by it too."""

from dataclasses import dataclass

from trainer.recipe.schema import Train

GIB = 1 << 30
LEAST_HEADROOM, HEADROOM_SHARE = GIB // 2, 0.05  # for fragmentation, and for the workspaces of other shapes
WORKING_ROOM = 6 * GIB  # what is left free beside weights until the work has been measured
BLOCKS_IN_FLIGHT = 2  # of those that are offloaded: the one that computes, and the next
PROCESS_BYTES = 3e9  # of host memory, for Python, torch and CUDA's libraries
PINNED_SHARE = 0.7  # of the host's memory, which the system cannot take back once it is pinned
GRADIENT_BYTES = COPY_BYTES = 4
_OPTIMISER_BYTES = {"adamw": 8, "adamw8bit": 2, "prodigy": 16, "adafactor": 0}


@dataclass(frozen=True)
class Layout:
    """How a step is divided to fit into memory. Checkpoints hold it, since the micro-batch decides the rounding."""

    micro_batch_size: int
    gradient_checkpointing: bool


def ladder(asked: Layout) -> list[Layout]:
    """From the fastest to the smallest. Blocks are offloaded only when the last does not fit."""
    sizes = [asked.micro_batch_size >> halvings for halvings in range(asked.micro_batch_size.bit_length())]
    plain = [] if asked.gradient_checkpointing else [Layout(size, False) for size in sizes]
    return plain + [Layout(size, True) for size in sizes]


def budget(capacity: float) -> float:
    """The bytes that a layout may take, of those that torch can get."""
    return capacity - max(LEAST_HEADROOM, HEADROOM_SHARE * capacity)


def optimiser_bytes(settings: Train) -> int:
    return _OPTIMISER_BYTES[settings.optimizer]


def state_bytes(settings: Train) -> int:
    """What training keeps for each parameter of the adapter, besides the parameter."""
    copies = bool(settings.ema_decay) + bool(settings.patience or settings.keep_best)
    return GRADIENT_BYTES + optimiser_bytes(settings) + COPY_BYTES * copies
