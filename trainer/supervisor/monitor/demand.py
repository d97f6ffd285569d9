"""Reads what a job will ask of its host, from configurations and headers. No weight is downloaded."""

import glob
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from trainer.contracts.editions import EDITION
from trainer.files import ignore
from trainer.host.scratch import workdir
from trainer.models.registry import FAMILIES, detect_family, usual_config
from trainer.models.spec import FamilySpec
from trainer.planning.subject import Subject, longest_text_bytes, read_subject
from trainer.recipe.paths import is_remote, value_at, with_values
from trainer.sources import hub
from trainer.sources.base_models import BaseModel, find_model, is_hub_id
from trainer.sources.component_files import COMPONENT_FILES
from trainer.supervisor.lifecycle.invocation import Invocation

SAMPLES_READ = 2000


class Demand(NamedTuple):
    """What the gate's sum is made of."""

    subject: Subject | None  # its `longest_text` is in bytes
    downloads: Mapping[Path, int]  # the bytes that each folder is still to get


def of_frozen_job(run: Invocation, models: Mapping[str, BaseModel]) -> Demand:
    """Its models are on this machine or on the hub."""
    frozen, downloads = run.frozen, Counter[Path]()
    subject = _read(run, FAMILIES[frozen.family], frozen.resolved, models, frozen.samples)
    layout, supplied = run.job_identity.inputs.places(frozen, ignore)
    wanted = [(layout, subject.family.hub_files(supplied)), *((part, COMPONENT_FILES) for part in supplied.values())]
    for place, patterns in wanted:
        if commit := place.get("commit"):
            name, patterns = place["name"], [glob.escape(place["file"])] if "file" in place else patterns
            downloads[hub.snapshot_folder(name, commit)] += hub.bytes_to_download(name, commit, patterns)
    return Demand(subject, downloads)


def from_afar(run: Invocation) -> Demand:
    """Of a job whose model is in a bucket or at a URL. It need not be frozen, but its data must have been read."""
    model, inputs, frozen = run.recipe.model, run.job_identity.inputs, run.job_identity.frozen
    if not is_remote(model.name) or (frozen and (workdir() / "models" / frozen.model).is_dir()):
        return Demand(None, {})
    glimpse = inputs.peek_model()
    layout, downloads = glimpse.folder, {run.folder: glimpse.size}
    if glimpse.tensor_names:
        config = model.config or usual_config(glimpse.tensor_names, "model.name")
        if is_hub_id(config):
            layout = find_model(config, None, run.folder, run.folder)
    if layout is None:
        return Demand(None, downloads)
    if frozen:
        family, resolved, samples = FAMILIES[frozen.family], frozen.resolved, frozen.samples
    else:
        assert inputs.staged
        family, samples = detect_family(layout, inputs.staged.kind), inputs.staged.samples
        defaults = family.defaults(layout, samples, glimpse.tensor_names)
        resolved = {key: value for key, value in defaults.items() if value_at(run.recipe, key) is None}
    return Demand(_read(run, family, resolved, {"model.name": layout}, samples), downloads)


def _read(
    run: Invocation, family: FamilySpec, resolved: Mapping[str, object], models: Mapping[str, BaseModel], samples: int
) -> Subject:
    recipe, dataset, frozen = (
        with_values(run.recipe, resolved),
        run.job_identity.inputs.dataset,
        run.job_identity.frozen,
    )
    assert dataset
    return read_subject(
        family,
        recipe,
        models,
        dataset,
        samples=samples,
        longest_text=longest_text_bytes(family, recipe, dataset, SAMPLES_READ),
        edition=frozen.edition if frozen else EDITION,
        ranks=run.processes * recipe.train.nodes,
    )
