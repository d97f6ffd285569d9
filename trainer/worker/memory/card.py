"""Decides which frozen weights lie on the card, by the room that it has."""

import gc
import math
import os
import traceback
from collections.abc import Callable
from typing import TypeVar
from weakref import WeakSet

import psutil
import torch
from torch import Tensor, nn

from trainer.compat import blocks_of, is_out_of_memory
from trainer.host.memory import usable_memory
from trainer.models.base import Placement
from trainer.planning.layout import PINNED_SHARE, PROCESS_BYTES, WORKING_ROOM, budget, state_bytes
from trainer.recipe.schema import Train
from trainer.worker.memory.pinned import PinnedMemory
from trainer.worker.memory.swap import BlockSwap
from trainer.worker.runtime.link import Link

SHARE_FREED_AT_ONCE = 1 / 8  # of the card, each time that its memory runs out

T = TypeVar("T")


class CardMemory(Placement):
    """Offloads blocks as `train.offload` allows. Anywhere but on CUDA, all weights lie on the device."""

    def __init__(self, device: torch.device, settings: Train, link: Link, is_sharded: bool = False) -> None:
        super().__init__(device)
        self._settings, self._link, self._is_sharded = settings, link, is_sharded
        self._is_card = device.type == "cuda"
        self._offload = settings.offload if self._is_card else False
        self._main: BlockSwap | None = None
        self._encoders: WeakSet[BlockSwap] = WeakSet()  # each lives as long as its model
        self._pinned: PinnedMemory | None = None
        self._has_warned = False
        self._trained = 0  # parameters, in the main models

    @property
    def blocks(self) -> int:
        """Of the main models, that could be offloaded."""
        return self._main.blocks if self._main else 0

    @property
    def offloaded_blocks(self) -> int:
        return self._main.swapped if self._main else 0

    def free_bytes(self) -> float:
        """Within the budget, so with the headroom left over."""
        return self._budget() - torch.cuda.memory_allocated(self._device) if self._is_card else math.inf

    def has_room_for_weights(self) -> bool:
        """Whether a layer that was converted on the card may stay there while the rest is loaded."""
        if self._is_sharded or self._offload is True:
            return False
        return not self._offload or self.free_bytes() > WORKING_ROOM

    def place_main(self, model: nn.Module, place: Callable[[nn.Module], None]) -> None:
        """A model that would leave no room for the optimiser is never on the card as a whole.

        A further main model shares the room with those before it.
        """
        if not self._offload or self._is_sharded:
            place(model)
            return
        if self._main:
            self._main.add(model, blocks_of(model))
        self._main = swap = self._main or BlockSwap(model, blocks_of(model), self._device)
        place(model)
        self._trained += sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
        room = self.free_bytes() + swap.resident_bytes - self._trained * state_bytes(self._settings)
        if self._offload is True:
            swap.keep_within(0)
        else:
            swap.keep_within(room if swap.all_bytes <= room else room - WORKING_ROOM)

    def place_encoder(self, model: nn.Module, runs_at_every_step: bool) -> None:
        if not self._offload:
            model.to(self._device)
            return
        self._encoders.add(swap := BlockSwap(model, blocks_of(model), self._device))
        model.to(self._device)
        if runs_at_every_step:
            self._pin(swap)
        elif self._offload == "auto":
            swap.keep_within(self.free_bytes() - WORKING_ROOM)

    def with_room(self, work: Callable[[], T]) -> T:
        """The main model's blocks that made way return afterwards."""
        before = self._main.bytes_on_card if self._main else 0
        try:
            while True:
                try:
                    return work()
                except RuntimeError as error:
                    if not is_out_of_memory(error):
                        raise
                    if not self.can_offload_more():
                        traceback.clear_frames(error.__traceback__)  # they hold the activations
                        raise
                self.clear()
                self.offload_more()
        finally:
            if self._main and self._main.bytes_on_card < before:
                self._resize(self._main, before)

    def can_offload_more(self) -> bool:
        return any(swap.bytes_on_card > swap.least_bytes for swap in self._swaps())

    def offload_more(self) -> None:
        for swap in self._swaps():
            swap.keep_within(swap.bytes_on_card - SHARE_FREED_AT_ONCE * self._capacity())

    def clear(self) -> None:
        """After memory has run out. Call it outside the handler, whose traceback holds the activations."""
        for swap in self._swaps():
            swap.release()
        gc.collect()
        torch.cuda.empty_cache()

    def spare_bytes_in(self, work: Callable[[], object]) -> float:
        """How far the peak of `work` stays under the budget. It is negative if the work takes of the headroom."""
        if not self._is_card:
            work()
            return math.inf
        torch.cuda.reset_peak_memory_stats(self._device)
        work()
        return self._budget() - torch.cuda.max_memory_allocated(self._device)

    def use_up(self, spare_bytes: float) -> None:
        """Keep as many more blocks of the main model on the card as fit into these bytes, or that many fewer."""
        if self._main and self._offload == "auto":
            self._resize(self._main, self._main.bytes_on_card + spare_bytes)

    def host_copies(self) -> dict[nn.Parameter, Tensor]:
        """The values of the main models' offloaded weights."""
        return self._main.host_copies() if self._main else {}

    def pin_offloaded(self) -> None:
        if self._main:
            self._pin(self._main)

    def _resize(self, swap: BlockSwap, limit: float) -> None:
        """A block for which a fragmented card has no room after all stays offloaded."""
        swap.release()
        torch.cuda.empty_cache()  # or returning blocks would settle in the middle of the activations' segments
        try:
            swap.keep_within(limit)
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise

    def _pin(self, swap: BlockSwap) -> None:
        if not swap.swapped:
            return
        if self._pinned is None:
            self._pinned = PinnedMemory(_pinning_limit())
        for had_room in swap.pin(self._pinned):
            self._link.tick(warming=True)
            if not had_room and not self._has_warned:
                self._has_warned = True
                self._link.warn(
                    "offload_unpinned",
                    "The host has too little memory to pin all offloaded blocks, so steps wait for their copies",
                )

    def _swaps(self) -> list[BlockSwap]:
        return [*self._encoders, *([self._main] if self._main else [])]

    def _capacity(self) -> int:
        return torch.cuda.mem_get_info(self._device)[0] + torch.cuda.memory_reserved(self._device)

    def _budget(self) -> float:
        return budget(self._capacity())


def _pinning_limit() -> float:
    """One rank's. Quantised or cast weights already take host memory, which they give up as they are pinned."""
    ranks, own = int(os.environ.get("LOCAL_WORLD_SIZE", 1)), psutil.Process().memory_info()
    copies = max(own.rss - own.shared - int(PROCESS_BYTES), 0)  # mapped files count as shared, and as available
    return PINNED_SHARE * (usable_memory(reclaimable=ranks * copies) - psutil.swap_memory().free) / ranks
