"""A recipe on transformers' Trainer or TRL's SFTTrainer, set up as their documentation has it: PEER RECIPE FOLDER"""

import json
import sys
import time
from pathlib import Path

import torch
import transformers
from peft import LoraConfig, get_peft_model

peer, recipe, folder = sys.argv[1], json.loads(Path(sys.argv[2]).read_text()), sys.argv[3]
train, every_seconds = recipe["train"], float(sys.argv[4]) if sys.argv[4:] else None


def say(name, **data):
    print("\n" + json.dumps({"type": f"job.{name}", "data": data}), flush=True)


class Clocked(transformers.TrainerCallback):
    def on_train_begin(self, *_, **__):
        self.saved = time.monotonic()
        say("started")

    def on_step_end(self, args, state, control, **_):
        self.stepped = time.monotonic()
        control.should_save = bool(every_seconds and self.stepped - self.saved >= every_seconds)

    def on_save(self, *_, **__):
        self.saved = time.monotonic()
        say("checkpoint", pause_seconds=self.saved - self.stepped)


tokenizer = transformers.AutoTokenizer.from_pretrained(recipe["model"]["name"])
half = train["precision"] == "bf16"
model = transformers.AutoModelForCausalLM.from_pretrained(
    recipe["model"]["name"], dtype=torch.bfloat16 if half else torch.float32
)
rank = recipe["lora"]["rank"]
model = get_peft_model(model, LoraConfig(r=rank, lora_alpha=rank, target_modules="all-linear", task_type="CAUSAL_LM"))
rows = [
    {
        "prompt": [{"role": "user", "content": row["question"]}],
        "completion": [{"role": "assistant", "content": row["answer"]}],
    }
    for row in map(json.loads, Path(recipe["data"]["source"]).read_text().splitlines())
]
settings = {
    "output_dir": folder,
    "per_device_train_batch_size": train["batch_size"],
    "num_train_epochs": 1,
    "learning_rate": train["learning_rate"],
    "lr_scheduler_type": "constant",
    "bf16": half,
    "gradient_checkpointing": False,
    "save_strategy": "no",
    "save_total_limit": 3,
    "report_to": "none",
    "disable_tqdm": True,
}


def tokenised(row):
    prompt = tokenizer.apply_chat_template(row["prompt"], add_generation_prompt=True)["input_ids"]
    ids = tokenizer.apply_chat_template(row["prompt"] + row["completion"])["input_ids"]
    return {"input_ids": ids, "labels": [-100] * len(prompt) + ids[len(prompt) :]}


if peer == "trainer":
    collator, rows = transformers.DataCollatorForSeq2Seq(tokenizer), [*map(tokenised, rows)]
    trainer = transformers.Trainer(model, transformers.TrainingArguments(**settings), collator, rows)
else:
    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer

    config = SFTConfig(**settings, padding_free=peer == "trl-padding-free", max_length=None)
    trainer = SFTTrainer(model, config, train_dataset=Dataset.from_list(rows), processing_class=tokenizer)
trainer.add_callback(Clocked())
whole = [path.parent for path in Path(folder).glob("checkpoint-*/trainer_state.json")]  # that file is written last
trainer.train(resume_from_checkpoint=max(map(str, whole), key=lambda path: int(path.rpartition("-")[2]), default=None))
trainer.save_model(folder)
