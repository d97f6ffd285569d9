"""What an adapter's file does to each weight of a model, with the meaning that PEFT gives it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from trainer.adapters.lora.pairs import Pair
from trainer.adapters.lora.read import read_pairs, read_tokens
from trainer.adapters.lycoris.factors import Factors, read_factors
from trainer.adapters.new_tokens import PEFT_ENDING, TrainedTokens
from trainer.adapters.wrapper import is_transposed
from trainer.compat.experts import stack_names
from trainer.errors import JobError

WEIGHTS_AT_ONCE = 1 << 22  # that are widened to fp32

Change = Callable[[Tensor], Tensor]  # of a weight, which it may overwrite
Changes = dict[str, Change]  # by the weight's name in its loaded model


@dataclass
class Effect:
    """Of an adapter on one model."""

    changes: Changes = field(default_factory=dict)
    unties_head: bool = False  # it changes the head, and not the embeddings that were the same tensor
    vocabulary: int | None = None  # its size, if new tokens make it grow


def read_effects(path: Path, models: Mapping[str, Any]) -> dict[str, Effect]:
    """On each of the models, which may be on the meta device. A tensor that has no known meaning is refused."""
    layers = {
        f"{name}.{inner}": (name, inner, layer) for name in models for inner, layer in models[name].named_modules()
    }
    stacks = {
        f"{at}.{stack}": len(getattr(layer, stack))
        for at, (*_, layer) in layers.items()
        for stack in stack_names(layer)
    }
    pairs, others = read_pairs(path, dict.fromkeys([*layers, *stacks], 0), {}, stacks)
    products: dict[str, Factors] = {}
    if others and not pairs:
        products, others = read_factors(path, layers, {})
    tokens = {table: rows for table, rows in read_tokens(path).items() if table in layers}
    if unknown := sorted(set(others) - {table + PEFT_ENDING for table in tokens}):
        raise JobError("cannot_merge", f"The adapter has {len(unknown)} tensors of no known use, such as {unknown[0]}")

    effects = {name: Effect() for name in models}
    for at, part in (pairs | products).items():
        if isinstance(part, Pair) and at in stacks:
            holder, _, stack = at.rpartition(".")
            name, inner, layer = layers[holder]
            effects[name].changes[f"{inner}.{stack}"] = partial(_add_to_experts, part, layer.is_transposed)
            continue
        name, inner, layer = layers[at]
        if not (isinstance(layer, nn.Linear | nn.Conv2d) or is_transposed(layer)):
            raise JobError("cannot_merge", f"The adapter is on {at}, a {type(layer).__name__}")
        effects[name].changes[f"{inner}.weight"] = partial(_add, part, is_transposed(layer))
        if hasattr(models[name], "get_output_embeddings") and layer is models[name].get_output_embeddings():
            effects[name].unties_head = len(names_of(layer.weight, models[name])) > 1
    for table, rows in tokens.items():
        name, _, layer = layers[table]
        _add_tokens(effects[name], models[name], layer, rows)
    return effects


def names_of(weight: Tensor, model: nn.Module) -> list[str]:
    """A tied weight has several."""
    return [name for name, other in model.named_parameters(remove_duplicate=False) if other is weight]


def _add(part: Pair | Factors, has_inputs_first: bool, weight: Tensor) -> Tensor:
    """The sum is made in fp32, and rounded once."""
    by_output = weight.T if has_inputs_first else weight
    if isinstance(part, Factors):
        outputs, inputs = (change := part.change()).shape
    else:
        outputs, inputs = len(part.up), part.down[0].numel()
    if (outputs, inputs) != (len(by_output), by_output[0].numel()):
        raise JobError("cannot_merge", f"The adapter does not fit a stored weight of shape {list(weight.shape)}")
    step = max(WEIGHTS_AT_ONCE // inputs, 1)
    for rows in (slice(start, start + step) for start in range(0, outputs, step)):
        frozen = by_output[rows].flatten(1).float()
        merged = frozen + change[rows] if isinstance(part, Factors) else _with_pair(frozen, part, rows)
        if not all(abs(end) <= torch.finfo(weight.dtype).max for end in merged.aminmax()):
            raise JobError("cannot_merge", f"A merged weight is NaN, or too large for {weight.dtype}")
        by_output[rows] = merged.view(by_output[rows].shape)
    return weight


def _with_pair(frozen: Tensor, pair: Pair, rows: slice) -> Tensor:
    merged = torch.addmm(frozen, pair.up.flatten(1)[rows], pair.down.flatten(1), alpha=pair.scale)
    return merged if pair.magnitude is None else merged * (pair.magnitude[rows] / merged.norm(dim=1))[:, None]


def _add_to_experts(pair: Pair, has_inputs_first: bool, stack: Tensor) -> Tensor:
    for weight, down, up in zip(stack, pair.down, pair.up, strict=True):
        _add(Pair(down, up, pair.alpha), has_inputs_first, weight)
    return stack


def _add_tokens(effect: Effect, model: Any, table: Any, tokens: TrainedTokens) -> None:
    size = max(tokens.ids) + 1
    effect.changes |= dict.fromkeys(names_of(table.weight, model), partial(_with_rows, tokens, size))
    if size > len(table.weight):
        effect.vocabulary = size
        if (bias := getattr(model.get_output_embeddings(), "bias", None)) is not None:
            effect.changes |= dict.fromkeys(names_of(bias, model), partial(_grown, size))


def _with_rows(tokens: TrainedTokens, size: int, table: Tensor) -> Tensor:
    table = _grown(size, table)
    table[tokens.ids] = tokens.rows.to(table.dtype)
    return table


def _grown(size: int, table: Tensor) -> Tensor:
    """New rows are the mean of the old ones, as they were in training."""
    if size <= len(table):
        return table
    return torch.cat([table, table.mean(0).expand(size - len(table), *table.shape[1:])])
