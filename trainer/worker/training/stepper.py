"""One optimiser step, and validation, over micro-batches that fit in memory."""

import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import groupby
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from trainer.adapters.method import Draws
from trainer.compat import is_out_of_memory
from trainer.contracts.editions import FIRST_EDITION
from trainer.contracts.messages import Stepped, Validated
from trainer.datasets.order import Order, derive_seed
from trainer.errors import JobError
from trainer.models.base import Family, Shape
from trainer.objectives.base import Loss, Slot, Tensors
from trainer.planning.layout import Layout
from trainer.recipe.schema import Train
from trainer.worker.cache import Item
from trainer.worker.memory.card import CardMemory
from trainer.worker.memory.worst_case import WorstCase
from trainer.worker.parallel.base import Parallel
from trainer.worker.runtime.device import Device
from trainer.worker.runtime.link import Link
from trainer.worker.training.fitting import Fitter
from trainer.worker.training.schedule import learning_rate
from trainer.worker.training.state import State

MAX_BAD_STEPS = 3
LONG_PASS = 5  # times the work of another group, whose pace may be all that the watchdog has seen of late

T = TypeVar("T")
Tick = Callable[[bool], None]  # told whether the work ahead may take unusually long


class Seeded(NamedTuple):
    """A cached sample with the seed of its slot."""

    item: Item
    seed: int
    tensors: Tensors | None = None  # in place of the item's own
    estimate: float = 0.0


class Gradients(NamedTuple):
    """What is known of a step whose gradients are on the parameters."""

    loss: Tensor
    metrics: dict[str, float]
    began: float
    rank_seconds: list[float]
    work: int
    warming: bool


def by_size(batch: Sequence[Seeded]) -> list[Seeded]:
    return sorted(batch, key=lambda entry: (entry.item.shape.group, -entry.item.shape.size))


def micro_batches(batch: Sequence[Seeded], size: int) -> Iterator[list[Seeded]]:
    """Samples of like size go together, which keeps padding low."""
    for _, entries in groupby(by_size(batch), key=lambda entry: entry.item.shape.group):
        alike = list(entries)
        yield from (alike[start : start + size] for start in range(0, len(alike), size))


def long_groups(items: Sequence[Item], work: Callable[[Shape], int]) -> set[str]:
    """Those whose passes take many times as long as another's, as a clip's does beside a still's."""
    most: dict[str, int] = {}
    for shape in {item.shape for item in items}:
        most[shape.group] = max(most.get(shape.group, 0), work(shape))
    least = min(most.values())
    return {group for group, own in most.items() if own > LONG_PASS * least}


