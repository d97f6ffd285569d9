"""Recognises the model families without torch. Each one's code is imported by the worker alone."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from trainer.data.models import BaseModel
from trainer.errors import JobError

Defaults = dict[str, Any]


@dataclass(frozen=True)
class Entry:
    implementation: str
    data: str
    recognise: Callable[[BaseModel], bool]
    defaults: Callable[[BaseModel, int], Defaults]  # from the model and the number of samples


def _is_causal_lm(model: BaseModel) -> bool:
    names = (model.read_json("config.json") or {}).get("architectures") or []
    return any(name.endswith(("ForCausalLM", "LMHeadModel")) for name in names)


def _text_defaults(model: BaseModel, samples: int) -> Defaults:
    epochs = 10 if samples < 100 else 3 if samples < 10_000 else 1
    return {"train.learning_rate": 2e-4, "train.epochs": epochs}


def _is_stable_diffusion(model: BaseModel) -> bool:
    return (model.read_json("model_index.json") or {}).get("_class_name") == "StableDiffusionPipeline"


def _image_defaults(model: BaseModel, samples: int) -> Defaults:
    unet, vae = (model.read_json(f"{part}/config.json") for part in ("unet", "vae"))
    if not unet or not vae:
        raise JobError("model_invalid", f"{model.name} has no unet/config.json or no vae/config.json")
    native = (unet.get("sample_size") or 64) * 2 ** (len(vae["block_out_channels"]) - 1)
    return {"train.learning_rate": 1e-4, "train.steps": min(max(25 * samples, 400), 3000), "data.resolution": native}


FAMILIES = {
    "causal_lm": Entry("trainer.families.causal_lm:CausalLM", "text", _is_causal_lm, _text_defaults),
    "stable_diffusion": Entry(
        "trainer.families.stable_diffusion:StableDiffusion", "images", _is_stable_diffusion, _image_defaults
    ),
}


def detect_family(model: BaseModel, data_kind: str) -> str:
    # The likelier family first: each file that a hub model turns out not to have costs a request.
    for name, entry in sorted(FAMILIES.items(), key=lambda item: item[1].data != data_kind):
        if entry.recognise(model):
            if entry.data != data_kind:
                raise JobError("data_invalid", f"{model.name} trains on {entry.data}, and the data holds {data_kind}")
            return name
    config = model.read_json("model_index.json") or model.read_json("config.json") or {}
    found = config.get("_class_name") or ", ".join(config.get("architectures") or ["model of unknown kind"])
    raise JobError("model_invalid", f"{model.name} is a {found}. The supported families are {', '.join(FAMILIES)}.")
