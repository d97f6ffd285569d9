"""Causal language models from transformers."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from trainer.adapters.adapter import Adapter, Provenance
from trainer.adapters.experts import separate_stacks
from trainer.adapters.formats.card import write_card
from trainer.adapters.formats.peft import write_peft
from trainer.adapters.peft_rules import takes_adapter
from trainer.compat import enable_activation_checkpointing
from trainer.contracts.editions import FIRST_EDITION
from trainer.models.base import loading, require_all, weights_variant
from trainer.models.causal_lm.chunking import rows_per_chunk
from trainer.models.causal_lm.classes import model_class
from trainer.models.causal_lm.encoding import TextEncoding
from trainer.models.causal_lm.head import logits_of, up_to_head
from trainer.models.causal_lm.packing import enable_packing, pack
from trainer.models.causal_lm.spec import MODEL, CausalLMSpec
from trainer.models.stored_weights import keep_gradients, refuse_unused, widening_options
from trainer.objectives.base import Slot, Tensors, to_device
from trainer.objectives.token_losses import cross_entropy, in_chunks
from trainer.recipe.schema import Samples


class CausalLM(TextEncoding):
    """A language model with its tokenizer."""

    spec = CausalLMSpec()
    libraries = ("transformers.models.auto.tokenization_auto", "transformers.models.llama.modeling_llama")

    model: Any
    packs = False

    def read_model(self) -> Any:
        """The whole checkpoint, as its files have it."""
        return self.shelf.take(MODEL, self._read_model)

    def _read_model(self) -> Any:
        with loading("the model"):
            config = transformers.AutoConfig.from_pretrained(self.folder, trust_remote_code=False)
            # bitsandbytes' own layers must be made on the device. All others wait on the host to be given a place.
            method = (getattr(config, "quantization_config", None) or {}).get("quant_method")
            model, report = model_class(config).from_pretrained(
                self.folder,
                dtype=self.dtype,
                device_map=self.device if method == "bitsandbytes" else "cpu",
                use_safetensors=True,
                variant=weights_variant(self.folder),
                trust_remote_code=False,
                output_loading_info=True,
                **widening_options(self.folder, self.edition),
            )
        require_all(report["missing_keys"], "the model")
        refuse_unused(report["unexpected_keys"], "the model", self.edition)
        return model

    def load(self) -> dict[str, nn.Module]:
        self.model = self.read_model()
        keep_gradients(self.model, self.edition)
        if self.edition > FIRST_EDITION:
            separate_stacks(self.model)
        self.packs = enable_packing(self.model)
        self._head = next(
            path
            for path, layer in self.model.named_modules(prefix=MODEL)
            if layer is self.model.get_output_embeddings()
        )
        return {MODEL: self.model}

    def is_default_target(self, path: str, convolutions: bool) -> bool:
        is_loadable = self.edition == FIRST_EDITION or takes_adapter(self.model.config.model_type, path)
        return is_loadable and self._is_usual(path)

    def also_quantised(self, model: nn.Module) -> list[str]:
        """Also the layers that only PEFT's rules keep from the default targets."""
        paths = [path for path, layer in model.named_modules() if isinstance(layer, nn.Linear)]
        return [path for path in paths if self._is_usual(f"{MODEL}.{path}")]

    def _is_usual(self, path: str) -> bool:
        return path != self._head and self.spec.is_default_target(path, False)

    def target_warnings(self, paths: Sequence[str]) -> list[str]:
        if self._head in paths:
            return ["lora.targets includes the head; vLLM may refuse such an adapter"]
        return []

    def enable_gradient_checkpointing(self) -> None:
        if not self.model.supports_gradient_checkpointing:
            return
        enable_activation_checkpointing(self.model)
        # Blocks recompute only in training mode. Set on them alone, it leaves the base model's dropout off.
        for module in self.model.modules():
            if getattr(module, "gradient_checkpointing", False):
                module.training = True

    def length(self, slot: Slot) -> int:
        return slot.tensors["tokens"].shape[1]

    def worst_case(self, largest: list[Tensors], weights: list[int], longest: Callable[[str], Tensor]) -> list[Tensors]:
        """The longest rows get the most labels. A label on the first token keeps them from sharing their opening."""
        for sample, weight in zip(largest, weights, strict=True):
            labelled = sample["tokens"][1]
            labelled[:], labelled[-weight:], labelled[0] = 0, 1, 1
        return largest

    def further_inputs(self, slots: Sequence[Slot], ids: Tensor) -> dict[str, Any]:
        """Arguments of the forward pass for what the samples hold besides their tokens."""
        return {}

    def label_losses(self, slots: Sequence[Slot]) -> Tensor:
        tokens, extra = [slot.tensors["tokens"].T.long() for slot in slots], {}
        if self.packs:
            packed, places, lengths = pack(tokens, not self.has_dropout, in_pairs=self.train.objective == "dpo")
            ids, labelled = packed.unbind(-1)
            labelled = labelled.masked_fill(places == 0, 0)  # or the row before would predict this one's first token
            extra = {"position_ids": to_device(places, self.device), "row_lengths": lengths}
        else:  # padding comes last, where causal attention never looks, so it needs no mask and no token of its own
            ids, labelled = pad_sequence(tokens, batch_first=True).unbind(-1)
        rows, positions = to_device(labelled[:, 1:].nonzero(), self.device).unbind(-1)
        ids = to_device(ids.contiguous(), self.device)
        inputs = {"input_ids": ids, "use_cache": False, **extra, **self.further_inputs(slots, ids)}
        targets = ids[rows, positions + 1, None]
        may_overwrite = self.packs  # the models that pack are known not to need their logits for the backward pass

        def labelled_only(states: Tensor) -> Tensor:
            return states[rows, positions]

        chunk = rows_per_chunk(self.model.config.get_text_config().vocab_size)
        if len(targets) <= chunk or self.edition == FIRST_EDITION:
            return cross_entropy(logits_of(self.model, inputs, labelled_only), targets, may_overwrite)
        states, to_logits = up_to_head(self.model, inputs, labelled_only)
        head_learns = any(weight.requires_grad for weight in self.model.get_output_embeddings().parameters())

        def losses(some_states: Tensor, their_targets: Tensor) -> Tensor:
            return cross_entropy(to_logits(some_states), their_targets, may_overwrite)

        return in_chunks(losses, states, targets, chunk, head_learns)

    def generate(self, prompt: str, seed: int, settings: Samples, tick: Callable[[], None]) -> str:
        tokenizer = self.renderer.tokenizer
        ids = torch.tensor([self.renderer.prompt(prompt)], device=self.device)
        ends = self.model.generation_config.eos_token_id or []

        def never_stop(so_far: Tensor, *_: Any, **__: Any) -> Tensor:
            tick()
            return so_far.new_zeros(1, dtype=torch.bool)

        output = self.model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            do_sample=False,
            max_new_tokens=settings.max_new_tokens,
            eos_token_id=[tokenizer.eos_token_id, *(ends if isinstance(ends, list) else [ends])],
            pad_token_id=tokenizer.eos_token_id,
            stopping_criteria=[never_stop],
        )
        return tokenizer.decode(output[0, ids.shape[1] :], skip_special_tokens=True).strip()

    def export(self, adapter: Adapter, origin: Provenance, folder: Path) -> list[Path]:
        return [*write_peft(adapter, origin, folder), write_card(origin, "peft", folder), *self.write_tokenizer(folder)]
