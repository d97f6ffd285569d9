"""Writes a diffusers pipeline with its adapter in it."""

import json
import pkgutil
import shutil
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import diffusers
import torch

from trainer.errors import JobError
from trainer.models.base import loading
from trainer.models.image.components import load_component
from trainer.models.image.spec import ImageSpec
from trainer.models.weight_checks import quantisation_of
from trainer.recipe.schema import Recipe, Train
from trainer.sources.component_files import FLAT_SIGN, folder_of, loaded_name
from trainer.sources.single_file import names_of, read_header
from trainer.worker.runtime.link import Link
from trainer.worker.use.changes import Changes, read_effects
from trainer.worker.use.shards import stored_tensors, write_json, write_shards
from trainer.worker.use.weights import merged_by_name, merged_checkpoint

_PRECISIONS = {"F32": torch.float32, "F16": torch.float16}  # any other becomes bf16


@dataclass(frozen=True)
class Component:
    """One network of a pipeline, and where its files lie."""

    name: str
    kind: Any
    pipeline: Path
    file: Path | None
    folder: Path  # of its configuration, and without a `file` of its weights

    @property
    def is_diffusers(self) -> bool:
        return issubclass(self.kind, diffusers.ModelMixin)

    def skeleton(self) -> Any:
        with loading(self.name), torch.device("meta"):
            if self.is_diffusers:
                return self.kind.from_config(self.kind.load_config(self.folder))
            return self.kind(self.kind.config_class.from_pretrained(self.folder))

    def write(self, changes: Changes, edition: int, out: Path) -> None:
        stem = "diffusion_pytorch_model" if self.is_diffusers else "model"
        out.mkdir()
        if self.file:  # the libraries convert its names only as they load it whole
            model = load_component(self.kind, self.name, self.pipeline, self.file, self._precision(self.file), edition)
            tied = dict(model.named_parameters(remove_duplicate=False)).keys() - dict(model.named_parameters()).keys()
            stored = {name: tensor.clone for name, tensor in model.state_dict().items() if name not in tied}
            write_shards(merged_by_name(stored, changes), out, stem)
        elif changes and not self.is_diffusers:
            write_shards(merged_checkpoint(self.skeleton(), stored_tensors(self.folder, stem), changes), out, stem)
        else:
            stored = stored_tensors(self.folder, stem)
            stored = {loaded_name(name): read for name, read in stored.items()} if changes else stored
            write_shards(merged_by_name(stored, changes), out, stem)
        shutil.copyfile(self.folder / "config.json", out / "config.json")

    def _precision(self, file: Path) -> torch.dtype:
        header = read_header(file, file.name)
        matrices = [header[name].dtype for name in names_of(self.name, header) if len(header[name].shape) > 1]
        return _PRECISIONS.get(Counter(matrices).most_common(1)[0][0], torch.bfloat16)


def merge_pipeline(
    family: ImageSpec,
    folder: Path,
    weights: Mapping[str, Path],
    adapter: Path,
    recipe: Recipe,
    edition: int,
    out: Path,
    link: Link,
) -> None:
    components = {name: _find(name, kind, folder, weights.get(name)) for name, kind in family.components.items()}
    effects = read_effects(adapter, {name: components[name].skeleton() for name in family.adapted_models(recipe)})
    for name, component in components.items():
        component.write(effects[name].changes if name in effects else {}, edition, out / name)

    index = json.loads((folder / family.config_file).read_bytes())
    for name in [name for name, entry in index.items() if isinstance(entry, list) and entry[0]]:
        if name in components:
            continue
        if name == "scheduler" and folder_of(folder, name) == folder:
            (out / name).mkdir()
            shutil.copyfile(folder / FLAT_SIGN, out / name / FLAT_SIGN)
        elif name.startswith(("scheduler", "tokenizer")) or _is_whole(folder / name):
            (out / name).mkdir()  # `copytree` would keep a read-only cache's modes
            for path in filter(Path.is_file, (folder / name).iterdir()):
                shutil.copyfile(path, out / name / path.name)
        else:
            index[name] = [None, None]
            link.warn("left_out", f"The merged pipeline has no {name}, since the job's copy of the model has none")
    if schedule := _schedule_changes(recipe.train):
        path = out / "scheduler" / "scheduler_config.json"
        write_json(path, json.loads(path.read_bytes()) | schedule)
        index["scheduler"][1] = schedule.get("_class_name", index["scheduler"][1])
    write_json(out / family.config_file, index)


def _find(name: str, kind: str, pipeline: Path, source: Path | None) -> Component:
    if source and source.is_file():
        return Component(name, pkgutil.resolve_name(kind), pipeline, source, pipeline / name)
    folder = source if source and not (source / name).is_dir() else folder_of(source or pipeline, name)
    with loading(name):
        method = quantisation_of(json.loads((folder / "config.json").read_bytes()))
    if method:
        raise JobError("cannot_merge", f"The {name} is stored quantised ({method}), which no adapter merges into")
    return Component(name, pkgutil.resolve_name(kind), pipeline, None, folder)


def _is_whole(folder: Path) -> bool:
    """Of a part that training does not use, such as a safety checker. It is a processor, or has its weights."""
    return any(folder.glob("*processor_config.json")) or any(folder.glob("*.safetensors"))


def _schedule_changes(train: Train) -> dict[str, Any]:
    """The job may have been told, or have read in a single file, what the pipeline's configuration does not say."""
    given = {"prediction_type": train.prediction, "rescale_betas_zero_snr": train.zero_terminal_snr}
    changes: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
    if train.zero_terminal_snr:  # not every scheduler has the setting, and the first step must be pure noise
        changes |= {"_class_name": "DDIMScheduler", "timestep_spacing": "trailing", "clip_sample": False}
    return changes
