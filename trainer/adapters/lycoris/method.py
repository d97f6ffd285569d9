"""Puts a LoKr or a LoHa on a model, with its initial weights and dropout derived from the seed."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch
from torch import nn

from trainer.adapters.experts import ExpertStack
from trainer.adapters.lora.layers import SlotDropout
from trainer.adapters.lycoris.adapter import LohaAdapter, LokrAdapter
from trainer.adapters.lycoris.factors import Factors, read_factors
from trainer.adapters.lycoris.layers import LycorisLayer
from trainer.adapters.method import AdapterMethod, peft_targets, refuse_unused
from trainer.adapters.precision import for_delivery
from trainer.adapters.spec import is_wide
from trainer.adapters.wrapper import is_transposed, switched_off, weight_shape
from trainer.datasets.order import derive_seed
from trainer.errors import JobError
from trainer.recipe.schema import Lora


class LycorisMethod(AdapterMethod):
    """LoKr and LoHa, on PEFT's layers."""

    def __init__(self, settings: Lora, seed: int) -> None:
        super().__init__(settings, seed)
        self.layers: dict[str, LycorisLayer] = {}
        self._configs: dict[str, dict[str, Any]] = {}

    def adapt(self, name: str, model: nn.Module, paths: Sequence[str]) -> None:
        settings, own = self.settings, dict[str, LycorisLayer]()
        usual_alpha, targets = settings.alpha or settings.rank, peft_targets(model, paths)
        for inner in paths:
            path, base = f"{name}.{inner}", model.get_submodule(inner)
            if isinstance(base, ExpertStack) or is_transposed(base):
                problem = f"PEFT has no {settings.method} for {inner}, a {type(base).__name__}"
                raise JobError("recipe_invalid", f"{problem}. Use lora.method: lora, or other lora.targets.")
            rank, alpha = settings.rank, usual_alpha
            if settings.conv_rank and is_wide(weight_shape(base)):
                rank, alpha = settings.conv_rank, settings.conv_alpha or settings.conv_rank
            dropout = SlotDropout(settings.dropout, path, self.draws) if settings.dropout else None
            self.layers[path] = own[inner] = layer = LycorisLayer(base, settings, rank, alpha, dropout)
            layer.draw_factors(torch.Generator().manual_seed(derive_seed(self.seed, "init", path)))
            model.set_submodule(inner, layer)
        self._configs[name] = {
            "r": settings.rank,
            "alpha": usual_alpha,
            "target_modules": targets,
            "rank_pattern": {inner: layer.rank for inner, layer in own.items() if layer.rank != settings.rank},
            "alpha_pattern": {inner: layer.alpha for inner, layer in own.items() if layer.alpha != usual_alpha},
        } | ({"decompose_factor": settings.factor} if settings.factor else {})

    def parameters(self) -> dict[str, nn.Parameter]:
        return {f"{path}.{part}": value for path, layer in self.layers.items() for part, value in layer.factors.items()}

    def disabled(self) -> AbstractContextManager[None]:
        return switched_off([*self.layers.values(), *self.assistant])

    def adapter(self) -> LokrAdapter:
        values, notes = for_delivery(self.parameters(), self.settings.save_precision)
        layers = {
            path: Factors({part: values[f"{path}.{part}"] for part in layer.factors}, layer.alpha, layer.rank)
            for path, layer in self.layers.items()
        }
        return (LokrAdapter if self.settings.method == "lokr" else LohaAdapter)(layers, self._configs, notes)

    def start_from(self, path: Path) -> None:
        """Begin with the file's effect on the model, whatever its alpha. Layers that it lacks start as usual."""
        found, others = read_factors(path, self.layers, self.kohya_names)
        refuse_unused(others)
        for name, factors in found.items():
            layer = self.layers[name]
            own = layer.factors
            shapes = {part: value.shape for part, value in factors.tensors.items() if value.isfinite().all()}
            if shapes != {part: value.shape for part, value in own.items()}:
                problem = f"lora.init_from has another shape, or holds NaN, at {name}"
                raise JobError("recipe_invalid", f"{problem}. Check lora.rank and lora.factor.")
            for part, value in factors.tensors.items():
                own[part].data.copy_(value)
            next(iter(own.values())).data.mul_(factors.scale / layer.scale)
