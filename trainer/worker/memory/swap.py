"""Swaps the frozen weights of a model's blocks between the host and the card.

A weight stays the same tensor on the card throughout. Only its storage is emptied and filled again, so whatever
autograd, gradient checkpointing or compiled code has kept of it sees the same numbers, and the same kernels run.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from trainer.planning.layout import BLOCKS_IN_FLIGHT
from trainer.worker.memory.pinned import PinnedMemory

FORWARD, BACKWARD = 1, -1
_GOLDEN_RATIO = 0.6180339887


class _Block:
    """The weights of one block that can be swapped."""

    def __init__(self, weights: Sequence[nn.Parameter], device: torch.device, stack: int) -> None:
        """Unless they are all on the card already, they stay on the host."""
        self.weights = list(weights)
        self.stack = stack  # the number of its model
        self.bytes = sum(weight.nbytes for weight in weights)
        self.on_host: list[Tensor] = []
        self.is_pinned = False
        self.arrival: Any = None  # the event that ends its copy, until the computing stream has waited for it
        if any(weight.device != device for weight in weights):
            self.on_host = [weight.data.cpu() for weight in weights]
            for weight in weights:
                weight.data = torch.empty_like(weight, device=device)
                weight.untyped_storage().resize_(0)
        # Autograd does not count a write to `.data` as a change of what it has saved.
        self.on_card = [weight.data for weight in weights]

    def empty(self) -> None:
        for tensor in self.on_card:
            tensor.untyped_storage().resize_(0)

    def allocate(self) -> None:
        for tensor in self.on_card:
            tensor.untyped_storage().resize_(tensor.nbytes)

    def fill(self) -> None:
        for target, source in zip(self.on_card, self.on_host, strict=True):
            target.copy_(source, non_blocking=True)


class BlockSwap:
    """Keeps some blocks on the card. Each of the others is copied there while the one before it computes."""

    def __init__(self, model: nn.Module, blocks: Sequence[nn.Module], device: torch.device) -> None:
        self._device, self._streams = device, torch.get_device_module(device)
        self._copier = self._streams.Stream()
        self._blocks: list[_Block] = []
        self._present: list[_Block] = []  # the swapped ones that are on the card, or on their way
        self._direction = FORWARD
        self._swapped: list[_Block] = []
        self._stacks = 0
        self.add(model, blocks)

    def add(self, model: nn.Module, blocks: Sequence[nn.Module]) -> None:
        """Blocks that are on the host begin as swapped ones, so the model may then be moved to the card as usual.

        Several models share the room, and the blocks in flight are those of the one that computes.
        """
        stack, self._stacks = self._stacks, self._stacks + 1
        uses = Counter(id(weight) for _, weight in model.named_parameters(remove_duplicate=False))
        for module in blocks:
            if weights := [weight for weight in module.parameters() if _can_swap(weight) and uses[id(weight)] == 1]:
                self._blocks.append(block := _Block(weights, self._device, stack))
                module.register_forward_pre_hook(_uncompiled(partial(self._before_block, block)))
                module.register_forward_hook(_uncompiled(partial(self._after_block, block)), with_kwargs=True)
        model.register_forward_pre_hook(_uncompiled(partial(self._before_model, stack)))
        self._swapped += [block for block in self._blocks if block.stack == stack and block.on_host]
        # Any first few of this order are spread evenly, so the blocks between them give each copy time.
        places = sorted(range(len(self._blocks)), key=lambda place: place * _GOLDEN_RATIO % 1)
        self._swapping_order = [self._blocks[place] for place in places]

    @property
    def blocks(self) -> int:
        return len(self._blocks)

    @property
    def swapped(self) -> int:
        return len(self._swapped)

    @property
    def all_bytes(self) -> int:
        return self._bytes_with([])

    @property
    def least_bytes(self) -> int:
        return self._bytes_with(self._blocks)

    @property
    def resident_bytes(self) -> int:
        return self.all_bytes - sum(block.bytes for block in self._swapped)

    @property
    def bytes_on_card(self) -> int:
        """At most, with the blocks in flight."""
        return self._bytes_with(self._swapped)

    def host_copies(self) -> dict[nn.Parameter, Tensor]:
        """The values of the weights whose storage on the card may be empty."""
        return {weight: copy for it in self._swapped for weight, copy in zip(it.weights, it.on_host, strict=True)}

    def keep_within(self, limit: float) -> None:
        """Swap the fewest blocks with which all take at most `limit` bytes on the card, or else every one."""
        self.release()
        choices = (self._swapping_order[:count] for count in range(self.blocks))
        chosen = next((choice for choice in choices if self._bytes_with(choice) <= limit), self._blocks)
        for block in chosen:
            if block not in self._swapped:
                block.on_host = block.on_host or [tensor.to("cpu", copy=True) for tensor in block.on_card]
                block.empty()
        returning = [block for block in self._swapped if block not in chosen]
        self._swapped = [block for block in self._blocks if block in chosen or block in returning]
        for block in returning:
            self._fetch(block)
            self._wait_for(block)
            self._present.remove(block)
            self._swapped.remove(block)
            if not block.is_pinned:
                block.on_host = []

    def pin(self, memory: PinnedMemory) -> Iterator[bool]:
        """Moves the swapped blocks to pinned memory, one by one. Yields for each whether there was room."""
        waiting = [block for block in self._swapped if not block.is_pinned]
        for at, block in enumerate(waiting):
            to_come = sum(later.bytes for later in waiting[at:])
            for place, tensor in enumerate(block.on_host):
                if (pinned := memory.copy_of(tensor, to_come)) is None:
                    yield False
                    return
                block.on_host[place] = pinned
            block.is_pinned = True
            yield True

    def release(self) -> None:
        """Free the blocks in flight."""
        for block in list(self._present):
            self._drop(block)

    def _bytes_with(self, swapped: Sequence[_Block]) -> int:
        sizes = sorted((block.bytes for block in swapped), reverse=True)
        return sum(block.bytes for block in self._blocks) - sum(sizes[BLOCKS_IN_FLIGHT:])

    def _swapped_in(self, stack: int) -> list[_Block]:
        return [block for block in self._swapped if block.stack == stack]

    def _before_model(self, stack: int, *_: Any) -> None:
        self._direction = FORWARD
        if (swapped := self._swapped_in(stack)) and not any(block.stack == stack for block in self._present):
            self.release()
            self._fetch(swapped[0])

    def _before_block(self, block: _Block, *_: Any) -> None:
        """Gradient checkpointing may call it again in the backward pass."""
        if block in self._swapped:
            self._enter(block)

    def _after_block(self, block: _Block, _: nn.Module, arguments: Any, options: dict[str, Any], result: Any) -> None:
        if block not in self._swapped:
            return
        given = {id(tensor) for tensor in _tensors_in([arguments, options])}
        made = [tensor for tensor in _tensors_in(result) if tensor.requires_grad and id(tensor) not in given]
        # Autograd goes through the graph in reverse order, so it is done with one block when it reaches the next.
        for tensor in made:
            tensor.register_hook(partial(self._before_backward, block))
        if not made:
            self._drop(block)

    def _before_backward(self, block: _Block, _: Tensor) -> None:
        self._direction = BACKWARD
        self._enter(block)

    def _enter(self, block: _Block) -> None:
        swapped = self._swapped_in(block.stack)
        place = swapped.index(block) + self._direction
        is_last = not 0 <= place < len(swapped)
        # At either end, the block before it stays, since the pass in the other direction needs that one next.
        neighbour = place - 2 * self._direction if is_last else place
        wanted = [block, *swapped[neighbour : neighbour + 1]]
        for other in [other for other in self._present if other not in wanted]:
            self._drop(other)
        for needed in [block] if is_last else wanted:
            if needed not in self._present:
                self._fetch(needed)
        self._wait_for(block)

    def _fetch(self, block: _Block) -> None:
        """The memory belongs to the computing stream, whose queued kernels may still use it for something else."""
        try:
            block.allocate()
        except RuntimeError:
            block.empty()
            raise
        self._present.append(block)
        self._copier.wait_stream(self._streams.current_stream(self._device))
        with self._streams.stream(self._copier):
            block.fill()
        block.arrival = self._copier.record_event()

    def _wait_for(self, block: _Block) -> None:
        if block.arrival is not None:
            self._streams.current_stream(self._device).wait_event(block.arrival)
            block.arrival = None

    def _drop(self, block: _Block) -> None:
        """Frozen weights need no copy back. One that arrives unused must have arrived before its memory is reused."""
        self._wait_for(block)
        block.empty()
        self._present.remove(block)


def _can_swap(weight: nn.Parameter) -> bool:
    """Not biases and norms, which are small, nor the parameters of bitsandbytes, which move in their own way."""
    owns_storage = weight.is_cpu or weight.untyped_storage().nbytes() == weight.nbytes
    return type(weight) is nn.Parameter and not weight.requires_grad and weight.dim() > 1 and owns_storage


def _uncompiled(hook: Any) -> Any:
    return torch.compiler.disable(lambda *arguments: hook(*arguments))


def _tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _tensors_in(item)
