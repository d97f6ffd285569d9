"""Puts a LoRA on a model, with its initial weights and dropout derived from the seed."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch
from torch import nn

from trainer.adapters.experts import ExpertStack
from trainer.adapters.lora.adapter import LoraAdapter
from trainer.adapters.lora.layers import AdaptedLayer, SlotDropout
from trainer.adapters.lora.pairs import Pair
from trainer.adapters.lora.read import read_pairs, read_tokens
from trainer.adapters.lora.spec import plain_alpha
from trainer.adapters.lora.stacks import AdaptedStack
from trainer.adapters.method import Adaptable, AdapterMethod, peft_targets, refuse_unused
from trainer.adapters.new_tokens import PEFT_ENDING, TokenRows, TrainedTokens, add_token_rows
from trainer.adapters.peft_rules import HEAD_WITH_TOKENS, check_method_on_experts
from trainer.adapters.precision import for_delivery
from trainer.adapters.targets import shortest_endings
from trainer.adapters.wrapper import is_transposed, switched_off
from trainer.datasets.order import derive_seed
from trainer.errors import JobError
from trainer.recipe.schema import Lora


class LoraMethod(AdapterMethod):
    """LoRA and DoRA, on layers of our own."""

    def __init__(self, settings: Lora, seed: int) -> None:
        super().__init__(settings, seed)
        self.layers: dict[str, AdaptedLayer | AdaptedStack] = {}
        self._tables: dict[str, TokenRows] = {}  # with the rows of new tokens
        self._configs: dict[str, dict[str, Any]] = {}

    def attach(
        self, base: Adaptable, place: Callable[[nn.Module], None], quantise: Callable[[nn.Module], nn.Module] | None
    ) -> None:
        super().attach(base, place, quantise)
        if self.settings.dora and any(path not in self.layers for fused in self.kohya_names.values() for path in fused):
            raise JobError("recipe_invalid", "With lora.dora, target all of the layers that kohya's format fuses")

    def adapt(self, name: str, model: nn.Module, paths: Sequence[str]) -> None:
        settings = self.settings
        self._configs[name] = config = _peft_config(model, paths, settings)
        if any(f"{name}.{inner}" in self._tables for inner in paths):
            raise JobError("recipe_invalid", HEAD_WITH_TOKENS)
        if self._tables:
            tables = self._own_tables.items()
            config["trainable_token_indices"] = {at.removeprefix(f"{name}."): it.ids.tolist() for at, it in tables}
        for inner in paths:
            path = f"{name}.{inner}"
            rank = config.get("rank_pattern", {}).get(inner, config["r"])
            alpha = config.get("alpha_pattern", {}).get(inner, config["lora_alpha"])
            dropout = SlotDropout(settings.dropout, path, self.draws) if settings.dropout else None
            base, alpha = model.get_submodule(inner), plain_alpha(alpha, rank, settings)
            layer: AdaptedLayer | AdaptedStack
            if isinstance(base, ExpertStack):
                check_method_on_experts(settings)
                layer, inputs = AdaptedStack(base, rank, alpha, dropout), base.shape[2]
            else:
                layer = AdaptedLayer(base, rank, alpha, settings.dora, dropout)
                inputs = layer.down[0].numel()
            self.layers[path], bound = layer, 1 / math.sqrt(inputs)  # Kaiming-uniform, as in peft and kohya
            generator = torch.Generator().manual_seed(derive_seed(self.seed, "init", path))
            layer.down.data.uniform_(-bound, bound, generator=generator)
            model.set_submodule(inner, layer)

    def add_tokens(self, name: str, model: nn.Module, spellings: Mapping[int, Sequence[int]]) -> None:
        self._tables = {f"{name}.{inner}": table for inner, table in add_token_rows(model, spellings).items()}

    def parameters(self) -> dict[str, nn.Parameter]:
        return {
            f"{path}.{side}": parameter
            for path, layer in (*self.layers.items(), *self._own_tables.items())
            for side, parameter in layer.named_parameters(recurse=False)
        }

    def disabled(self) -> AbstractContextManager[None]:
        return switched_off([*self.layers.values(), *self._tables.values(), *self.assistant])

    def adapter(self) -> LoraAdapter:
        values, notes = for_delivery(self.parameters(), self.settings.save_precision)
        pairs = {
            path: Pair(values[f"{path}.down"], values[f"{path}.up"], layer.alpha, values.get(f"{path}.magnitude"))
            for path, layer in self.layers.items()
        }
        tokens = {
            path: TrainedTokens(table.ids.tolist(), values[f"{path}.rows"]) for path, table in self._own_tables.items()
        }
        return LoraAdapter(pairs, self._configs, tokens, notes)

    def start_from(self, path: Path) -> None:
        """Begin with the file's effect on the model, whatever its alpha. Layers that it lacks start as usual."""
        ranks = {name: layer.rank for name, layer in self.layers.items()}
        stacks = {name: len(layer.down) for name, layer in self.layers.items() if isinstance(layer, AdaptedStack)}
        pairs, others = read_pairs(path, ranks, self.kohya_names, stacks)
        unused = [key for key in others if key.removesuffix(PEFT_ENDING) not in self._own_tables]
        refuse_unused(unused or [name for name in pairs if name not in ranks])
        for name, pair in pairs.items():
            if (pair.magnitude is not None) != self.settings.dora:
                raise JobError("recipe_invalid", "lora.dora must be set as it was for lora.init_from")
            up = pair.up * (pair.scale / self.layers[name].scale)
            for side, value in (("down", pair.down), ("up", up), ("magnitude", pair.magnitude)):
                if value is None:
                    continue
                parameter = self.layers[name].get_parameter(side)
                if value.squeeze().shape != parameter.squeeze().shape or not value.isfinite().all():
                    raise JobError("recipe_invalid", f"lora.init_from has another shape, or holds NaN, at {name}")
                parameter.data.copy_(value.reshape(parameter.shape))
        for name, tokens in read_tokens(path).items():
            self._tables[name].start_from(tokens)

    @property
    def _own_tables(self) -> dict[str, TokenRows]:
        """Without a tied head, whose rows are the embedding's."""
        owners = {table.rows: path for path, table in reversed(self._tables.items())}
        return {path: table for path, table in self._tables.items() if owners[table.rows] == path}


