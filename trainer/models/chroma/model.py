"""Chroma."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from trainer.adapters.formats.kohya import Base
from trainer.models.chroma.spec import ChromaSpec
from trainer.models.image.family import Columns, ImageFamily
from trainer.models.image.original_names import FLUX_BLOCKS, find_original
from trainer.models.image.patches import from_patches, to_patches
from trainer.objectives.base import to_device


class Chroma(ImageFamily):
    """Chroma's transformer, which sees a caption's own tokens and one of its padding."""

    spec = ChromaSpec()
    guidance = 5.0
    _visible_keys: Tensor | None = None  # of the batch in hand, if its captions differ in length

    def embed(self, encoder: str, captions: Sequence[str]) -> Columns:
        options = {"padding": "max_length", "max_length": self.token_limit, "truncation": True, "return_tensors": "pt"}
        tokens = self.tokenizer(encoder)(list(captions), **options)
        lengths = tokens.attention_mask.sum(1).tolist()
        tokens = tokens.to(self.device)
        states = self.component(encoder)(tokens.input_ids, attention_mask=tokens.attention_mask)[0]
        return {"text": [state[: length + 1].clone() for state, length in zip(states, lengths, strict=True)]}

    def load(self) -> dict[str, nn.Module]:
        """The mask goes straight to the attention layers.

        Given to the transformer, it would be squared in size, and left out of the single blocks under gradient
        checkpointing.
        """
        models = super().load()
        for block in (*self.denoiser.transformer_blocks, *self.denoiser.single_transformer_blocks):
            block.attn.register_forward_pre_hook(self._with_mask, with_kwargs=True)
        return models

    def predict(self, noisy: Tensor, time: Tensor, given: Columns) -> Tensor:
        text, patches = pad_sequence(given["text"], batch_first=True), to_patches(noisy)
        is_text = pad_sequence([torch.ones(len(one), dtype=torch.bool) for one in given["text"]], batch_first=True)
        keys = nn.functional.pad(is_text, (0, patches.size(1)), value=True)
        self._visible_keys = None if keys.all() else to_device(keys[:, None, None], self.device)
        places = torch.cartesian_prod(torch.arange(1), *(torch.arange(side // 2) for side in noisy.shape[-2:]))
        output = self.denoiser(
            hidden_states=patches,
            timestep=time,
            encoder_hidden_states=text,
            txt_ids=torch.zeros(text.size(1), 3, device=self.device),
            img_ids=to_device(places.float(), self.device),
        )
        return from_patches(output.sample, noisy)

    def original_layer(self, path: str) -> tuple[str, dict[str, int]]:
        return find_original(self.denoiser, path, FLUX_BLOCKS, "Chroma")

    def describe_base(self) -> Base:
        return Base("chroma", "chroma", "networks.lora_flux")

    def _with_mask(self, layer: nn.Module, arguments: Any, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        return arguments, options | {"attention_mask": self._visible_keys}
