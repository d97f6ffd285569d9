"""The promise that every family keeps: a killed worker changes nothing."""

from pathlib import Path

from safetensors.torch import load_file

from tests.support import plants
from tests.support.jobs import warnings
from tests.support.local import identical

BRIEF = {"train.steps": 4, "samples.prompts": ["a"], "samples.inference_steps": 1}


def assert_a_kill_changes_nothing(jobs, workbench, recipe, changes=()):
    """One real job whose worker dies once, against an unbroken one in this process."""
    changes = BRIEF | dict(changes)
    unbroken = workbench.train(recipe, changes)
    # The pace lets a checkpoint reach the supervisor before the worker dies.
    child = jobs.run(changes | {"output": "out"}, plant=[plants.pace(0.2), plants.at_step(4, plants.once(plants.die))])

    first, second = (start["from_step"] for start in child.of("started"))
    assert 0 == first < second < 4
    assert "sample_failed" not in warnings(child)
    assert {event["step"] for event in child.of("sample")} == {0, 4}
    adapters = [path for path in unbroken.files if path.suffix == ".safetensors"]
    assert adapters
    for path in adapters:
        assert identical(load_file(Path("out", path.name)), load_file(path))
