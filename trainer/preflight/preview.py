"""What `train-lora check` finds by going through the samples: their lengths, their faults, and how they look."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from trainer.datasets.images.kind import Images
from trainer.datasets.text.kind import TextRows
from trainer.errors import JobError
from trainer.files import ignore
from trainer.job.frozen import Frozen
from trainer.job.preview import runs
from trainer.models.registry import FAMILIES
from trainer.preflight.tokens import count_tokens
from trainer.recipe.schema import Recipe
from trainer.supervisor.transfer.inputs import LocalInputs
from trainer.supervisor.transfer.survey import survey_rows

_OPEN, _CLOSE = "⟦", "⟧"


@dataclass
class Examined:
    """`fields` are the plan's `tokens` and `preview`. A note says what could not be found out."""

    fields: dict[str, Any] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def examine_samples(recipe: Recipe, frozen: Frozen, inputs: LocalInputs, show: int) -> Examined:
    """Raises `JobError` for samples that the worker would refuse. `recipe` holds the values that the job resolved."""
    family, found, preview = FAMILIES[frozen.family], Examined(), list[dict[str, Any]]()
    model = inputs.read_model(ignore, frozen, "model.config" if "model.config" in frozen.models else "model.name")
    try:
        dataset = inputs.dataset or inputs.stored_dataset(frozen, ignore)
        if isinstance(kind := family.data_kind, Images):
            samples = islice(dataset.read("train"), show)
            preview = [kind.preview(sample, dataset, recipe.data, frozen.edition) for sample in samples]
        if isinstance(kind, TextRows):
            survey = survey_rows(model, dataset, recipe.data, frozen.edition, show, ignore, recipe.lora.new_tokens)
            found = Examined({"tokens": survey["tokens"]}, survey["warnings"], survey["notes"])
            preview = survey["preview"]
        elif family.reads_text:
            found.fields["tokens"] = count_tokens(recipe, family, model, dataset)
    except JobError as error:
        if error.code in ("data_invalid", "recipe_invalid"):
            raise
        found.notes.append(f"Tokens were not counted: {error.message}")
    found.fields |= {"preview": preview} if show else {}
    return found


def preview_lines(entries: Sequence[Mapping[str, Any]]) -> Iterator[str]:
    """For people. They hold the user's text, so make each printable."""
    for entry in entries:
        yield ""
        if "caption" in entry:
            yield f"--- {entry['source']}: {'x'.join(map(str, entry['size']))}, repeats {entry['repeats']}"
            if entry.get("is_model_caption"):
                yield f"{entry['caption']} (and what data.autocaption writes)".lstrip()
            else:
                yield entry["caption"] or "(no caption)"
        else:
            yield f"--- {entry['source']}: {entry['tokens']} tokens; {_OPEN} {_CLOSE} marks what is trained"
            yield "".join(f"{_OPEN}{text}{_CLOSE}" if is_trained else text for text, is_trained in runs(entry))
