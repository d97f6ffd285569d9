"""Flux Kontext, Qwen-Image-Edit and Plus: their plain families' tiny models, under the editing pipelines."""

import json
from functools import partial

from tests.support import models
from tests.support.tiny import Tiny

IMAGE_TOKENS = ("<|vision_start|>", "<|vision_end|>", "<|image_pad|>")
START_ID, END_ID, IMAGE_ID = 106, 107, 108  # in the tiny tokenizer


def change_json(path, changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def kontext(folder, **settings):
    change_json(models.flux(folder, **settings) / "model_index.json", {"_class_name": "FluxKontextPipeline"})
    return folder


def qwen_edit(folder, pipeline="QwenImageEditPipeline", zero_cond_t=False, most_pixels=56 * 56):
    from safetensors.torch import load_file, save_file
    from transformers import Qwen2VLImageProcessorPil

    weights = load_file(path := models.qwen_image(folder) / "text_encoder/model.safetensors")
    # As it is initialised, the encoder attends almost evenly, and so would hide tokens that are at wrong positions.
    sharper = {name: 20 * weight for name, weight in weights.items() if "self_attn" in name}
    save_file(weights | sharper, path, {"format": "pt"})
    tokenizer = models.text_tokenizer()
    tokenizer.add_tokens(list(IMAGE_TOKENS), special_tokens=True)
    assert tokenizer.convert_tokens_to_ids(list(IMAGE_TOKENS)) == [START_ID, END_ID, IMAGE_ID]
    tokenizer.save_pretrained(folder / "tokenizer")
    sizes = {"shortest_edge": 56 * 56, "longest_edge": most_pixels}
    Qwen2VLImageProcessorPil(size=sizes).save_pretrained(folder / "processor")
    ids = {"vision_start_token_id": START_ID, "vision_end_token_id": END_ID, "image_token_id": IMAGE_ID}
    change_json(folder / "text_encoder/config.json", ids)
    change_json(folder / "transformer/config.json", {"zero_cond_t": zero_cond_t})
    processor = ["transformers", "Qwen2VLProcessor"]
    change_json(folder / "model_index.json", {"_class_name": pipeline, "processor": processor})
    return folder


qwen_edit_plus = partial(qwen_edit, pipeline="QwenImageEditPlusPipeline")


def write_controls(targets, folder, size=None):
    """Each target in negative, under its name."""
    from PIL import Image, ImageOps

    folder.mkdir(parents=True, exist_ok=True)
    for path in (path for path in targets.iterdir() if path.suffix != ".txt"):
        control = ImageOps.invert(Image.open(path))
        control.resize(size or control.size).save(folder / f"{path.stem}.png")
    return str(folder)


def one_control(folder):
    controls = write_controls(folder / "photos", folder / "before")
    return {"data.control": controls, "data.flip": True, "data.caption_dropout": 0.3}


def two_controls(folder):
    references = write_controls(folder / "photos", folder / "references", (24, 96))
    settings = one_control(folder)
    shown = [f"{settings['data.control']}/0.png", f"{references}/1.png"]
    return settings | {"data.control": [settings["data.control"], references], "samples.control": shown}


TINY = {
    "flux_kontext": Tiny(kontext, one_control),
    "qwen_image_edit": Tiny(qwen_edit, one_control, is_variant=True),
    "qwen_image_edit_2509": Tiny(qwen_edit_plus, two_controls, is_variant=True),
    "qwen_image_edit_2511": Tiny(partial(qwen_edit_plus, zero_cond_t=True), two_controls),
}
