"""Prepares images as the model's own processor does. It always uses Pillow, so every host gets the same pixels."""

from functools import lru_cache
from typing import Any, NamedTuple

import transformers
from PIL import Image

from trainer.errors import JobError
from trainer.models.causal_lm.chat_template import Refused
from trainer.models.vision_lm.architectures import PROCESSORS

Size = tuple[int, int]

LEAST_TRANSFORMERS = (5, 27)  # the forward pass of 5.17 would ignore cached features without a word

_ONLY_THE_SHAPE = {"do_rescale": False, "do_normalize": False, "resample": Image.Resampling.NEAREST}


class Placeholder(NamedTuple):
    """What stands for one image in a row's text."""

    text: str
    tokens: int
    features: int  # those of its tokens that the vision tower's output replaces


class ImageProcessor:
    """One model's way from an image to its pixels and its placeholder."""

    def __init__(
        self, location: str, revision: str | None, tokenizer: Any, config: Any, resolution: int | None
    ) -> None:
        if tuple(map(int, transformers.__version__.split(".")[:2])) < LEAST_TRANSFORMERS:
            needed = ".".join(map(str, LEAST_TRANSFORMERS))
            raise JobError("setup_invalid", f"Rows with images need transformers {needed} or later")
        self._processor = load_processor(location, revision, tokenizer, config)
        self._options = {"size": _size_for(resolution, self._processor.image_processor)} if resolution else {}
        self.token: str = self._processor.image_token  # which the chat template writes for an image
        self.feature_id: int = config.image_token_id
        self.placeholder = lru_cache(maxsize=4096)(self._placeholder)

    def inputs(self, image: Image.Image) -> dict[str, Any]:
        """The model's arguments for a text that is this image alone, as tensors."""
        return dict(self._process(image, return_tensors="pt"))

    def _placeholder(self, size: Size) -> Placeholder:
        found = self._process(Image.new("RGB", size), return_text_replacement_offsets=True, **_ONLY_THE_SHAPE)
        [[replaced]], [ids] = found["text_replacement_offsets"], found["input_ids"]
        return Placeholder(replaced["replacement"], len(ids), ids.count(self.feature_id))

    def _process(self, image: Image.Image, **options: Any) -> Any:
        options |= self._options | {"add_special_tokens": False, "input_data_format": "channels_last"}
        try:
            return self._processor(images=[[image]], text=[self.token], **options)
        except ValueError as error:
            raise Refused(f"the model takes no image of {image.width}x{image.height} ({str(error)[:200]})") from None


def load_processor(location: str, revision: str | None, tokenizer: Any, config: Any) -> Any:
    kind = _without_video_and_audio(getattr(transformers, str(PROCESSORS[config.model_type])))
    images = transformers.AutoImageProcessor.from_pretrained(
        location, revision=revision, backend="pil", trust_remote_code=False
    )
    settings = kind.get_processor_dict(location, revision=revision)[0] | dict.fromkeys(kind.get_attributes())
    return kind.from_dict(settings | {"tokenizer": tokenizer, "image_processor": images})


def _without_video_and_audio(kind: Any) -> Any:
    """A processor insists on having all of its parts, and the one for video cannot be made without torchvision."""

    def check(processor: Any, name: str, part: Any) -> None:
        if part is not None:
            kind.check_argument_for_proper_class(processor, name, part)

    return type(kind.__name__, (kind,), {"check_argument_for_proper_class": check})


def _size_for(resolution: int, images: Any) -> dict[str, int]:
    """`data.resolution` as the processor's own `size`."""
    if hasattr(images, "max_image_size"):  # it scales the longest side to this, and cuts tiles
        return {"longest_edge": resolution}
    if hasattr(images, "merge_size"):  # these two are areas
        return {"shortest_edge": min(images.size["shortest_edge"], resolution**2), "longest_edge": resolution**2}
    raise JobError("recipe_invalid", "This model scales every image to a size of its own. Leave data.resolution out.")
