"""The model card that goes with every adapter."""

import json
import re
from pathlib import Path

from trainer.adapters.adapter import Provenance
from trainer.files import CARD, CARD_MARK
from trainer.recipe.rules import training_settings

_LOADING = {
    "peft": "model = peft.PeftModel.from_pretrained(base_model, THIS_FOLDER)",
    "diffusers": 'pipeline.load_lora_weights(THIS_FOLDER, weight_name="pytorch_lora_weights.safetensors")',
}
_FOR_LYCORIS = """\
For a model that ComfyUI runs, put the .kohya.safetensors files into its models/loras.
diffusers loads few adapters of this kind, but it loads the model that `train-lora merge` writes."""
_TITLES = {"lora": "LoRA", "lokr": "LoKr", "loha": "LoHa"}


def write_card(origin: Provenance, library: str, folder: Path, loading: str | None = None) -> Path:
    """`loading` is the code that loads the adapter, where that is not the library's usual line."""
    loading, method = loading or _LOADING[library], origin.recipe.lora.method
    if method != "lora" and library == "diffusers":
        loading = _FOR_LYCORIS
    name = origin.recipe.model.name
    base = name if origin.revision else Path(name).name  # a path or URL is nobody else's business
    about = {"library_name": library, "tags": ["lora", "train-lora"]} | (
        {"base_model": base} if origin.revision else {}
    )
    facts = {"base": base, "revision": origin.revision, "steps": origin.steps, "samples": origin.samples}
    facts |= training_settings(origin.recipe)
    lines = [
        "---",
        *(f"{key}: {json.dumps(value)}" for key, value in about.items()),
        "---",
        "",
        f"# {_TITLES[method]} adapter",
        "",
        f"{CARD_MARK} The base model's licence applies. To load it:",
        "",
        *(f"    {line}" for line in loading.splitlines()),
        "",
        "Its base, and every setting that is not the default:",
        "",
        # An indented block with one line a value, so that no caption can become markup.
        *(f"    {key}: {_one_line(value)}" for key, value in facts.items() if value is not None),
    ]
    (path := folder / CARD).write_text("\n".join(lines) + "\n", encoding="utf-8")
    return path


def _one_line(value: object) -> str:
    return re.sub(r"\s+", " ", json.dumps(value, ensure_ascii=False))
