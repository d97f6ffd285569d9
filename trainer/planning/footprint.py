"""The bytes that a job holds on one device in each phase, for any layout."""

import math
import re
from collections.abc import Collection, Sequence
from functools import cached_property, partial
from typing import NamedTuple

from trainer.contracts.editions import FIRST_EDITION
from trainer.models.causal_lm.chunking import MOST_LOGITS
from trainer.models.image import clips, tiling
from trainer.models.spec import Part, Shapes
from trainer.planning import layout as rules
from trainer.planning.activations import FP32, Pass, Use
from trainer.planning.adapter import Shape, adapted_layers, layers_in, parameter_shapes, token_shapes
from trainer.planning.layout import BLOCKS_IN_FLIGHT, Layout
from trainer.planning.network import Network, loaded_bytes
from trainer.planning.subject import Subject

QUANTISED_BYTES = {"fp8": 1, "4bit": 0.5625}  # NF4 has an fp32 scale for every 64 weights
SHARDED_BLOCKS_IN_FLIGHT = 5  # in use, gathered ahead, and their staging copies
BYTES_OF_A_LOGIT = 8
BYTES_OF_A_REBUILT_WEIGHT = 16
# How many feature maps at full resolution a VAE holds at once, as counted on the stand-in card. A video VAE pads the
# input of each convolution to three frames.
_VAE_MAPS = {"encoder": 5, "decoder": 6}
_VIDEO_VAE_MAPS = {"encoder": 10, "decoder": 18}
_CLIP_MAPS = {"encoder": 36, "decoder": 58}  # four frames at a time, with two earlier ones for each convolution
_FOLDED_CLIP_MAPS = {"encoder": 45, "decoder": 84}  # a VAE that folds pixels also has a shortcut around each stage


class Weights(NamedTuple):
    """A network's frozen weights."""

    fixed: float  # what stays on the card
    blocks: list[float]  # what can be offloaded or sharded

    @property
    def whole(self) -> float:
        return self.fixed + sum(self.blocks)

    def on_card(self, offloaded: int) -> float:
        """Blocks differ in size, and those that are offloaded are spread evenly among them."""
        if offloaded <= BLOCKS_IN_FLIGHT:
            return self.whole
        return self.whole - self.on_host(offloaded) + BLOCKS_IN_FLIGHT * max(self.blocks)

    def on_host(self, offloaded: int) -> float:
        return sum(self.blocks) * offloaded / len(self.blocks) if offloaded else 0

    @property
    def least(self) -> float:
        return min(self.on_card(len(self.blocks)), self.whole)


