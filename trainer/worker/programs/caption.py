"""Describes images with a vision-language model. The program `use` runs it, so that its memory is free afterwards."""

from pathlib import Path
from typing import Any

import torch
import transformers
from PIL import Image, ImageOps

from trainer.contracts.messages import Sampled
from trainer.contracts.use import Caption
from trainer.datasets.autocaption import uncaptioned
from trainer.datasets.clips.decoding import BadClip
from trainer.datasets.clips.frames import middle_frame
from trainer.datasets.frozen import Dataset
from trainer.datasets.images.cells import tidy
from trainer.errors import JobError
from trainer.models.base import loading, require_all
from trainer.models.vision_lm.processor import load_processor
from trainer.models.vision_lm.spec import VisionLMSpec
from trainer.worker.runtime.device import choose_device
from trainer.worker.runtime.hub import gather_model
from trainer.worker.runtime.link import Link

MOST_TOKENS = 160
LONGEST_SIDE, SHORTEST_SIDE = 768, 64  # of what the model is shown


def caption(request: Caption, link: Link) -> None:
    folder, _ = gather_model(request.model, {}, VisionLMSpec().hub_files, link)
    captioner, dataset = Captioner(folder, choose_device(request.device, "auto").place), Dataset(Path(request.dataset))
    samples = uncaptioned(dataset)
    for number, sha256 in enumerate(request.images):
        name, content = samples[sha256]
        try:
            picture = middle_frame(content, dataset)
        except BadClip as error:
            raise JobError("data_invalid", f"{name}: {error}") from None
        link.send(Sampled(number, request.prompt, text=captioner.describe(picture, request.prompt)))


class Captioner:
    """A loaded model. What does not fit into the GPU's free memory stays on the host."""

    def __init__(self, folder: Path, device: torch.device) -> None:
        on_gpu = device.type == "cuda"
        with loading("data.autocaption"):
            tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
            self._model: Any
            self._model, report = transformers.AutoModelForImageTextToText.from_pretrained(
                folder,
                dtype=torch.bfloat16 if on_gpu else torch.float32,
                device_map="auto" if on_gpu else "cpu",
                use_safetensors=True,
                trust_remote_code=False,
                output_loading_info=True,
            )
            self._processor = load_processor(str(folder), None, tokenizer, self._model.config)
        require_all(report["missing_keys"], "data.autocaption")
        self._template = self._processor.chat_template or tokenizer.chat_template
        if not self._template:
            raise JobError("model_invalid", "data.autocaption has no chat template. Name a model that is instructed.")
        if hasattr(self._processor.image_processor, "do_image_splitting"):  # tiles take ten times as long
            self._processor.image_processor.do_image_splitting = False

    @torch.no_grad()
    def describe(self, picture: Image.Image, prompt: str) -> str:
        picture.thumbnail((LONGEST_SIDE, LONGEST_SIDE), Image.Resampling.LANCZOS)
        if min(picture.size) < SHORTEST_SIDE:  # processors refuse a sliver
            picture = ImageOps.pad(picture, (max(picture.width, SHORTEST_SIDE), max(picture.height, SHORTEST_SIDE)))
        turn = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": prompt}]}
        tokenizer = self._processor.tokenizer
        text = tokenizer.apply_chat_template(
            [turn], chat_template=self._template, tokenize=False, add_generation_prompt=True, enable_thinking=False
        )
        inputs = self._processor(images=[[picture]], text=[text], add_special_tokens=False, return_tensors="pt")
        inputs = inputs.to(self._model.device, self._model.dtype)
        output = self._model.generate(**inputs, max_new_tokens=MOST_TOKENS, do_sample=False)
        answer = output[0, inputs["input_ids"].size(1) :]
        words = tidy(tokenizer.decode(answer, skip_special_tokens=True))
        is_cut = len(answer) == MOST_TOKENS and ". " in words
        return words[: words.rindex(". ") + 1] if is_cut else words
