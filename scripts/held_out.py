"""Trains on question/answer rows, then measures held-out loss in stock PEFT, with none of the trainer's code.

python scripts/held_out.py TRAIN.jsonl TEST.jsonl [MODEL]
"""

import json
import sys
import tempfile
from pathlib import Path

import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

from trainer import run_job

STEPS, ROWS = 30, 50
train, test, name = [*sys.argv[1:], "HuggingFaceTB/SmolLM2-135M-Instruct"][:3]
tokenizer = AutoTokenizer.from_pretrained(name)


@torch.no_grad()
def loss(model):
    total = count = 0
    for row in map(json.loads, Path(test).read_text().splitlines()[:ROWS]):
        prompt = row["question"] + "\n"
        if tokenizer.chat_template:
            turns = [{"role": "user", "content": row["question"]}]
            prompt = tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=True)
        asked, answer = tokenizer.encode(prompt), tokenizer.encode(row["answer"] + tokenizer.eos_token)
        labels = torch.tensor([[-100] * len(asked) + answer])
        total += model(torch.tensor([asked + answer]), labels=labels).loss.item() * len(answer)
        count += len(answer)
    return total / count


with tempfile.TemporaryDirectory() as folder:
    recipe = {"model": {"name": name}, "data": {"source": train}, "train": {"steps": STEPS}}
    result = run_job(recipe | {"store": f"{folder}/store", "output": f"{folder}/out"})
    assert result.outcome == "succeeded", result.error
    base = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    before, after = loss(base), loss(PeftModel.from_pretrained(base, f"{folder}/out"))
print(f"{name}, {STEPS} steps: loss on {ROWS} held-out rows {before:.3f} -> {after:.3f} ({after / before - 1:+.1%})")
sys.exit(after > 0.9 * before)
