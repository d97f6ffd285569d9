"""A job of the first edition is found again by its command, though its source is now read in another way."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
from PIL import Image

from tests.support.models import write_rows
from trainer import JobError, check_job
from trainer.contracts.editions import FIRST_EDITION
from trainer.datasets.staging import stage_dataset
from trainer.files import ignore
from trainer.job.inputs import save_inputs
from trainer.job.layout import Job
from trainer.job.records import AttemptId
from trainer.recipe.load import parse_recipe
from trainer.recipe.schema import Data
from trainer.store import open_store
from trainer.supervisor.transfer.job_identity import JobIdentity

ASKED = {"role": "user", "content": "2+3"}
CALL = {"type": "function", "function": {"name": "add", "arguments": '{"b": 3, "a": 2}'}}
MISREAD_ROWS = [
    {"messages": [ASKED, {"role": "assistant", "content": "5", "reasoning_content": "Count on."}]},
    {"messages": [ASKED, {"role": "assistant", "content": "6", "train": False}, ASKED, {"from": "gpt", "value": "5"}]},
    {"messages": [ASKED, {"role": "assistant", "content": None, "tool_calls": [CALL]}], "tools": '[{"name": "add"}]'},
    {"messages": [{"role": "user"}, {"role": "assistant", "content": "5"}], "label": False, "images": ["a.png"]},
    {"instruction": "Add", "input": "2+3", "output": "5", "system": "Be brief", "history": [["1+1", "2"]]},
    {"prompt": [ASKED], "completion": [{"role": "assistant", "content": [{"type": "text", "text": "5"}]}]},
    {"text": "one two\r\nthree " * 400},
]
SOUND_ROWS = [
    {"messages": [{"role": "system", "content": "Be brief"}, ASKED, {"role": "assistant", "content": "5"}]},
    {"conversations": [{"from": "human", "value": "2+3"}, {"from": "gpt", "value": "5", "weight": 1}]},
    {"instruction": "Add", "input": "2+3", "output": "5", "system": "Be brief"},
    {"question": "2+3", "answer": 5},
    {"prompt": [ASKED], "completion": [{"role": "assistant", "content": "5"}]},
    {"text": "one two\r\nthree"},
]


def write_pictures(folder, captions):
    """In a format without compression, so that the bytes are the same under every Pillow."""
    for shade, (name, caption) in enumerate(captions.items()):
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (32, 32), (shade, 0, 0)).save(path, "BMP")
        if caption:
            path.with_suffix(".txt").write_text(caption)
    return folder


def misread_pictures(folder):
    names = {"0.jpg": "a [trigger]", "0-masklabel.png": None, "1024_crops/1.png": None, "2019_trip/2.png": None}
    return write_pictures(folder, names)


def sound_pictures(folder):
    write_pictures(folder, {"3_sks dog/0.png": None, "3_sks dog/1.png": "a  dog,\nrunning", "2.png": None})
    (folder / "metadata.jsonl").write_text(json.dumps({"file_name": "2.png", "text": "a cat"}))
    return folder


# The start of each digest that the first release gives.
SOURCES = {
    "misread rows": (lambda folder: write_rows(folder / "rows.jsonl", MISREAD_ROWS), "efad5e641b2861b3"),
    "sound rows": (lambda folder: write_rows(folder / "rows.jsonl", SOUND_ROWS), "9dc25081211383bd"),
    "misread pictures": (lambda folder: misread_pictures(folder / "pictures"), "c6ab3b07630f2ca2"),
    "sound pictures": (lambda folder: sound_pictures(folder / "pictures"), "aff0ce99bf9a4fd9"),
}


@pytest.mark.parametrize("name", SOURCES)
def test_the_first_edition_reads_as_the_first_release_did(name, tmp_path):
    write, released = SOURCES[name]
    data = Data(source=str(write(tmp_path)))
    assert stage_dataset(data, tmp_path / "first", edition=FIRST_EDITION).digest.startswith(released)
    if name.startswith("sound"):
        assert stage_dataset(data, tmp_path / "today").digest.startswith(released)


def begin_under_first_edition(recipe, folder):
    store = open_store(None)
    identity = JobIdentity(parse_recipe(recipe), store, folder)
    job = Job(store, recipe.get("job_id") or identity._naming._derive_id(ignore, FIRST_EDITION))
    staged = identity.inputs.read_data(ignore, FIRST_EDITION)
    identity.inputs.read_data = lambda *_: staged
    frozen = replace(identity.inputs.describe(ignore), edition=FIRST_EDITION, samples=staged.samples)
    identity.inputs.upload(frozen, ignore)
    save_inputs(job, AttemptId(1, "token"), identity.recipe, frozen)
    if not recipe.get("job_id"):
        store.put(f"names/{'0' * 32}/{job.id}", b"")
    return job.id


@pytest.mark.parametrize("job_id", [None, "kept"])
def test_the_same_command_finds_the_job_and_an_edit_does_not(job_id, text_job, tmp_path):
    rows = write_rows(tmp_path / "misread.jsonl", MISREAD_ROWS)
    recipe = text_job | {"job_id": job_id, "data": {"source": str(rows)}}
    begun = begin_under_first_edition(recipe, tmp_path / "first")

    plan = check_job(recipe)
    assert (plan["job_id"], plan["stored"], plan["samples"]) == (begun, True, len(MISREAD_ROWS))
    assert any("earlier release" in warning for warning in plan["warnings"])

    write_rows(Path(rows), SOUND_ROWS)
    if job_id:
        with pytest.raises(JobError, match="data is new or changed"):
            check_job(recipe)
    else:
        assert check_job(recipe)["job_id"] != begun
