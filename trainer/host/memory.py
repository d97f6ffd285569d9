"""How much host memory this process may really use, and whether the system has killed for want of it."""

from contextlib import suppress
from pathlib import Path

import psutil

from trainer.host.cgroups import group_folders


def usable_memory(root: Path = Path("/"), reclaimable: int = 0) -> int:
    """In bytes: what is available, within the tightest limit of a control group, and the swap space that is free.

    `reclaimable` is what our own processes hold, and would give up.
    """
    limits = [psutil.virtual_memory().available + reclaimable]
    for group in group_folders("memory", root):
        for name in ("memory.max", "memory.limit_in_bytes"):
            with suppress(OSError, ValueError):  # absent, or "max"
                limits.append(int((group / name).read_text()))
    return min(limits) + psutil.swap_memory().free


def memory_kills(root: Path = Path("/")) -> int:
    """How many processes of this one's own control group the system has killed to free memory."""
    for group in reversed(group_folders("memory", root)):
        for name in ("memory.events", "memory.oom_control"):
            with suppress(OSError, KeyError):
                return int(dict(line.split() for line in (group / name).read_text().splitlines())["oom_kill"])
    return 0
