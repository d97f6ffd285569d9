"""The two matrices of one layer's LoRA."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor


class Pair(NamedTuple):
    """The layer's weight changes by `scale * up @ down`. With DoRA, each row is then scaled to its `magnitude`.

    For a stack of experts, both matrices have one more dimension in front. `alpha` is what gives the scale when it is
    divided by the rank, so under rsLoRA it is √rank times the recipe's.
    """

    down: Tensor
    up: Tensor
    alpha: float
    magnitude: Tensor | None = None

    @property
    def is_stack(self) -> bool:
        return self.down.dim() == 3

    @property
    def rank(self) -> int:
        return self.up.shape[2 if self.is_stack else 1]

    @property
    def scale(self) -> float:
        return self.alpha / self.rank


def fuse_pairs(pairs: Mapping[str, Pair], members: Mapping[str, int]) -> Pair:
    """One pair with exactly the effect of the `members`: their ranks add up, and so must their alphas."""
    trained = [pairs[path] for path in members if path in pairs]
    up = torch.block_diag(
        *(pairs[path].up if path in pairs else trained[0].up.new_zeros(rows, 0) for path, rows in members.items())
    )
    magnitudes = [pair.magnitude for pair in trained if pair.magnitude is not None]
    magnitude = torch.cat(magnitudes) if magnitudes else None
    return Pair(torch.cat([pair.down for pair in trained]), up, sum(pair.alpha for pair in trained), magnitude)
