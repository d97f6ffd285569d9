"""What one sample takes in a block: the tensors that autograd keeps, and those that live only for a moment.

Each layer's part is told from its name and shape. All figures are bytes.
"""

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import NamedTuple

from trainer.models.spec import Workload
from trainer.planning.network import Block, Layer
from trainer.recipe.schema import Lora

FP32 = 4  # autocast runs norms in it
# Kept for each value of a gated delta rule that runs in plain torch, in chunks of fp32. Counted on the stand-in card.
DELTA_RULE_BYTES = 90
_QUERY = re.compile(r"[._](q|q_proj|q_b_proj|query)$")
_KEY = re.compile(r"[._](k|k_proj|key)$")
_VALUE = re.compile(r"[._](v|v_proj|kv_b_proj|value)$")
_ALL_THREE = re.compile(r"(qkv|qkv_proj|query_key_value|c_attn|linear1|to_qkv_mlp_proj)$")
_MODULATION = re.compile(r"_mod\.|modulation|norm\w*\.linear$")
_OF_THE_TIMESTEP = re.compile(r"time_emb_proj|emb_layers")
_NORM_OF_HEADS = re.compile(r"norm_(added_)?[qk]$|[qk]_(layer)?norm$")


class Use(NamedTuple):
    """The memory that one sample takes in a block."""

    entry: float  # its input, which is all that gradient checkpointing keeps
    kept: float  # until the backward pass
    backward: float  # beside that, while its gradients are computed
    inference: float  # at the peak of a pass without gradients


