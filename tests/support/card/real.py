"""A part of a real GPU, which takes the stand-in's place in tests/support/card/trials.py."""

from types import SimpleNamespace

import torch

from tests.support.card import CONTEXT_BYTES


class LimitedCard:
    """torch's allocator gets what it would on a card of that size, with real kernels, workspaces and fragmentation."""

    def __init__(self):
        self.memory = SimpleNamespace(pinned=0)  # not counted
        self._whole = torch.cuda.mem_get_info()[1]

    def resize(self, gib):
        total = int(gib * 2**30)
        torch.cuda.set_per_process_memory_fraction((total - CONTEXT_BYTES) / self._whole)
        torch.cuda.mem_get_info = lambda device=None: (total - CONTEXT_BYTES - torch.cuda.memory_reserved(), total)

    def take_peak(self):
        peak = torch.cuda.max_memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        return peak
