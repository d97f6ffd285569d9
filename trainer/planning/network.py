"""A network's blocks and layers, told from the names and shapes of its weights."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from trainer.sources.base_models import Header

# A UNet nests its blocks. In any other network, a block is the outermost numbered thing that has parts of its own.
_BLOCK = re.compile(r"(.*(?:transformer_blocks|resnets|attentions|samplers)\.\d+)\.|(.*?\.\d+)\.(?!weight$|bias$)")
# Numbered too, but they run once before the blocks, and are neither quantised nor offloaded.
_BEFORE_THE_BLOCKS = ("distilled_guidance_layer.", "condition_embedder.")
_EXPERT = re.compile(r"\.experts\.(\d+)\.")
_TABLES = re.compile(r"embed_tokens|embed_in|embedding|embed_positions|wte|wpe|relative_attention_bias")
_FLOAT_BYTES = {"F64": 8, "F32": 4, "F16": 2, "BF16": 2, "F8_E4M3": 1, "F8_E5M2": 1}


class Layer(NamedTuple):
    """A linear or convolution layer, or one expert's share of a stack of them."""

    path: str
    outputs: int
    inputs: int
    kernel: int = 1  # its area

    @property
    def parameters(self) -> int:
        return self.outputs * self.inputs * self.kernel

    @property
    def is_expert(self) -> bool:
        return ".experts." in self.path


class Norm(NamedTuple):
    """A normalisation that has weights."""

    path: str
    width: int
    has_bias: bool  # as a layer norm or group norm has, and an RMS norm has not


@dataclass(frozen=True)
class Block:
    """What gradient checkpointing computes again as a whole."""

    path: str
    tensors: Mapping[str, Header]

    @cached_property
    def layers(self) -> list[Layer]:
        """Of a block's experts, only the first."""
        layers = []
        # GPT-2 keeps its weights transposed, which shows in the one that makes queries, keys and values.
        is_transposed = any("c_attn.w" in key and shape[0] < shape[1] for key, (shape, _) in self.tensors.items())
        for key, (shape, _) in self.tensors.items():
            path = key.removesuffix(".weight")
            if len(shape) < 2 or _TABLES.search(key) or ((expert := _EXPERT.search(key)) and int(expert[1])):
                continue
            if len(shape) == 3 and ".experts." in key:
                layers.append(Layer(path, shape[1], shape[2]))
            elif is_transposed:
                layers.append(Layer(path, shape[1], shape[0]))
            elif key.endswith(".weight"):
                layers.append(Layer(path, shape[0], shape[1], math.prod(shape[2:])))
        return layers

    @cached_property
    def norms(self) -> list[Norm]:
        vectors = {key: shape[0] for key, (shape, _) in self.tensors.items() if len(shape) == 1}
        paths = [key.removesuffix(".weight") for key in vectors if key.endswith(".weight")]
        return [Norm(path, vectors[f"{path}.weight"], f"{path}.bias" in vectors) for path in paths]

    @cached_property
    def width(self) -> int:
        """Of the stream that runs through it, which nearly every layer reads or writes."""
        sides = Counter(side for layer in self.layers for side in dict.fromkeys((layer.outputs, layer.inputs)))
        return sides.most_common(1)[0][0]

    @property
    def is_convolutional(self) -> bool:
        return any(layer.kernel > 1 for layer in self.layers) and not self.can_be_offloaded

    @property
    def can_be_offloaded(self) -> bool:
        """Of a UNet's, only the transformer blocks can."""
        return not re.search(r"(resnets|attentions|samplers)\.\d+$", self.path)


@dataclass(frozen=True)
class Network:
    """One model or component."""

    tensors: Mapping[str, Header]
    copied: int = 0  # weights that its loader rearranges, so that they lie in memory and not in mapped files

    @cached_property
    def blocks(self) -> list[Block]:
        grouped: dict[str, dict[str, Header]] = defaultdict(dict)
        for key, header in self.tensors.items():
            if (match := _BLOCK.match(key)) and not key.startswith(_BEFORE_THE_BLOCKS):
                grouped[match[1] or match[2]][key] = header
        return [block for path, tensors in grouped.items() if (block := Block(path, tensors)).layers]

    @property
    def vocabulary(self) -> tuple[int, int]:
        """The rows and the width of its largest table."""
        tables = [shape for key, (shape, _) in self.tensors.items() if len(shape) == 2 and _TABLES.search(key)]
        rows, width = max(tables, default=(0, 0))
        return rows, width

    @property
    def is_packed(self) -> bool:
        """Whether it came quantised, so that its shapes are not those of its layers."""
        return any(
            len(shape) > 1 and dtype not in _FLOAT_BYTES and math.prod(shape) > 1 << 16
            for shape, dtype in self.tensors.values()
        )

    @property
    def stored_bytes(self) -> int:
        return sum(loaded_bytes(header, _FLOAT_BYTES.get(header.dtype, 1)) for header in self.tensors.values())

    def loaded_bytes(self, size: int) -> int:
        return sum(loaded_bytes(header, size) for header in self.tensors.values())

    def is_stored_in(self, size: int) -> bool:
        """Whether its largest tensor has that many bytes a value, so that its files are mapped and not copied."""
        largest = max(self.tensors.values(), key=lambda header: math.prod(header.shape), default=None)
        return largest is None or _FLOAT_BYTES.get(largest.dtype, size) == size


def loaded_bytes(header: Header, size: int) -> int:
    """A float is cast to `size` bytes. What came packed into integers stays so."""
    packed = {"U8": 1, "I8": 1, "I32": 4}
    return math.prod(header.shape) * packed.get(header.dtype, size)