class Footprint:
    """One rank's share of a job. On a CPU there is no autocast, and the figures are only near."""

    def __init__(self, subject: Subject) -> None:
        self.subject, self._recipe, self._workload = subject, subject.recipe, subject.workload
        self._train = train = subject.recipe.train
        self.size = FP32 if train.precision == "fp32" else 2
        self._main, *others = subject.family.parts(subject.recipe)
        self._mains = [self._main, *(part for part in others if part.role == "main")]  # a pass runs one of them
        self._encoders = [part for part in others if part.role == "encoder"]
        self._autoencoder = next((part for part in others if part.role == "autoencoder"), None)
        self.is_sharded = train.shard and subject.ranks > 1
        self._adapted = {part.name: self._adapted_layers(part) for part in (*self._mains, *self._encoders)}
        self._weights = {part.name: self._weigh(part) for part in (self._main, *others)}
        self._uses = {part.name: self._walk(part) for part in (self._main, *self._encoders)}
        mains = [self._weights[part.name] for part in self._mains]
        self.main = Weights(sum(it.fixed for it in mains), [block for it in mains for block in it.blocks])
        self.adapted = self._adapted[self._main.name]
        self._sequences = 2 if train.objective == "dpo" else 1  # in a sample

    @cached_property
    def trained_shapes(self) -> list[Shape]:
        pairs = [shape for layers in self._adapted.values() for shape in parameter_shapes(layers, self._recipe)]
        return pairs + token_shapes(self.subject)

    @cached_property
    def trained(self) -> int:
        return sum(map(math.prod, self.trained_shapes))

    @property
    def adapter(self) -> float:
        """With its gradients and the optimiser's state."""
        return self.trained * (FP32 + rules.state_bytes(self._train))

    def weights(self, offloaded: int) -> float:
        """Of the main model and of the encoders that run at every step."""
        main = self.main.on_card(offloaded)
        if self.is_sharded and self.main.blocks:
            gathered = SHARDED_BLOCKS_IN_FLIGHT * max(self.main.blocks)
            main = self.main.fixed + sum(self.main.blocks) / self.subject.ranks + gathered
        live = [part for part in self._encoders if part.is_live]
        held = [self._weights[p.name].fixed if self._is_streamed(p) else self._weights[p.name].whole for p in live]
        return main + sum(held)

    def activations(self, layout: Layout) -> float:
        samples = self.samples_in(layout) * self._sequences
        uses = self._uses[self._main.name]
        learning = [use for part in self._encoders if self._adapted[part.name] for use in self._uses[part.name]]
        kept = samples * sum(use.kept for use in learning)
        if layout.gradient_checkpointing:
            kept += samples * sum(use.entry for use in uses)
            passing = samples * max((use.kept + use.backward for use in uses), default=0)
        else:
            kept += samples * sum(use.kept for use in uses) + self.trained * self.size  # the adapter, cast
            passing = samples * max((use.backward for use in uses), default=0)
        streaming = [self._running(part, samples) for part in self._encoders if part.is_live]
        return max([kept + max(passing + self._widened + self._rebuilt, self._loss(samples)), *streaming])

    def step(self, layout: Layout, offloaded: int = 0) -> float:
        return self.weights(offloaded) + self.adapter + self.activations(layout)

    def samples_in(self, layout: Layout) -> int:
        own = math.ceil(self._train.batch_size / self.subject.ranks)
        return min(layout.micro_batch_size, own, self.subject.samples)

    def encoding(self, budget: float) -> float:
        """The VAE, with as much of the text encoders beside it as leaves room to work."""
        if not self._autoencoder:
            return 0
        held = self._weights[self._autoencoder.name].whole
        work = self._encoder_work()
        for part in self._encoders:
            if part.is_live:
                continue
            weights = self._weights[part.name]
            room = 0 if self._train.offload is True else budget - rules.WORKING_ROOM - held
            in_flight = 0.0  # on the card only while the encoder runs
            if self._train.offload is False or weights.whole <= room:
                held += weights.whole
            else:
                in_flight = weights.least - weights.fixed
                held += max(room, weights.least) - in_flight
            work = max(work, in_flight + max((use.inference for use in self._uses[part.name]), default=0))
        return held + work

    def sampling(self, offloaded: int, budget: float) -> float:
        if not self._recipe.samples.prompts:
            return 0
        held = self.weights(offloaded) + self.adapter
        if not self._autoencoder:  # a prompt and its answer are short beside a micro-batch
            return held
        held += self._weights[self._autoencoder.name].whole
        size = self._recipe.samples.size
        pixels = math.prod(size) if size else self._workload.pixels
        passes = 2 if "samples.negative_prompt" in self.subject.family.settings and not self._takes_clips else 1
        one_pass = max((use.inference for use in self._uses[self._main.name]), default=0)
        frames = self._recipe.samples.frames or self._workload.frames
        longer = clips.latent_frames(frames) / clips.latent_frames(self._workload.frames)
        denoising = passes * one_pass * longer * pixels / self._workload.pixels + self._widened
        return held + max(denoising, self._decoder_work(pixels, frames, budget - held))

    def on_host(self, offloaded: int) -> float:
        """The weights that lie in host memory throughout."""
        streamed = [self._weights[part.name] for part in self._encoders if self._is_streamed(part)]
        return self.main.on_host(offloaded) + sum(sum(weights.blocks) for weights in streamed)

    @property
    def converted(self) -> float:
        """The host memory that loading one model takes. Files already in the right precision are only mapped."""

        def copy(part: Part) -> float:
            network, size = self.subject.networks[part.name], FP32 if part.is_fp32 else self.size
            return 0 if network.is_stored_in(size) else network.loaded_bytes(size)

        return max(self.subject.main.copied * self.size, *map(copy, (*self._mains, *self._encoders)))

    @property
    def encoded(self) -> float:
        """One sample in the cache: its tokens, or its latent's mean and spread with its embedded caption."""
        tokens = self._workload.tokens
        if not self._autoencoder:
            return 2 * FP32 * tokens * self._sequences + self._workload.features * self.size
        first = self.subject.networks[self._autoencoder.name].tensors.get("decoder.conv_in.weight")
        workload, channels = self._workload, first.shape[1] if first else 0
        pixels = 2 * workload.pixels * clips.latent_frames(workload.frames) + workload.control_pixels
        latents = channels * pixels / 64 / self._folded
        cached = [part for part in self._encoders if not part.is_live]
        widths = [self.subject.networks[part.name].vocabulary[1] for part in cached]
        caption = tokens * self.size * sum(widths) * self.subject.family.joined_text_layers
        return FP32 * latents * (1 + self._recipe.data.flip) + caption

    def _is_streamed(self, part: Part) -> bool:
        return part.is_live and not part.is_fp32 and self._train.offload is not False

    def _running(self, encoder: Part, samples: int) -> float:
        weights = self._weights[encoder.name]
        in_flight = weights.least - weights.fixed if self._is_streamed(encoder) else 0
        return in_flight + samples * max((use.inference for use in self._uses[encoder.name]), default=0)

    def _loss(self, samples: int) -> float:
        if self.subject.family.predicts != "tokens":
            return 0
        tokens, (words, width) = samples * self._workload.tokens, self.subject.main.vocabulary
        logits = tokens * words if self.subject.edition == FIRST_EDITION else min(tokens * words, MOST_LOGITS)
        return logits * BYTES_OF_A_LOGIT + tokens * width * (FP32 + 3 * self.size)  # the last norm, and its gradient

    @cached_property
    def _widened(self) -> float:
        """A quantised layer is widened while it is multiplied, and fp8 once more by its scale."""
        if not self._train.quantize:
            return 0
        layers = [layer for block in self.subject.main.blocks for layer in block.layers]
        largest = max([0, *(layer.parameters for layer in layers), *map(math.prod, self._quantised_stacks.values())])
        return largest * self.size * (2 if self._train.quantize == "fp8" else 1)

    @cached_property
    def _rebuilt(self) -> float:
        """LoKr and LoHa build the whole change of a layer while it computes."""
        if self._recipe.lora.method == "lora":
            return 0
        return BYTES_OF_A_REBUILT_WEIGHT * max(map(math.prod, self.adapted.values()), default=0)

    @property
    def _quantised_stacks(self) -> Shapes:
        return self.subject.expert_stacks if self.subject.can_change_experts else {}

    def _encoder_work(self) -> float:
        area, frames = self._workload.pixels, self._workload.frames
        if self._takes_clips:
            side = clips.encoding_tile(area)
            whole = frames * area * clips.BYTES_OF_A_PIXEL * (2 if self._folded > 1 else 1)  # and its folded copy
            return whole + self._vae_work("encoder", side**2 if side else area, frames)
        pixels = area * (1 + self._recipe.data.flip)
        if self.subject.edition != FIRST_EDITION and pixels > tiling.MOST_PIXELS_ENCODED:
            pixels = area if area <= tiling.MOST_PIXELS_ENCODED else tiling.ENCODING_TILE**2
        return self._vae_work("encoder", pixels)

    def _decoder_work(self, area: int, frames: int, free_bytes: float) -> float:
        if not self._takes_clips:
            is_whole = area * tiling.DECODING_BYTES_PER_PIXEL <= free_bytes
            return self._vae_work("decoder", area if is_whole else min(area, tiling.DECODING_TILE**2))
        whole = frames * area * clips.BYTES_OF_A_PIXEL
        if side := clips.decoding_tile(area, clips.latent_frames(frames), free_bytes):
            # The tiles overlap, and are all held while rows of them and then the whole are joined.
            return max(2 * whole + self._vae_work("decoder", min(area, side**2), frames), 5 * whole)
        return whole + self._vae_work("decoder", area, frames)

    @property
    def _takes_clips(self) -> bool:
        return "data.frames" in self.subject.family.settings

    @cached_property
    def _last_of_vae(self) -> Sequence[int]:
        """The shape of its last convolution."""
        assert self._autoencoder
        last = self.subject.networks[self._autoencoder.name].tensors.get("decoder.conv_out.weight")
        return last.shape if last else (3, 0)

    @property
    def _folded(self) -> float:
        """The pixels that the VAE folds into the channels of one position."""
        return self._last_of_vae[0] / 3

    def _vae_work(self, half: str, pixels: int, frames: int = 1) -> float:
        if frames > 1:
            maps = _FOLDED_CLIP_MAPS if self._folded > 1 else _CLIP_MAPS
        else:
            maps = _VIDEO_VAE_MAPS if len(self._last_of_vae) == 5 else _VAE_MAPS
        width = self._last_of_vae[1]
        if half == "encoder" and self._takes_clips:  # which may be narrower than the decoder
            assert self._autoencoder
            first = self.subject.networks[self._autoencoder.name].tensors.get("encoder.conv_in.weight")
            width = first.shape[0] if first else width
        return maps[half] * width * FP32 * pixels / self._folded

    def _shapes(self, part: Part) -> Shapes:
        return {key: header.shape for key, header in self.subject.networks[part.name].tensors.items()}

    def _adapted_layers(self, part: Part) -> Shapes:
        if part is self._main and self.subject.has_own_names:
            return {path: shape for path, shape in layers_in(self._shapes(part)).items() if len(shape) == 2}
        return adapted_layers(self.subject, part.name, self._shapes(part))

    def _quantised_layers(self, network: Network) -> Collection[str]:
        family, name = self.subject.family, self._main.name
        linear = [path for path, shape in layers_in(self._shapes(self._main)).items() if len(shape) == 2]
        chosen = {path for path in linear if family.is_default_target(f"{name}.{path}", False)}
        if self._autoencoder and (self.subject.edition != FIRST_EDITION or self.subject.has_own_names):
            chosen |= {layer.path for block in network.blocks if block.can_be_offloaded for layer in block.layers}
        return chosen

    def _weigh(self, part: Part) -> Weights:
        network, size = self.subject.networks[part.name], FP32 if part.is_fp32 else self.size
        sizes: dict[str, float] = {key: loaded_bytes(header, size) for key, header in network.tensors.items()}
        if part in self._mains and (kind := self._train.quantize) and not network.is_packed:
            for key in [*(f"{path}.weight" for path in self._quantised_layers(network)), *self._quantised_stacks]:
                sizes[key] *= QUANTISED_BYTES[kind] / size
        blocks = [sum(sizes[key] for key in block.tensors) for block in network.blocks if block.can_be_offloaded]
        fixed = sum(sizes.values()) - sum(blocks)
        assistant = self.subject.assistant_parameters * size if part is self._main else 0
        if not blocks:
            return Weights(fixed + assistant, [])
        return Weights(fixed, [block + assistant / len(blocks) for block in blocks])  # it moves with its blocks

    def _walk(self, part: Part) -> list[Use]:
        family, workload, adapted = self.subject.family, self._workload, self._adapted[part.name]
        if part is self._main:
            positions = partial(family.positions, workload=workload)
            way = Pass(positions, self.size, adapted, self._recipe.lora, family.bytes_kept_by_norms, workload)
        else:
            size = FP32 if part.is_fp32 else self.size
            workload = workload._replace(also_kept=0, least_backward=0)
            way = Pass(lambda _: workload.tokens, size, adapted, self._recipe.lora, FP32, workload)
        blocks = self.subject.networks[part.name].blocks
        # A stack of blocks with no adapter in it comes before the first gradient, as a refiner or a vision tower does.
        learning = {_stack(path) for path in adapted}
        uses = [(way.through(block), _stack(block.path) in learning) for block in blocks]
        return [use if learns else Use(0, 0, 0, use.inference) for use, learns in uses]


def _stack(path: str) -> str:
    """The list of blocks that a layer lies in."""
    return re.split(r"\.\d+(?:\.|$)", path)[0]
