"""`data.autocaption`: which images it takes, which models, and that it says what the stock classes do."""

import pytest
import torch
from PIL import Image
from transformers import AutoModelForImageTextToText

from tests.support.vision_models import draw, stock_processor, vision_model
from trainer.datasets.autocaption import uncaptioned, with_words
from trainer.datasets.images.cells import tidy
from trainer.datasets.staging import stage_dataset
from trainer.errors import JobError
from trainer.job.captions import StoredCaptions
from trainer.job.layout import Job
from trainer.models.vision_lm.architectures import PROCESSORS
from trainer.recipe.schema import Data
from trainer.store import open_store
from trainer.worker.programs import caption


@pytest.mark.parametrize("kind", [kind for kind, processor in PROCESSORS.items() if processor])
def test_a_caption_is_the_stock_models_likeliest_answer(kind, tmp_path, monkeypatch):
    monkeypatch.setattr(caption, "MOST_TOKENS", 5)
    folder, picture = vision_model(tmp_path / "model", kind), Image.open(draw(tmp_path / "a.png", (96, 64)))
    processor, whole = stock_processor(folder, kind), {"do_image_splitting": False} if kind == "idefics3" else {}
    turn = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "Say."}]}
    template = processor.chat_template or processor.tokenizer.chat_template
    text = processor.apply_chat_template([turn], chat_template=template, add_generation_prompt=True)
    inputs = processor(images=[[picture]], text=[text], add_special_tokens=False, return_tensors="pt", **whole)
    output = AutoModelForImageTextToText.from_pretrained(folder).generate(**inputs, max_new_tokens=5, do_sample=False)
    expected = tidy(processor.tokenizer.decode(output[0, inputs["input_ids"].size(1) :], skip_special_tokens=True))

    captioner = caption.Captioner(folder, torch.device("cpu"))
    assert expected
    assert captioner.describe(picture, "Say.") == expected
    assert isinstance(captioner.describe(Image.new("RGB", (3000, 2)), "Say."), str)


def test_only_images_without_words_of_their_own_are_captioned(tmp_path):
    names = ["own.png", "bare.png", "blank.png", "2_sks dog/named.png", "../classes/1_dog/prior.png"]
    for number, name in enumerate(names):
        draw(tmp_path / "photos" / name, seed=number)
    draw(tmp_path / "photos/twin.png", seed=1)
    (tmp_path / "photos/own.txt").write_text("mine")
    (tmp_path / "photos/blank.txt").write_text(" \n")
    data = Data(source=str(tmp_path / "photos"), regularisation=str(tmp_path / "classes"), autocaption="owner/model")
    dataset = stage_dataset(data, tmp_path / "staged").dataset

    wanted = uncaptioned(dataset)
    assert len(wanted) == 3
    captioned = with_words(dataset, dict.fromkeys(wanted, "said"), tmp_path / "captioned")
    assert {name: content["caption"] for name, content in captioned.read("train")} == {
        "own.png": "mine",
        **dict.fromkeys(["bare.png", "twin.png", "blank.png"], "said"),
        "2_sks dog/named.png": "sks dog, said",
        "1_dog/prior.png": "dog",
    }
    assert all(captioned.media(sha256).is_file() for sha256 in dataset.media_names())


def test_the_first_captions_to_be_stored_stand(tmp_path):
    job, data = Job(open_store(str(tmp_path)), "job"), Data(source="-", autocaption="owner/model")
    first, late = {"hash": ("a.png", "a dog")}, {"hash": ("a.png", "a cat")}
    assert [StoredCaptions(job, "data", data).settle(0, batch) for batch in (first, late)] == [first, first]
    assert StoredCaptions(job, "data", data).read({0, 1}) == {0: first}
    assert StoredCaptions(job, "data", data.model_copy(update={"autocaption_prompt": "Tags?"})).read({0}) == {}


def test_what_cannot_caption_is_refused_before_any_model_loads(bench, image_job, llama, tmp_path):
    (tmp_path / "photos/0.txt").unlink()
    for changes, words in [
        ({"data.autocaption": str(llama)}, "needs a vision-language model"),
        ({"data.autocaption": str(tmp_path / "absent")}, "data.autocaption: .*does not exist"),
        ({"data.autocaption": "s3://bucket/model"}, "not a URL"),
        ({"data.autocaption_prompt": "Tags?"}, "does nothing without data.autocaption"),
    ]:
        with pytest.raises(JobError, match=words):
            bench.load(image_job, changes)
