"""An editing job's controls, from a client's folders through a server to another machine."""

import json
import shutil
from pathlib import Path

from safetensors.torch import load_file

from tests.support import plants
from tests.support.local import identical
from tests.support.plants import planted
from tests.support.tiny.editing import write_controls
from trainer.entry.drill.child import Child
from trainer.recipe.documents import apply_overrides
from trainer.store import open_store


def test_a_submitted_job_is_killed_and_resumes_from_its_id_without_its_sources(serve, fleet, job_on, bench, s3):
    job = job_on("qwen_image_edit")
    shutil.copytree("photos", "held", ignore=shutil.ignore_patterns("[1-4].*"))
    changes = {"data.validation": "held", "data.validation_control": write_controls(Path("held"), Path("held-before"))}
    changes |= {"samples.control": "before/1.png", "samples.prompts": ["a"], "samples.inference_steps": 1}
    job = apply_overrides(job, changes | {"job_id": "job", "train.steps": 4})
    unbroken = bench.train(job)

    api = serve(**planted(plants.pace(0.2), plants.at_step(4, plants.block)))
    Path("job.json").write_text(json.dumps(job))
    with Child(["submit", "job.json", "--to", api.url, "--store", s3]) as client:
        assert client.reach(1)
        api.until("job", lambda answer: answer["output"]["durable_step"])
    api.kill()
    for folder in ("photos", "before", "held", "held-before"):
        shutil.rmtree(folder)
    store = open_store(s3)
    *images, _model = sorted(store.list("uploads/"), key=lambda entry: entry.size)
    assert len(images) == 5
    for entry in images:
        store.delete(entry.key)

    resumed = fleet(job).run({"output": "out"}, by_id=True)
    assert 0 < resumed.of("started")[0]["from_step"] < 4
    assert [sample["step"] for sample in resumed.of("sample")] == [4]
    assert resumed.of("validation")[-1]["loss"] == unbroken.of("validation")[-1]["loss"]
    for path in unbroken.files[:2]:
        assert identical(load_file(Path("out", path.name)), load_file(path))
