"""Turns rows of text into tokens and labels."""

from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import torch
import transformers

from trainer.datasets.findings import Sample
from trainer.datasets.frozen import Dataset
from trainer.datasets.text.values import Notes
from trainer.models.base import BadSample, Encoded, Family, Shape, loading
from trainer.models.causal_lm.chat import Renderer
from trainer.models.causal_lm.chat_template import Refused
from trainer.models.causal_lm.end_token import read_from
from trainer.models.causal_lm.pieces import CUT_WARNING, RowCutter
from trainer.models.causal_lm.preferences import TextSample, preview_of, samples_of
from trainer.models.causal_lm.vocabulary import Spellings, add_tokens
from trainer.models.coverage import MOST_PREVIEWED
from trainer.objectives.base import Tensors


class TextEncoding(Family):
    """The part of a language model's family that needs only its tokenizer and its configuration."""

    shard_size = 1024
    cut_warning = CUT_WARNING
    cutter_class: ClassVar[type[RowCutter]] = RowCutter

    @cached_property
    def _cutter(self) -> RowCutter:
        tokenizer = self._base_tokenizer()
        add_tokens(tokenizer, self.new_tokens)
        with loading("the model's configuration"):
            config = transformers.AutoConfig.from_pretrained(self.folder, trust_remote_code=False)
        return self.cutter_class(tokenizer, config, self.data, self.dataset, self.edition, read_from(self.folder))

    @property
    def renderer(self) -> Renderer:
        return self._cutter.renderer

    def encode(self, sample: Sample, dataset: Dataset) -> list[Encoded]:
        notes: Notes = set()
        try:
            samples = samples_of(self._cutter, sample.content, notes)
        except Refused as error:
            raise BadSample(str(error)) from None
        return [Encoded(self._tensors(each, sample), _shape(each), tuple(sorted(notes)), each.lost) for each in samples]

    def preview(self, sample: Sample, dataset: Dataset) -> list[dict[str, Any]]:
        entries = []
        for tensors in [each.tensors for each in self.encode(sample, dataset) if each.shape.weight][:MOST_PREVIEWED]:
            pieces = tensors["tokens"].tensor_split([int(tensors["split"])] if "split" in tensors else [], 1)
            entries += preview_of(self._cutter, sample, [piece.tolist() for piece in pieces])
        return entries

    def _tensors(self, text: TextSample, sample: Sample) -> Tensors:
        """A pair's pieces follow one another. objectives/preferences.py reads what stands beside the tokens."""
        tokens = torch.cat([torch.tensor([piece.ids, piece.labels], dtype=torch.int32) for piece in text.pieces], 1)
        extras = {}
        if "chosen" in sample.content:
            extras = {"split": len(text.pieces[0].ids)}
        elif "label" in sample.content:
            extras = {"label": int(sample.content["label"]), "limit": self._cutter.limit}
        return {"tokens": tokens} | {name: torch.tensor(value) for name, value in extras.items()}

    def token_spellings(self) -> Spellings:
        return add_tokens(self._base_tokenizer(), self.new_tokens)

    def write_tokenizer(self, folder: Path) -> list[Path]:
        """With new tokens the whole tokenizer, and else only a template of the recipe's own."""
        if not self.new_tokens:
            return self.write_template(folder)
        tokenizer = self._base_tokenizer()
        add_tokens(tokenizer, self.new_tokens)
        # A job's files have no folders, so several templates stay in the tokenizer's configuration.
        names = tokenizer.save_pretrained(folder, save_jinja_files=not isinstance(tokenizer.chat_template, dict))
        return sorted({*filter(Path.is_file, map(Path, names)), *self.write_template(folder)})

    def write_template(self, folder: Path) -> list[Path]:
        """The adapter is of use only with the template that it was trained on."""
        if not (self.dataset and self.data.template_file):
            return []
        (path := folder / "chat_template.jinja").write_bytes(self.dataset.template.read_bytes())
        return [path]

    def _base_tokenizer(self) -> Any:
        return self.shelf.take_new("tokenizer", self._read_tokenizer)

    def _read_tokenizer(self) -> Any:
        with loading("the tokenizer"):
            return transformers.AutoTokenizer.from_pretrained(self.folder, trust_remote_code=False)


def _shape(text: TextSample) -> Shape:
    """A model that does not pack pads the shorter piece of a pair."""
    return Shape("text", len(text.pieces) * max(len(piece.ids) for piece in text.pieces), text.weight, text.is_cut)
