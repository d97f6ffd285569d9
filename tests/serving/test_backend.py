"""The script of docs/guides/backend.md, as it stands there."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import httpx
from safetensors.torch import load_file

from tests.support import plants
from tests.support.guides import Guide
from tests.support.local import identical
from tests.support.plants import planted
from tests.support.servers import Receiver, eventually
from trainer.store import open_store

SMALL = {"train.steps": 4, "checkpoint.snapshot_steps": 2, "samples.every_steps": 2, "samples.inference_steps": 1}
SMALL |= {"data.resolution": 32, "checkpoint.every_steps": 1, "host.min_speed_ratio": 0, "host.device": "cpu"}
TYPES = ["job.started", "job.sample", "job.succeeded"]


def test_a_customer_goes_from_upload_to_deletion_past_a_killed_server(serve, image_job, bench, s3, stack, tmp_path):
    guide = Guide("backend")
    receiver = stack.enter_context(Receiver())
    quick = {name: image_job[name] for name in ("model", "lora", "heartbeat")} | SMALL
    quick["webhook"] = {"url": receiver.url, "events": TYPES}
    settings = guide.write_recipe(tmp_path / "recipes/portrait.yaml", quick)
    Path("customer.py").write_text(guide.block("python"))
    photos, token = shutil.make_archive("photos", "zip", image_job["data"]["source"]), {"TRAIN_LORA_API_TOKEN": "token"}
    exports, start = guide.block("sh").splitlines()
    assert set(re.findall(r"(\w+)=", exports)) == {"TRAIN_LORA_RECIPES", *token}  # the fixture sets the first
    flags = start.removeprefix("train-lora serve").replace("s3://bucket/prefix", s3).split()

    first = serve(*flags, **token, **planted(plants.at_step(3, plants.block)))
    line = [sys.executable, "customer.py", first.url, "42", photos, "3"]
    script = stack.enter_context(subprocess.Popen(line, env=os.environ | token, stdout=subprocess.PIPE, text=True))
    stack.callback(script.kill)
    eventually(lambda: script.poll() or Path("c42-v1/000000002-0.png").exists())
    running = first.until("c42-v1", lambda answer: answer["output"]["snapshots"])["output"]
    assert (running["labels"], running["loss"] > 0, running["cost"] > 0) == ({"customer": "42"}, True, True)
    sample = eventually(lambda: [event["data"] for event in receiver.events if event["type"] == "job.sample"])[0]
    assert httpx.get(sample["url"]).content == Path("c42-v1", sample["name"]).read_bytes()
    first.kill()

    api, store = serve(*flags, port=first.port, **token), open_store(s3)
    printed, _ = script.communicate(timeout=300)
    assert script.returncode == 0, printed

    heard = [(event["type"], event["data"]) for event in receiver.events]
    assert {kind for kind, _ in heard} == set(TYPES)
    assert [data["from_step"] for kind, data in heard if (kind, data["job_id"]) == ("job.started", "c42-v2")] == [4]
    assert all(data["labels"] == {"customer": "42"} for _, data in heard)

    rows = [json.loads(line) for line in printed.splitlines() if line.startswith("{")]
    assert [(row["job_id"], row["state"], row["step"]) for row in rows] == [
        ("c42-v1", "succeeded", 4),
        ("c42-v2", "succeeded", 7),
    ]
    assert all(row["loss"] > 0 and row["cost"] > 0 for row in rows)
    assert {path.name for path in Path().glob("c42-*/*.png")} == {f"00000000{n}-0.png" for n in (0, 2, 4, 6, 7)}
    settings |= {"variables": {"photos": photos, "subject": "dog"}, "samples": {}}
    in_one_go = bench.train(settings, {"train.steps": 7})
    assert identical(load_file("c42-v2/pytorch_lora_weights.safetensors"), in_one_go.tensors)
    assert {entry.key.split("/")[0] for entry in store.list("")} == {"hosts"}
    assert "Traceback" not in api.log.read_text()
