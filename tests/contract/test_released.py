"""What has been released keeps working. Add to these lists and fixtures; never edit what they hold."""

import inspect
import json
from pathlib import Path

import torch
from safetensors.torch import load_file
from typer.main import get_command

import trainer
from tests.support.jobs import command
from tests.support.servers import BUCKET
from trainer.entry.cli import app
from trainer.errors import CODES
from trainer.events import EXIT_CODES
from trainer.job.status import FIELDS
from trainer.recipe.paths import value_at
from trainer.recipe.rules import DEFAULTS, setting_keys
from trainer.serving.server.http import make_app
from trainer.serving.server.service import Service
from trainer.store import open_store

FIXTURES = Path(__file__).parents[1] / "fixtures"
# A timeout or an interval may improve. A default that decides the adapter may not.
IMPROVED_DEFAULTS = {"checkpoint.every_seconds": "auto", "limits.store_outage_seconds": 900}


def commands(group, prefix=""):
    for name, found in group.commands.items():
        if hasattr(found, "commands"):
            yield from commands(found, f"{name} ")
        else:
            yield prefix + name, " ".join(option for parameter in found.params for option in parameter.opts)


def parameters(function):
    bare = (item.replace(annotation=item.empty) for item in inspect.signature(function).parameters.values())
    return str(inspect.Signature(list(bare)))


def public_interface():
    paths = make_app(Service.__new__(Service), None).openapi()["paths"]
    return {
        "commands": dict(commands(get_command(app))),
        "python": {name: parameters(getattr(trainer, name)) for name in trainer.__all__ if name.islower()},
        "routes": sorted(f"{method.upper()} {path}" for path, methods in paths.items() for method in methods),
        "exit_codes": EXIT_CODES,
        "errors": {code: kind.outcome for code, kind in CODES.items()},
        "status": FIELDS,
        "settings": {key: value_at(DEFAULTS, key) for key in setting_keys()},
    }


def test_the_public_interface_is_the_pinned_one():
    pinned = json.loads((FIXTURES / "interface.json").read_text())
    pinned["settings"] |= IMPROVED_DEFAULTS
    assert json.loads(json.dumps(public_interface())) == pinned


def upload(folder, bucket):
    for path in filter(Path.is_file, folder.rglob("*")):
        bucket.put(path.relative_to(folder).as_posix(), path.read_bytes())


def test_an_interrupted_job_of_format_1_resumes(s3):
    """It was killed after step 6 of 12. `unbroken.safetensors` is what the release that stored it trains."""
    bucket, folder = open_store(f"s3://{BUCKET}/format-1"), FIXTURES / "format-1"
    upload(folder, bucket)
    store = ["--store", bucket.uri("store")]
    assert json.loads(command("status", "kept", "--json", *store).stdout)["durable_step"] == 6

    run = command("resume", "kept", "--json", "--set", "output=out", *store)
    events = [json.loads(line) for line in run.stdout.splitlines()]
    assert run.returncode == 0, events[-1]
    assert [event["data"]["from_step"] for event in events if event["type"] == "job.started"] == [6]
    expected = load_file(folder / "unbroken.safetensors")
    torch.testing.assert_close(load_file("out/adapter_model.safetensors"), expected, atol=1e-4, rtol=0)
    assert command("report", "kept", "report.html", *store).returncode == 0
    assert command("delete", "kept", *store).returncode == 0


def test_an_interrupted_job_of_edition_2_keeps_its_id_and_resumes(s3):
    """A preference job without a `job_id`, on the model of format-1, killed after step 6 of 12."""
    bucket, folder = open_store(f"s3://{BUCKET}/edition-2"), FIXTURES / "edition-2"
    upload(folder, bucket)
    upload(FIXTURES / "format-1/model", open_store(bucket.uri("model")))
    (stored,) = (folder / "store/jobs").iterdir()

    run = command(folder / "recipe.json", "--json", "--set", "output=out")
    events = [json.loads(line) for line in run.stdout.splitlines()]
    assert run.returncode == 0, events[-1]
    (started,) = [event["data"] for event in events if event["type"] == "job.started"]
    assert (started["job_id"], started["from_step"], started["labels"]) == (stored.name, 6, {"customer": "42"})
    expected = load_file(folder / "unbroken.safetensors")
    torch.testing.assert_close(load_file("out/adapter_model.safetensors"), expected, atol=1e-4, rtol=0)
