"""Everything that changes during training. There is no random state: draws derive from the step."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import safe_open
from torch import Tensor, nn

from trainer.errors import JobError
from trainer.recipe.schema import Train
from trainer.worker.device import Device

CPU_MICRO_BATCH = 4  # a CPU gains nothing from more, and the system kills a process that takes too much memory


@dataclass(frozen=True)
class Layout:
    """How a step is fitted into memory."""

    micro_batch_size: int
    gradient_checkpointing: bool

    def smaller(self) -> "Layout | None":
        if self.micro_batch_size > 1:
            return Layout(self.micro_batch_size // 2, self.gradient_checkpointing)
        return None if self.gradient_checkpointing else Layout(1, True)


class Snapshot(NamedTuple):
    step: int
    tensors: dict[str, Tensor]
    metadata: dict[str, str]


class State:
    def __init__(self, parameters: dict[str, nn.Parameter], settings: Train, device: Device) -> None:
        self.parameters = parameters
        self.step = 0
        self.bad_steps = 0  # in a row with a non-finite loss or gradient
        self.optimizer = torch.optim.AdamW(
            parameters.values(), betas=settings.betas, weight_decay=settings.weight_decay, fused=True
        )
        self.scaler = torch.amp.GradScaler(device.place.type, enabled=device.precision == "fp16")
        automatic = settings.batch_size if device.place.type == "cuda" else CPU_MICRO_BATCH
        micro = automatic if settings.micro_batch_size == "auto" else settings.micro_batch_size
        self.layout = self._asked_layout = Layout(min(micro, settings.batch_size), settings.gradient_checkpointing)

    def snapshot(self) -> Snapshot:
        """Copies, so that training may go on while they are written."""
        optimizer, names = self.optimizer.state_dict(), list(self.parameters)
        tensors: dict[str, Tensor] = {f"adapter/{name}": value for name, value in self.parameters.items()}
        for index, entries in optimizer["state"].items():
            tensors |= {f"optimizer/{names[index]}/{key}": value for key, value in entries.items()}
        values = {
            "step": self.step,
            "bad_steps": self.bad_steps,
            "groups": [{k: v for k, v in group.items() if k != "params"} for group in optimizer["param_groups"]],
            "scaler": self.scaler.state_dict(),
            "layout": asdict(self.layout),
            "asked_layout": asdict(self._asked_layout),
        }
        copies = {name: tensor.detach().to("cpu", copy=True) for name, tensor in tensors.items()}
        return Snapshot(self.step, copies, {"state": json.dumps(values)})

    def restore(self, path: Path) -> None:
        with safe_open(path, "pt") as file:
            values = json.loads(file.metadata()["state"])
            tensors = {key: file.get_tensor(key).clone() for key in file.keys()}  # noqa: SIM118
        saved = {key.removeprefix("adapter/"): value for key, value in tensors.items() if key.startswith("adapter/")}
        if {k: v.shape for k, v in saved.items()} != {k: v.shape for k, v in self.parameters.items()}:
            raise JobError("store_damaged", "The checkpoint's layers are not the model's")
        for name, parameter in self.parameters.items():
            parameter.data.copy_(saved[name])

        optimizer, indexes = self.optimizer.state_dict(), {name: at for at, name in enumerate(self.parameters)}
        for key, value in tensors.items():
            if key.startswith("optimizer/"):
                _, name, entry = key.split("/")
                optimizer["state"].setdefault(indexes[name], {})[entry] = value
        for group, saved_group in zip(optimizer["param_groups"], values["groups"], strict=True):
            group.update(saved_group)
        self.optimizer.load_state_dict(optimizer)
        if values["scaler"]:
            self.scaler.load_state_dict(values["scaler"])
        self.step, self.bad_steps = values["step"], values["bad_steps"]
        # A layout that was shrunk to fit stays, since it decides the rounding, unless the recipe now asks for another.
        if Layout(**values["asked_layout"]) == self._asked_layout:
            self.layout = Layout(**values["layout"])