class Stepper:
    """Computes and applies each step, and validates. It shrinks the layout when memory runs out."""

    def __init__(
        self,
        family: Family,
        items: list[Item],
        state: State,
        draws: Draws,
        settings: Train,
        device: Device,
        link: Link,
        parallel: Parallel,
        memory: CardMemory,
        read: Callable[[Item], Tensors] = Item.read,
    ) -> None:
        self._objective, self._read = family.objective, read
        self._family, self._items, self._state, self._draws = family, items, state, draws
        self._settings, self._device, self._link = settings, device, link
        self._parallel, self._ranks = parallel, parallel.group
        self._order = Order([item.shape.group for item in items], settings.batch_size, settings.seed)
        self._spare = Seeded(items[self._order.batch(0)[0]], 0)
        self._seen_shapes: set[tuple[str, int]] = set()
        self._long_groups = long_groups(items, family.work)
        self._validated_shapes: set[tuple[str, int]] = set()  # without gradients, a shape is compiled or tuned anew
        self._memory, self._fitter = memory, Fitter(family, state, memory, link)

    def compute_gradients(self) -> Gradients:
        """The first and long part of a step. It leaves the weights, the optimiser and the step as they are."""
        state, began, shapes_before = self._state, time.perf_counter(), len(self._seen_shapes)
        self._ranks.take_seconds_waited()
        batch = [
            Seeded(self._items[position], derive_seed(self._settings.seed, "slot", state.step, slot))
            for slot, position in enumerate(self._order.batch(state.step))
        ]
        state.optimizer.zero_grad()
        own, weight = self._own_portion(batch), self._weight(batch)
        own_sums = self._fitter.fitting(lambda: self._accumulate(own, weight))
        rank_seconds = self._agree(began)
        loss = self._parallel.sum_gradients(list(state.parameters.values()), own_sums.total)
        metrics = self._sum_metrics([metric.item() for metric in own_sums.metrics])
        parts = micro_batches(batch, state.layout.micro_batch_size)
        work = sum(len(part) * self._family.work(part[0].item.shape) for part in parts)
        return Gradients(loss, metrics, began, rank_seconds, work, warming=len(self._seen_shapes) > shapes_before)

    def apply(self, gradients: Gradients, total_steps: int) -> Stepped:
        """The second part of a step, which changes the state."""
        state = self._state
        rate = learning_rate(self._settings, state.step, total_steps)
        loss, norm = self._update(gradients.loss, rate)
        state.step += 1
        seconds = time.perf_counter() - gradients.began
        pace = (seconds, gradients.rank_seconds, gradients.work, gradients.warming)
        return Stepped(state.step, loss, norm, rate, *pace, gradients.metrics)

    def probe(self) -> None:
        """Try the worst case of a step first, so that memory runs out now and not hours in."""
        state, worst_case = self._state, WorstCase(self._family, self._items)
        most = min(len(self._items), math.ceil(self._settings.batch_size / self._ranks.size))

        def trial() -> None:
            size = min(state.layout.micro_batch_size, most)
            batch = [Seeded(item, 0, tensors) for item, tensors in worst_case.micro_batch(size)]
            if self._settings.compile and self._family.edition == FIRST_EDITION:  # its kernels came of these shapes
                batch = [Seeded(max(self._items, key=lambda item: item.shape.size), 0)] * size
            reserved = torch.empty(state.bytes_to_come, dtype=torch.uint8, device=self._device.place)
            for parameter in state.parameters.values():  # as every micro-batch but the first finds them
                parameter.grad = torch.zeros_like(parameter)
            self._accumulate(batch, 1)
            state.optimizer.zero_grad()
            del reserved

        self._fitter.settle(trial, offload_was_asked=self._settings.offload is True)
        self._agree(0)

    def validate(self, items: Sequence[Item]) -> Validated:
        """With the same noise every time, so that two values differ only by what was learned."""
        batch = [Seeded(item, derive_seed(self._settings.seed, "validation", at)) for at, item in enumerate(items)]
        total, *metrics = self._without_gradients(partial(self._evaluate, self._own_portion(batch)))
        weight = self._weight(batch)
        loss = sum(self._ranks.gather(total)[0]) / weight
        return Validated(self._state.step, loss, self._sum_metrics([metric / weight for metric in metrics]))

    def _weight(self, batch: Sequence[Seeded]) -> int:
        return len(batch) if self._objective.weighs_samples_alike else sum(entry.item.shape.weight for entry in batch)

    def _own_portion(self, batch: Sequence[Seeded]) -> Sequence[Seeded]:
        """This rank's samples, with what the objective has to know of the whole batch."""
        own = self._ranks.portion(by_size(batch))
        if not self._objective.needs_estimate:
            return own
        mean = sum(self._ranks.gather(self._without_gradients(partial(self._estimate, own)))[0]) / len(batch)
        return [entry._replace(estimate=mean) for entry in own]

    @torch.no_grad()
    def _without_gradients(self, work: Callable[[int], T]) -> T:
        """`work` takes a micro-batch size. It shrinks on its own: the layout must not depend on when validation ran."""
        size = self._state.layout.micro_batch_size
        while True:
            try:
                return self._memory.with_room(partial(work, size))
            except (RuntimeError, MemoryError) as error:
                if size == 1 or not is_out_of_memory(error):
                    raise
                size //= 2

    def _estimate(self, batch: Sequence[Seeded], size: int) -> float:
        """Never compiled: the kernels would follow from the first shapes of an attempt, which a resume changes."""
        total = 0.0
        for part in self._unlearned_passes(batch, size, self._link.tick):
            with self._device.autocast(), torch.compiler.set_stance("force_eager"):
                total += self._objective.estimate(self._family, self._slots(part, training=False)).item()
        return total

    def _evaluate(self, batch: Sequence[Seeded], size: int) -> list[float]:
        """The sum of the loss, then the sum of each metric."""
        sums = [0.0] * (1 + len(self._objective.metric_names))
        for part in self._unlearned_passes(batch, size, self._link.safe_point):
            loss = self._loss(part)
            sums = [so_far + value.item() for so_far, value in zip(sums, [loss.total, *loss.metrics], strict=True)]
        return sums

    def _sum_metrics(self, own: Sequence[float]) -> dict[str, float]:
        if not own:
            return {}
        means = zip(self._objective.metric_names, map(sum, self._ranks.gather(*own)), strict=True)
        return self._objective.reported(dict(means))

    def _unlearned_passes(self, batch: Sequence[Seeded], size: int, tick: Tick) -> Iterator[list[Seeded]]:
        for part in self._passes(batch, size, training=False):
            shape = (part[0].item.shape.group, len(part))
            tick(shape not in self._validated_shapes)
            self._validated_shapes.add(shape)
            yield part

    def _passes(self, batch: Sequence[Seeded], size: int, training: bool) -> Iterable[list[Seeded]]:
        def spare_pass() -> Tensor:
            return self._loss([self._spare], training).total

        routes = [self._family.route(entry.seed) for entry in batch]  # a pass goes through one of the main models
        parts: list[list[Seeded]] = []
        for route in sorted(set(routes)):
            parts += micro_batches([entry for entry, own in zip(batch, routes, strict=True) if own == route], size)
        return self._parallel.in_step(parts, spare_pass)

    def _agree(self, began: float) -> list[float]:
        """All ranks take the smallest layout that any needed, since one is saved for all. Returns their times."""
        layout = self._state.layout
        if self._ranks.size > 1 and self._device.place.type == "cuda":
            torch.cuda.synchronize()
        own_seconds = time.perf_counter() - began - self._ranks.take_seconds_waited()
        figures = (own_seconds, layout.micro_batch_size, layout.gradient_checkpointing)
        seconds, sizes, checkpointing = self._ranks.gather(*figures)
        self._fitter.adopt(Layout(int(min(sizes)), any(checkpointing)))
        return seconds

    def _accumulate(self, batch: Sequence[Seeded], weight: int) -> Loss:
        """Adds these samples' share of the gradients of the mean over the global batch, whose weight is given."""
        state = self._state
        # Scaling starts fp16's scaler, on a rank with no sample too.
        total = state.scaler.scale(torch.zeros((), device=self._device.place))
        metrics = tuple(torch.zeros_like(total) for _ in self._objective.metric_names)
        try:
            for part in self._passes(batch, state.layout.micro_batch_size, training=True):
                shape = (part[0].item.shape.group, len(part))
                self._link.tick(warming=shape not in self._seen_shapes or shape[0] in self._long_groups)
                self._seen_shapes.add(shape)
                loss = self._loss(part, training=True)
                share = loss.total / weight
                state.scaler.scale(share).backward()
                total += share.detach()
                for so_far, metric in zip(metrics, loss.metrics, strict=True):
                    so_far.add_(metric.detach() / weight)
        finally:
            self._draws.clear()
        return Loss(total, metrics)

    def _loss(self, part: Sequence[Seeded], training: bool = False) -> Loss:
        slots = self._slots(part, training)
        with self._device.autocast():
            return self._family.loss(slots)

    def _slots(self, part: Sequence[Seeded], training: bool) -> list[Slot]:
        """Also seeds the draws of the forward pass that follows."""
        slots = [Slot(entry.tensors or self._read(entry.item), entry.seed, training, entry.estimate) for entry in part]
        rows = [row for slot in slots for row in self._objective.rows(slot)] if training else []
        self._draws[:] = [(row.seed, self._family.length(row)) for row in rows]
        # For the few models that draw from the global generators.
        torch.default_generator.manual_seed(slots[0].seed)
        if self._device.place.type == "cuda":
            torch.cuda.manual_seed(slots[0].seed)
        return slots

    def _update(self, total: Tensor, rate: float) -> tuple[float, float]:
        state = self._state
        state.scaler.unscale_(state.optimizer)
        gradient = torch.nn.utils.clip_grad_norm_(state.parameters.values(), self._settings.max_grad_norm or math.inf)
        loss, norm = torch.stack([total, gradient]).tolist()
        if math.isfinite(loss) and math.isfinite(norm):
            state.update(rate)
            state.counters.bad_steps = 0
        elif not (math.isfinite(loss) and state.scaler.get_scale() > 1):  # else fp16 is finding its loss scale
            state.counters.bad_steps += 1
            what = f"The {'gradient' if math.isfinite(loss) else 'loss'} was not finite at step {state.step + 1}"
            if state.counters.bad_steps >= MAX_BAD_STEPS:
                raise JobError("non_finite", f"{what}, and at the {state.counters.bad_steps - 1} steps before")
            if self._ranks.is_chief:
                self._link.warn("non_finite_step", f"{what}; its update was skipped")
        state.scaler.update()
        return loss, norm
