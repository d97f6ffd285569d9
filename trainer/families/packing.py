"""Rows laid end to end with no padding, and attention kept within each."""

from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from trainer.families.base import to_device

# Those in which tokens meet only in plain causal attention. tests/contract holds each to the padded path.
MODEL_TYPES = (
    *("gemma", "gpt2", "gpt_neox", "granite", "llama", "mistral", "mixtral", "olmo2", "phi", "phi3", "qwen2", "qwen3"),
    *("qwen3_moe", "smollm3"),
)
MOST_CALLS = 8  # past this many rows, attention alone is padded: on a GPU a call for each would cost more
_NAME = "train_lora_packed"


def enable_packing(model: Any) -> bool:
    """Returns whether the model fits. From then on it takes `row_lengths`, and works as before without them."""
    config = model.config
    windowed = getattr(config, "sliding_window", None) and getattr(config, "use_sliding_window", True)
    capped = getattr(config, "attn_logit_softcapping", None) or getattr(config, "final_logit_softcapping", None)
    if config.model_type not in MODEL_TYPES or windowed or capped or config._attn_implementation != "sdpa":
        return False
    from transformers import AttentionInterface

    AttentionInterface.register(_NAME, torch.compiler.disable(_attend))  # or each set of lengths would compile
    model.set_attn_implementation(_NAME)
    return config._attn_implementation == _NAME


def _attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, row_lengths: Tensor | None = None, **options: Any
) -> tuple[Tensor, None]:
    """Takes (1, heads, tokens, width), and returns (1, tokens, heads, width)."""
    from transformers.integrations.sdpa_attention import sdpa_attention_forward as attend

    lengths = [] if row_lengths is None else row_lengths.tolist()  # a tensor, whose values compiled code ignores
    if len(lengths) < 2:
        return attend(module, query, key, value, mask, **options)
    if len(lengths) <= MOST_CALLS:
        rows = zip(*(tensor.split(lengths, 2) for tensor in (query, key, value)), strict=True)
        return torch.cat([attend(module, *row, None, **options)[0] for row in rows], 1), None
    places, real = _padded_places(tuple(lengths), query.device)
    padded = (part[0][:, places].transpose(0, 1) for part in (query, key, value))
    return attend(module, *padded, None, **options)[0].flatten(0, 1)[real][None], None


@lru_cache(maxsize=1)
def _padded_places(lengths: tuple[int, ...], device: torch.device) -> tuple[Tensor, Tensor]:
    """The token at each place of the padded rows, and the places that are no padding."""
    places = pad_sequence(list(torch.arange(sum(lengths)).split(list(lengths))), batch_first=True, padding_value=-1)
    return to_device(places.clamp(min=0), device), to_device((places.flatten() >= 0).nonzero()[:, 0], device)
