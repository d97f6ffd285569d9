"""Brings the images that a finished job's model is given beside the prompt."""

from pathlib import Path

from trainer.datasets.findings import Findings
from trainer.datasets.frozen import SPLITS, Dataset
from trainer.datasets.images.controls import keep_sample_controls, listed
from trainer.errors import JobError
from trainer.files import ignore
from trainer.models.registry import FAMILIES
from trainer.sources.fetch import fetch_source
from trainer.supervisor.transfer.inputs import LocalInputs
from trainer.supervisor.use.finished import Finished


def bring_controls(finished: Finished, is_replaced: bool, dataset: Dataset, scratch: Path) -> None:
    """Fills `dataset` with the new `samples.control` if that `is_replaced`, and else with the job's frozen data."""
    job, recipe, frozen, _ = finished
    family = FAMILIES[frozen.family]
    if "samples.control" not in family.settings:
        if is_replaced:
            raise JobError("setup_invalid", f"A {family.name} model takes no control image")
        return
    has_controls = recipe.samples.control or any(subset.control for subset in recipe.data.all_subsets)
    if not is_replaced and (has_controls or "data.control" not in family.settings):
        LocalInputs(recipe, job.store, scratch).stored_dataset(frozen, ignore).folder.rename(dataset.folder)
        return
    for split in SPLITS:
        dataset.write(split, [])
    locations = listed(recipe.samples.control)
    folders = (scratch / "controls" / str(number) for number in range(len(locations)))
    problems = keep_sample_controls(locations, lambda location: fetch_source(location, next(folders)), dataset)
    if family.needs_controls and not locations:
        problems.append(f"samples.control: a {family.name} model needs an image")
    Findings(problems).raise_problems()
    family.check_data(recipe, dataset)