def _peft_config(model: nn.Module, paths: Sequence[str], settings: Lora) -> dict[str, Any]:
    """It goes into the exported files, so it names only what is used: older loaders refuse unknown fields."""
    modules = dict(model.named_modules())
    stacks = [path for path, layer in modules.items() if isinstance(layer, ExpertStack)]
    config: dict[str, Any] = {
        "r": settings.rank,
        "lora_alpha": _whole(settings.alpha or settings.rank),
        "target_modules": peft_targets(model, paths),
        "lora_dropout": 0.0,
        "fan_in_fan_out": any(is_transposed(model.get_submodule(path)) for path in paths),
    }
    wide = [path for path in paths if getattr(model.get_submodule(path), "kernel_size", (1, 1)) != (1, 1)]
    if settings.conv_rank and wide:
        config["rank_pattern"] = dict.fromkeys(wide, settings.conv_rank)
        config["alpha_pattern"] = dict.fromkeys(wide, _whole(settings.conv_alpha or settings.conv_rank))
    if chosen := [path for path in paths if path in stacks]:
        config["target_parameters"] = shortest_endings(chosen, [*modules, *map(_last_name, stacks)])
    switches = {"use_dora": settings.dora, "use_rslora": settings.rslora}
    return config | {name: True for name, is_on in switches.items() if is_on}


def _last_name(path: str) -> str:
    return path.rpartition(".")[2]


def _whole(number: float) -> float:
    return int(number) if number == int(number) else number