@dataclass(frozen=True)
class Pass:
    """One sample's way through a network."""

    positions: Callable[[str], float]  # for each layer, by its path
    size: int  # of a value
    adapted: Collection[str]
    lora: Lora
    bytes_kept_by_norms: int
    workload: Workload

    def through(self, block: Block) -> Use:
        layers = [layer for layer in block.layers if not _sees_one_vector(layer)]
        if not layers:
            return Use(0, 0, 0, 0)
        if block.is_convolutional:
            entry = self.size * max(self._rows(layer) * layer.inputs for layer in layers)
            # A convolution keeps its input, and the group norm and activation before it keep theirs.
            kept = sum(self._rows(layer) * layer.inputs * self.size for layer in layers)
            kept += sum(self.positions(norm.path) * norm.width * 2 * FP32 for norm in block.norms)
            return Use(entry, kept, 2 * entry * FP32 / self.size, entry + 2 * entry * FP32 / self.size)
        streams = {self.positions(layer.path) for layer in layers if _makes_queries(layer)}
        stream = block.width * sum(streams or [max(self.positions(layer.path) for layer in layers)])
        kept = self._by_attention(block, layers) + self._by_feed_forward(block, layers) + self._by_norms(block)
        kept += self._by_adapter(block, layers, has_two_streams=len(streams) > 1)
        kept += self._by_delta_rule(layers)
        widest = self.size * max(self._rows(layer) * max(layer.inputs, layer.outputs) for layer in layers)
        entry, scores = self.size * stream, self.workload.unfused_heads * self.workload.tokens**2
        kept += scores * (FP32 + 2 * self.size)  # after the cap, after the softmax, and cast
        unseen = stream * self.workload.also_kept
        gated = self._by_gate_beside_attention(block, layers)  # freed before the widest gradient is made
        if gated:  # its norm has no weights, and its modulation lies outside the block
            kept += gated + stream * FP32
        backward = max(widest + entry - gated, scores * FP32, stream * self.workload.least_backward)
        return Use(entry, kept + unseen, backward, 3 * widest + 3 * entry + unseen)

    def _rows(self, layer: Layer) -> float:
        return self.positions(layer.path) * (self.workload.experts if layer.is_expert else 1)

    def _by_attention(self, block: Block, layers: list[Layer]) -> float:
        """Fused attention keeps its queries, keys, values and result, and never the matrix of scores."""
        norms_heads = any(_NORM_OF_HEADS.search(norm.path) for norm in block.norms)
        total = 0.0
        for layer in filter(_feeds_attention, layers):
            is_fused = bool(_ALL_THREE.search(layer.path))
            kept = self.size * layer.outputs
            if _makes_queries(layer):
                kept += self.size * (block.width if is_fused else layer.outputs)
            if norms_heads and not _VALUE.search(layer.path):
                kept += self.bytes_kept_by_norms * (2 * block.width if is_fused else layer.outputs)
            total += self._rows(layer) * kept
        return total

    def _by_delta_rule(self, layers: list[Layer]) -> float:
        ends = [layer for layer in layers if layer.path.endswith("linear_attn.out_proj")]
        return sum(self._rows(layer) * layer.inputs * DELTA_RULE_BYTES for layer in ends)

    def _by_feed_forward(self, block: Block, layers: list[Layer]) -> float:
        """An activation keeps its input. A gate keeps the activation's output too."""
        layers = [layer for layer in layers if not _feeds_attention(layer) and not _ends_attention(layer, block)]
        widened = sum(self._rows(layer) * layer.outputs for layer in layers if layer.outputs != block.width)
        narrowed = sum(self._rows(layer) * layer.inputs for layer in layers if layer.inputs != block.width)
        is_gated = widened > 1.5 * narrowed
        # Each token is copied for each of its experts, and each one's answer is kept for the router's gradient.
        routed = max((2 * self._rows(layer) * block.width for layer in layers if layer.is_expert), default=0)
        steps = 3 * FP32 * widened * self.workload.has_unfused_activation  # written out, each step keeps its input
        return self.size * (widened + narrowed * is_gated + routed) + steps

    def _by_gate_beside_attention(self, block: Block, layers: list[Layer]) -> float:
        """Where one layer feeds both, the activation's output is kept, and so are the two results once joined."""
        fused = [layer for layer in layers if layer.path.endswith("to_qkv_mlp_proj")]
        return sum(self._rows(layer) * self.size * (layer.outputs - 2 * block.width) for layer in fused)

    def _by_norms(self, block: Block) -> float:
        norms = [norm for norm in block.norms if not _NORM_OF_HEADS.search(norm.path)]
        total = sum(
            self.positions(norm.path) * norm.width * (FP32 if norm.has_bias else self.bytes_kept_by_norms)
            for norm in norms
        )
        for layer in block.layers:
            if not _MODULATION.search(layer.path):
                continue
            # It gives a shift, a scale and a gate for each sub-layer, whose norms have no weights.
            values = self.positions(layer.path) * block.width * round(layer.outputs / block.width / 3)
            if not norms:
                total += values * FP32
            if layer.path in self.adapted:  # what is scaled and what is gated
                total += values * (FP32 + self.size)
        return total

    def _by_adapter(self, block: Block, layers: list[Layer], has_two_streams: bool) -> float:
        """An adapted layer keeps its input. Several share one, unless each casts a layer norm's output for itself."""
        is_shared = self.size == FP32 or any(
            not norm.has_bias and not _NORM_OF_HEADS.search(norm.path) for norm in block.norms
        )
        total, inputs = 0.0, {}
        for layer in layers:
            if layer.path not in self.adapted:
                continue
            rows = self._rows(layer)
            if self.lora.method == "lora":  # LoKr and LoHa keep nothing of their rank's size
                total += rows * self.size * (self.lora.rank + 2 * layer.outputs * self.lora.dora)
            if self.lora.dropout:  # its own copy, and the mask
                total += rows * layer.inputs * (self.size + 1)
            elif has_two_streams or not _ends_attention(layer, block):  # else attention has kept it
                source = (layer.path.rpartition(".")[0], layer.inputs) if is_shared else layer.path
                inputs[source] = rows * layer.inputs * self.size
        return total + sum(inputs.values())


def _sees_one_vector(layer: Layer) -> bool:
    return bool(_MODULATION.search(layer.path) or _OF_THE_TIMESTEP.search(layer.path))


def _makes_queries(layer: Layer) -> bool:
    return bool(_QUERY.search(layer.path) or _ALL_THREE.search(layer.path))


def _feeds_attention(layer: Layer) -> bool:
    return _makes_queries(layer) or bool(_KEY.search(layer.path) or _VALUE.search(layer.path))


def _ends_attention(layer: Layer, block: Block) -> bool:
    within = layer.path.removeprefix(block.path).lower()
    return ("attn" in within or "attention" in within) and not _feeds_attention(layer)
