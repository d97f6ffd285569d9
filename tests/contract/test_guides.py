"""The guides, on small models. tests/serving/test_backend.py runs the one on `serve`."""

import os
import shutil
from pathlib import Path

import pytest
import torch
from PIL import Image
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support import stock
from tests.support.guides import Guide, shell

pytestmark = pytest.mark.slow

ON_A_CPU = {"host.device": "cpu", "host.min_speed_ratio": 0}
QUESTION = "What is the capital of France?"


def test_a_subject_from_photos(image_model, image_job):
    guide, base = Guide("subject"), image_model("sdxl")
    Path(image_job["data"]["source"], "0.txt").unlink()
    small = {"model.name": str(base), "data.resolution": 32, "train.steps": 4, "train.learning_rate": 0.01}
    small |= {"checkpoint.snapshot_steps": 3, "samples.every_steps": 3, "samples.inference_steps": 1}
    guide.write_recipe("dog.yaml", small | ON_A_CPU)

    printed = shell("".join(guide.blocks("sh")).replace("--step 750", "--step 3"))
    assert "24 GiB: fits" in printed
    assert "a photo of sks dog on a beach" in Path("report.html").read_text()
    assert Image.open("snow.png").size == (32, 32)
    assert Path("chosen/dog.kohya.safetensors").read_bytes() != Path("out/dog.kohya.safetensors").read_bytes()

    before = stock.run(pipeline := stock.pipeline_of(base), "sks dog")
    exec(guide.block("python"), {"pipeline": pipeline})
    assert not torch.allclose(stock.run(pipeline, "sks dog"), before, atol=1e-3)


def test_a_chat_model_from_rows(llama):
    guide = Guide("chat")
    rows = guide.block("json")
    Path("rows.jsonl").write_text("".join(rows.replace('"What', f'"{n}. What') for n in range(3)))
    guide.write_recipe("chat.yaml", {"model.name": str(llama), "train.learning_rate": 0.01} | ON_A_CPU)

    training, trying, _ = guide.blocks("sh")
    assert "⟦Lighthouse here. It is 4. Over and out.</s>⟧" in shell(training)
    printed = shell(trying)

    tokenizer, model = AutoTokenizer.from_pretrained("merged"), AutoModelForCausalLM.from_pretrained("merged")
    turn = [{"role": "user", "content": QUESTION}]
    asked = tokenizer.apply_chat_template(turn, add_generation_prompt=True, return_tensors="pt")
    answer = tokenizer.decode(model.generate(**asked, max_new_tokens=12)[0, asked.input_ids.size(1) :], True)
    assert answer.strip() and printed.lstrip().startswith(answer.strip())


@pytest.mark.skipif(
    not (os.environ.get("LLAMA_CPP") and shutil.which("llama-completion")),
    reason="it needs llama.cpp's programs, its source tree in LLAMA_CPP, and SmolLM2 in the hub's cache",
)
def test_the_real_chat_model_answers_in_llama_cpp():
    """The converter knows only published tokenizers, so no small stand-in will do."""
    guide = Guide("chat")
    shell("train-lora examples && cp recipes/data/lighthouse.jsonl rows.jsonl")
    guide.write_recipe("chat.yaml", ON_A_CPU)
    training, trying, converting = guide.blocks("sh")
    shell(training)
    answer = shell(trying).splitlines()[0]
    assert answer.startswith("Lighthouse here.")
    assert answer in shell(converting)
