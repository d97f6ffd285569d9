"""A trained LoRA, and its tensors under each format's names."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from trainer.adapters.adapter import Adapter, KohyaNames, is_within
from trainer.adapters.lora.pairs import Pair, fuse_pairs
from trainer.adapters.lora.read import read_pairs, read_tokens
from trainer.adapters.lora.stacks import flattened, peft_stems
from trainer.adapters.new_tokens import PEFT_ENDING, TrainedTokens
from trainer.errors import JobError


@dataclass
class LoraAdapter(Adapter):
    """One pair for each layer, by the layer's path."""

    peft_type = "LORA"

    pairs: dict[str, Pair]
    configs: dict[str, dict[str, Any]]
    tokens: dict[str, TrainedTokens] = field(default_factory=dict)  # by the table's path
    notes: Sequence[str] = ()

    @property
    def paths(self) -> list[str]:
        return list(self.pairs)

    def peft_tensors(self) -> dict[str, Tensor]:
        tensors = {path + PEFT_ENDING: tokens.rows for path, tokens in self.tokens.items()}
        stems = peft_stems(list(self._stacks))
        for path, pair in self.pairs.items():
            stem, stored = (stems[path], flattened(pair)) if pair.is_stack else (path, pair)
            tensors |= {f"{stem}.lora_A.weight": stored.down, f"{stem}.lora_B.weight": stored.up}
            if pair.magnitude is not None:
                tensors[f"{path}.lora_magnitude_vector"] = pair.magnitude
        return tensors

    def kohya_tensors(self, names: KohyaNames) -> dict[str, Tensor]:
        tensors: dict[str, Tensor] = {}
        for name, members in names.items():
            pair = fuse_pairs(self.pairs, members) if len(members) > 1 else self.pairs[next(iter(members))]
            parts = {"lora_down.weight": pair.down, "lora_up.weight": pair.up, "alpha": torch.tensor(float(pair.alpha))}
            if pair.magnitude is not None:
                parts["dora_scale"] = pair.magnitude.reshape(-1, *[1] * (pair.up.dim() - 1))
            tensors |= {f"{name}.{part}": tensor for part, tensor in parts.items()}
        return tensors

    def verify(self, path: Path, names: KohyaNames, model: str | None = None) -> None:
        ranks = {name: pair.rank for name, pair in self.pairs.items() if is_within(name, model)}
        pairs, others = read_pairs(path, ranks, names, self._stacks)
        tokens = read_tokens(path)
        values = [
            *(side for pair in pairs.values() for side in (pair.down, pair.up)),
            *(t.rows for t in tokens.values()),
        ]
        if not all(value.isfinite().all() for value in values):
            raise JobError("non_finite", f"{path.name} holds NaN or infinity")
        if not (
            set(others) == {table + PEFT_ENDING for table in self.tokens}
            and pairs.keys() == ranks.keys()
            and all(_same(pairs[at], self.pairs[at]) for at in pairs)
            and all(
                tokens[at].ids == ids and torch.equal(tokens[at].rows, rows.float())
                for at, (ids, rows) in self.tokens.items()
            )
        ):
            raise JobError("adapter_unusable", f"{path.name} does not read back as the trained adapter")
        if not any(pair.up.any() and pair.down.any() for pair in self.pairs.values()):
            raise JobError("adapter_unusable", "The trained adapter leaves the base model unchanged")

    @property
    def _stacks(self) -> dict[str, int]:
        return {path: len(pair.down) for path, pair in self.pairs.items() if pair.is_stack}


def _same(one: Pair, other: Pair) -> bool:
    return (
        torch.equal(one.down, other.down.float())
        and torch.equal(one.up, other.up.float())
        and math.isclose(one.scale, other.scale, rel_tol=1e-6)
        and (one.magnitude is None) == (other.magnitude is None)
    )
