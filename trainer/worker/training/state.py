"""Everything that changes during training. There is no random state: draws derive from the step."""

import json
import math
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn

from trainer.errors import JobError
from trainer.planning.layout import COPY_BYTES, Layout, optimiser_bytes
from trainer.recipe.schema import Train
from trainer.worker.runtime.device import Device
from trainer.worker.training.optimizers import make_optimiser
from trainer.worker.training.snapshot import Snapshot

CPU_MICRO_BATCH = 4  # a CPU gains nothing from more, and the system kills a process that takes too much memory


@dataclass(frozen=True)
class Lowest:
    """The validation with the lowest loss so far. Its step is unknown if a checkpoint did not record it."""

    step: int | None = None
    loss: float | None = None


@dataclass
class Counters:
    """The numbers that are carried from step to step."""

    bad_steps: int = 0  # in a row with a non-finite loss or gradient
    averaged: int = 0  # updates that the EMA has seen
    best_loss: float | None = None
    worse: int = 0  # validations since the best


class State:
    """The adapter's parameters, the optimiser and the step: all that a checkpoint holds."""

    def __init__(
        self, parameters: dict[str, nn.Parameter], settings: Train, device: Device, rates: Mapping[str, float]
    ) -> None:
        """`rates` holds the peak rate of each parameter that has one of its own."""
        self.parameters, self._settings = parameters, settings
        self.step, self.counters = 0, Counters()
        self.lowest: Lowest | None = Lowest()  # None if earlier validations are unknown
        self._last_snapshot: Snapshot | None = None
        self.ema: dict[str, Tensor] = {}
        self.best: dict[str, Tensor] = {}  # the weights of the best validation, if those are exported
        self._keeps_best = bool(settings.patience or settings.keep_best)
        assert settings.learning_rate
        groups: dict[float, list[nn.Parameter]] = {}
        for name, parameter in parameters.items():
            groups.setdefault(rates.get(name, settings.learning_rate) / settings.learning_rate, []).append(parameter)
        self.optimizer = make_optimiser(
            [{"params": group, "share": share} for share, group in groups.items()], settings
        )
        self.scaler = torch.amp.GradScaler(device.place.type, enabled=device.precision == "fp16")
        automatic = settings.batch_size if device.place.type == "cuda" else CPU_MICRO_BATCH
        micro = automatic if settings.micro_batch_size == "auto" else settings.micro_batch_size
        self.layout = self._asked_layout = Layout(min(micro, settings.batch_size), settings.gradient_checkpointing)
        self.has_settled_layout = False  # steps were taken with it before this attempt

    @property
    def bytes_to_come(self) -> int:
        """What the optimiser, the average and the best weights will take beyond what they take now."""
        settings = self._settings
        copies = bool(settings.ema_decay and not self.ema) + (self._keeps_best and not self.best)
        parameters = self.parameters.values()
        never_updated = sum(parameter.numel() for parameter in parameters if not self.optimizer.state.get(parameter))
        values = sum(parameter.numel() for parameter in parameters)
        return COPY_BYTES * copies * values + optimiser_bytes(settings) * never_updated

    def update(self, rate: float) -> None:
        if self._last_snapshot:
            self._last_snapshot.wait()
            self._last_snapshot = None
        decay = self._settings.ema_decay
        if decay and not self.ema:
            self.ema = self._copies()
        for group in self.optimizer.param_groups:
            group["lr"] = rate * group["share"]
        self.optimizer.step()
        if decay:
            self.counters.averaged += 1
            # It starts short, or a brief job would export little but its untrained beginning.
            decay = min(decay, (1 + self.counters.averaged) / (10 + self.counters.averaged))
            for name, average in self.ema.items():
                average.lerp_(self.parameters[name].detach(), 1 - decay)

    def note_validation(self, loss: float) -> None:
        """The untrained start never counts as the best: an adapter that does nothing is no result."""
        if not self.step:
            return
        if self.lowest and math.isfinite(loss) and (self.lowest.loss is None or loss < self.lowest.loss):
            self.lowest = Lowest(self.step, loss)
        if not self._keeps_best:
            return
        if math.isfinite(loss) and (self.counters.best_loss is None or loss < self.counters.best_loss):
            self.counters.best_loss, self.counters.worse, self.best = loss, 0, self._copies()
        else:
            self.counters.worse += 1

    @property
    def has_stopped_improving(self) -> bool:
        return bool(self._settings.patience and self.counters.worse >= self._settings.patience)

    @contextmanager
    def using_weights(self, weights: Mapping[str, Tensor]) -> Iterator[None]:
        """The model has these weights for a while. Given none, it keeps its own."""
        own = {name: self.parameters[name].data for name in weights}
        for name, value in weights.items():
            self.parameters[name].data = value
        try:
            yield
        finally:
            for name, value in own.items():
                self.parameters[name].data = value

    def snapshot(self) -> Snapshot:
        """It is copied while the next step's gradients are computed. Only `update` has to wait for that."""
        began = time.perf_counter()
        own = {name: parameter.data for name, parameter in self.parameters.items()}  # `using_weights` swaps them
        kinds = {"adapter": own, "ema": self.ema, "best": self.best}
        tensors = {f"{kind}/{name}": value for kind, weights in kinds.items() for name, value in weights.items()}
        numbers: dict[str, Any] = {}
        for name, parameter in self.parameters.items():
            for key, value in self.optimizer.state.get(parameter, {}).items():
                (tensors if isinstance(value, Tensor) else numbers)[f"optimizer/{name}/{key}"] = value
        values = {
            "step": self.step,
            "counters": asdict(self.counters),
            "groups": [{k: v for k, v in group.items() if k != "params"} for group in self.optimizer.param_groups],
            "numbers": numbers,
            "scaler": self.scaler.state_dict(),
            "lowest": self.lowest and asdict(self.lowest),
            "layout": asdict(self.layout),
            "asked_layout": asdict(self._asked_layout),
        }
        self._last_snapshot = Snapshot(self.step, tensors, {"state": json.dumps(values)}, began)
        return self._last_snapshot

    def restore(self, path: Path) -> None:
        device = next(iter(self.parameters.values())).device
        with safe_open(path, "pt") as file:
            values = json.loads(file.metadata()["state"])
            entries = {key: file.get_tensor(key).to(device, copy=True) for key in file.keys()}  # noqa: SIM118
        kinds: dict[str, dict[str, Any]] = defaultdict(dict)
        for key, value in (entries | values["numbers"]).items():
            kind, _, name = key.partition("/")
            kinds[kind][name] = value
        if {k: v.shape for k, v in kinds["adapter"].items()} != {k: v.shape for k, v in self.parameters.items()}:
            raise JobError("store_damaged", "The checkpoint's layers are not the model's")
        for name, parameter in self.parameters.items():
            parameter.data.copy_(kinds["adapter"][name])
        self.ema, self.best = kinds["ema"], kinds["best"]

        # Not load_state_dict, which would cast 8-bit state to the parameters' type.
        for key, value in kinds["optimizer"].items():
            name, _, entry = key.partition("/")
            self.optimizer.state[self.parameters[name]][entry] = value
        for group, saved_group in zip(self.optimizer.param_groups, values["groups"], strict=True):
            group.update(saved_group)
        if values["scaler"]:
            self.scaler.load_state_dict(values["scaler"])
        self.step, self.counters = values["step"], Counters(**values["counters"])
        if lowest := values.get("lowest"):
            self.lowest = Lowest(**lowest)
        else:
            self.lowest = Lowest(loss=self.counters.best_loss) if self._settings.patience else None
        # The checkpoint may be that of a job which this one extends, with the other choice.
        if self._keeps_best and not self.best:
            self.lowest = Lowest()
        elif not self._keeps_best:
            self.best, self.counters.best_loss, self.counters.worse = {}, None, 0
        # A layout that was shrunk to fit stays, since it decides the rounding, unless the recipe now asks for another.
        if Layout(**values["asked_layout"]) == self._asked_layout:
            self.layout, self.has_settled_layout = Layout(**values["layout"]), True

    def _copies(self) -> dict[str, Tensor]:
        return {name: parameter.detach().clone() for name, parameter in self.parameters.items()}
