"""Finds the layout with which a step fits into memory, and a smaller one if memory runs out all the same."""

from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

import torch

from trainer.compat import is_out_of_memory
from trainer.errors import JobError
from trainer.models.base import Family
from trainer.planning.layout import Layout, ladder
from trainer.worker.memory.card import CardMemory
from trainer.worker.runtime.link import Link
from trainer.worker.training.state import State

T = TypeVar("T")


class _DoesNotFit(Exception):
    """Memory ran out, and what the work held has been freed."""


def drop_failed_backward() -> None:
    """A backward pass that fails in this thread stays queued, with its activations, until the next one begins."""
    torch.zeros((), requires_grad=True).clone().backward()


class Fitter:
    """Changes the state's layout, and has blocks offloaded."""

    def __init__(self, family: Family, state: State, memory: CardMemory, link: Link) -> None:
        self._family, self._state, self._memory, self._link = family, state, memory, link
        if state.layout.gradient_checkpointing:
            family.enable_gradient_checkpointing()

    def adopt(self, layout: Layout) -> None:
        if layout.gradient_checkpointing and not self._state.layout.gradient_checkpointing:
            self._family.enable_gradient_checkpointing()
        self._state.layout = layout

    def settle(self, trial: Callable[[], None], offload_was_asked: bool) -> None:
        """Take the fastest layout with which `trial`, the worst case of a step, leaves the headroom."""
        state, memory = self._state, self._memory
        before = (state.layout, memory.offloaded_blocks if offload_was_asked else 0)
        *faster, smallest = ladder(state.layout)
        weights_fit = offload_was_asked or not memory.offloaded_blocks
        if state.has_settled_layout:
            self._settle_offload(trial)
        elif not (weights_fit and any(self._leaves_headroom(layout, trial) for layout in faster)):
            self.adopt(smallest)
            self._settle_offload(trial)
        memory.pin_offloaded()
        if (state.layout, memory.offloaded_blocks) != before:
            self._announce("To fit into memory,")

    def fitting(self, work: Callable[[], T]) -> T:
        """Do `work`, with an ever smaller layout while memory runs out."""
        with suppress(_DoesNotFit):
            return self._attempt(work)
        self._shrink()
        result = self._shrinking(work)
        self._memory.pin_offloaded()
        self._announce("Out of memory:")
        return result

    def _leaves_headroom(self, layout: Layout, trial: Callable[[], None]) -> bool:
        self.adopt(layout)
        try:
            return self._attempt(lambda: self._memory.spare_bytes_in(trial)) >= 0
        except _DoesNotFit:
            return False

    def _settle_offload(self, trial: Callable[[], None]) -> None:
        spare_bytes = self._shrinking(lambda: self._memory.spare_bytes_in(trial))
        if self._state.layout.gradient_checkpointing or self._memory.offloaded_blocks:
            self._memory.use_up(spare_bytes)

    def _shrinking(self, work: Callable[[], T]) -> T:
        while True:
            with suppress(_DoesNotFit):
                return self._attempt(work)
            self._shrink()

    def _shrink(self) -> None:
        """The micro-batch goes last, since it alone changes the result's bits."""
        layout = self._state.layout
        self._link.tick(warming=True)  # gigabytes may have to move to the host
        if not layout.gradient_checkpointing:
            self.adopt(Layout(layout.micro_batch_size, True))
        elif self._memory.can_offload_more():
            self._memory.offload_more()
        elif layout.micro_batch_size > 1:
            self.adopt(Layout(layout.micro_batch_size // 2, True))
        else:
            offloaded = " and every block offloaded" if self._memory.offloaded_blocks else ""
            raise JobError(
                "out_of_memory", f"One sample does not fit in memory, even with gradient checkpointing{offloaded}"
            )

    def _attempt(self, work: Callable[[], T]) -> T:
        try:
            return work()
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
        self._state.optimizer.zero_grad()
        drop_failed_backward()
        self._memory.clear()
        raise _DoesNotFit

    def _announce(self, reason: str) -> None:
        layout, memory = self._state.layout, self._memory
        text = f"{reason} going on with micro-batch {layout.micro_batch_size}"
        if layout.gradient_checkpointing:
            text += " and gradient checkpointing"
        if memory.offloaded_blocks:
            text += f", and with {memory.offloaded_blocks} of {memory.blocks} blocks offloaded to the host"
        self._link.warn("out_of_memory", text)
