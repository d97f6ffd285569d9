"""Rounds an adapter to `lora.save_precision`, unless that would spoil it."""

from collections import defaultdict
from collections.abc import Mapping

import torch
from torch import Tensor

MOST_ERROR = 0.01  # of a kind of tensor, by its norm; bf16 rounds off about 0.002

_DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}


def for_delivery(parameters: Mapping[str, Tensor], precision: str) -> tuple[dict[str, Tensor], list[str]]:
    """Copies on the host, and what to warn of. A finished training is never refused for its precision."""
    exact = {name: parameter.detach().to("cpu", copy=True) for name, parameter in parameters.items()}
    if precision == "fp32":
        return exact, []
    # DoRA's magnitudes scale the base's own weights, so their rounding would outweigh what they have learned.
    rounded = {name: value.to(_DTYPES[precision]) for name, value in exact.items() if _kind(name) != "magnitude"}
    if problem := _loss_in(rounded, exact):
        return exact, [f"The adapter's values are {problem} for {precision}, so it is delivered in fp32. Use bf16."]
    return exact | rounded, []


def _loss_in(rounded: Mapping[str, Tensor], exact: Mapping[str, Tensor]) -> str | None:
    """Kinds are judged apart, since those that start at zero stay far smaller than the others."""
    errors, sizes = defaultdict[str, float](float), defaultdict[str, float](float)
    for name, value in rounded.items():
        if value.isinf().any():
            return "too large"
        errors[_kind(name)] += float((value.float() - exact[name]).square().sum())
        sizes[_kind(name)] += float(exact[name].square().sum())
    return "too small" if any(errors[kind] > MOST_ERROR**2 * sizes[kind] for kind in sizes) else None


def _kind(name: str) -> str:
    return name.rpartition(".")[2]
