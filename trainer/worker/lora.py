"""Puts a LoRA on a model, with its initial weights and dropout derived from the seed."""

import difflib
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, inject_adapter_in_model
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from trainer.data.order import derive_seed
from trainer.errors import JobError
from trainer.export.adapter import Adapter, Pair
from trainer.export.read import read_pairs
from trainer.families.base import Family
from trainer.recipe.schema import Lora

Draws = list[tuple[int, int | None]]  # the seed and unpadded length of each sample in the forward pass


class SlotDropout(nn.Module):
    """A sample's mask depends on its seed and the layer, not on its neighbours or on what was drawn before.
    So it is the same in any micro-batch, after a resume, and when gradient checkpointing computes it again."""

    def __init__(self, rate: float, path: str, draws: Draws) -> None:
        super().__init__()
        self.rate, self.path, self.draws = rate, path, draws

    def forward(self, x: Tensor) -> Tensor:
        if not self.draws:
            return x
        noise = torch.ones(x.shape, device=x.device)
        # Layers that see samples merged, such as experts and the head, get one mask for all of them.
        by_sample = x.dim() > 2 and len(x) == len(self.draws)
        parts = [(seed, noise[row, :length]) for row, (seed, length) in enumerate(self.draws)] if by_sample else []
        for seed, part in parts or [(self.draws[0][0], noise)]:
            part.uniform_(generator=torch.Generator(x.device).manual_seed(derive_seed(seed, self.path)))
        return x * (noise >= self.rate) / (1 - self.rate)


class LoraModel:
    def __init__(self, family: Family, settings: Lora, seed: int) -> None:
        model = family.load().requires_grad_(False)
        self.rank, self.alpha = settings.rank, settings.alpha or settings.rank
        self.draws: Draws = []
        paths = _select(model, family, settings.targets)
        self._targets = _shortest_endings(paths, [path for path, _ in model.named_modules()])
        self._transposed = any(isinstance(model.get_submodule(path), Conv1D) for path in paths)
        config = LoraConfig(
            r=self.rank, lora_alpha=self.alpha, target_modules=self._targets, fan_in_fan_out=self._transposed
        )
        inject_adapter_in_model(config, model)
        model.eval()  # the base model's own dropout stays off

        self.layers: dict[str, Any] = {path: model.get_submodule(path) for path in paths}
        self.parameters: dict[str, nn.Parameter] = {}
        for path, layer in self.layers.items():
            down, up = layer.lora_A["default"].float().weight, layer.lora_B["default"].float().weight
            bound = 1 / math.sqrt(down[0].numel())  # Kaiming-uniform, as in peft and kohya
            generator = torch.Generator().manual_seed(derive_seed(seed, "init", path))
            down.data.copy_(torch.empty(down.shape).uniform_(-bound, bound, generator=generator))
            self.parameters |= {f"{path}.down": down, f"{path}.up": up}
            if settings.dropout:
                layer.lora_dropout["default"] = SlotDropout(settings.dropout, path, self.draws)

    def adapter(self) -> Adapter:
        values = {name: parameter.detach().cpu() for name, parameter in self.parameters.items()}
        pairs = {
            path: Pair(values[f"{path}.down"], values[f"{path}.up"], self.alpha / self.rank) for path in self.layers
        }
        return Adapter(pairs, self.rank, self.alpha, self._targets, self._transposed)

    def start_from(self, path: Path) -> None:
        """Begin with the file's effect on the model, whatever its alpha. Layers that it lacks start as usual."""
        pairs, unused = read_pairs(path, self.layers)
        if unused:
            problem = f"{len(unused)} tensors for layers that this recipe does not train, such as {unused[0]}"
            raise JobError("recipe_invalid", f"lora.init_from has {problem}. Check model.name and lora.targets.")
        for layer, pair in pairs.items():
            for side, value in (("down", pair.down), ("up", pair.up * (pair.scale / (self.alpha / self.rank)))):
                parameter = self.parameters[f"{layer}.{side}"]
                if value.squeeze().shape != parameter.squeeze().shape or not value.isfinite().all():
                    raise JobError("recipe_invalid", f"lora.init_from is for another model, or holds NaN, at {layer}")
                parameter.data.copy_(value.reshape(parameter.shape))


def _select(model: nn.Module, family: Family, targets: str | Sequence[str]) -> list[str]:
    paths = [path for path, layer in model.named_modules() if isinstance(layer, nn.Linear | nn.Conv2d | Conv1D)]
    if targets == "auto":
        return [path for path in paths if family.is_default_target(path)]
    names = sorted({path.rpartition(".")[2] for path in paths})
    for target in targets:
        if not _ending_in(paths, [target]):
            offer = ", ".join(difflib.get_close_matches(target, names) or names)
            raise JobError(
                "recipe_invalid", f"lora.targets: no linear or convolution layer is named {target}. Try {offer}."
            )
    return _ending_in(paths, targets)


def _ending_in(paths: Sequence[str], endings: Sequence[str]) -> list[str]:
    dotted = tuple(f".{ending}" for ending in endings)
    return [path for path in paths if f".{path}".endswith(dotted)]


def _shortest_endings(chosen: Sequence[str], every: Sequence[str]) -> list[str]:
    """Loaders want short names such as `q_proj`, but these must select no other module."""
    others = set(every) - set(chosen)
    taken = {".".join(parts[start:]) for path in others for parts in [path.split(".")] for start in range(len(parts))}
    endings = set()
    for path in chosen:
        parts = path.split(".")
        candidates = (".".join(parts[start:]) for start in reversed(range(len(parts))))
        endings.add(next((name for name in candidates if name not in taken and not name.isdigit()), path))
    return sorted(endings)
