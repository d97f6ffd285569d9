"""Finds a base model, pins what it is, and reads its small configuration files. No weights are loaded."""

import fnmatch
import hashlib
import json
import shutil
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import safe_open

from trainer.errors import JobError
from trainer.files import OnBytes, digest, ignore
from trainer.recipe.paths import is_remote
from trainer.redact import unsigned
from trainer.sources import hub
from trainer.sources.component_files import FLAT_SIGN, loaded_name
from trainer.sources.fetch import fetch_source
from trainer.sources.guard import Guard
from trainer.sources.hub import ROOT_FILES
from trainer.sources.single_file import BESIDE_THE_DENOISER, tensor_names
from trainer.sources.walk import list_files
from trainer.threads import spawn

_MODEL_FILES = (".json", ".safetensors", ".model", ".jinja")
_ALONE = "single-file.safetensors"
_BLOCKS, _BLOCK_BYTES = 256, 1 << 14


class Header(NamedTuple):
    """What a file of weights says of one tensor."""

    shape: list[int]
    dtype: str  # safetensors' name, such as BF16


@dataclass(frozen=True)
class BaseModel:
    """A model, or a component of one, that a job builds on."""

    name: str  # safe to show
    identity: str  # the hub commit, or a hash of the folder
    folder: Path | None  # None while the weights are on the hub
    file: Path | None = None  # the model is this one file in `folder`

    @property
    def place(self) -> dict[str, str]:
        """Where the worker finds it."""
        if not self.folder and (parts := hub.split_file(self.name)):
            return {"name": parts[0], "commit": self.identity, "file": parts[1]}
        return {"path": str(self.file or self.folder)} if self.folder else {"name": self.name, "commit": self.identity}

    def read_json(self, name: str) -> dict[str, Any] | None:
        path: Path | None = self.local_folder / name
        if not self.folder and not (self.local_folder / name).exists():
            path = hub.small_file(self.name, name, self.identity)
        try:
            return json.loads(path.read_bytes()) if path and path.is_file() else None
        except ValueError as error:
            raise JobError("model_invalid", f"{name} of {self.name} is not JSON: {error}") from None

    def require_weights(self, patterns: list[str]) -> None:
        if not self.folder:
            hub.require_weights(self.name, self.identity, patterns)

    def shapes(self, stem: str) -> dict[str, list[int]]:
        return {key: header.shape for key, header in self.headers(stem).items()}

    def headers(self, stem: str) -> dict[str, Header]:
        """Of the weights in the files of this name. From the hub, only the start of each file is fetched."""
        if self.file:
            return {k: v for k, v in _read_header(self.file).items() if not k.startswith(BESIDE_THE_DENOISER)}
        if stem.startswith("unet/") and not self.read_json("unet/config.json") and self.read_json(FLAT_SIGN):
            stem = stem.removeprefix("unet/")
        files = [spawn(partial(self._headers_in, name)) for name in self._weight_files(stem)]
        return {loaded_name(key): header for file in files for key, header in file.result().items()}

    @property
    def local_folder(self) -> Path:
        """Where its files are, or will be once they are downloaded."""
        return self.folder or hub.snapshot_folder(self.name, self.identity)

    def _headers_in(self, name: str) -> dict[str, Header]:
        if self.folder or (self.local_folder / name).exists():
            return _read_header(self.local_folder / name)
        from huggingface_hub import parse_safetensors_file_metadata

        tensors = parse_safetensors_file_metadata(self.name, name, revision=self.identity).tensors
        return {key: Header(tensor.shape, tensor.dtype) for key, tensor in tensors.items()}

    def _weight_files(self, stem: str) -> list[str]:
        files, whole = hub.weights_in(self.local_folder), f"{stem}.safetensors"
        if whole not in files and (index := self.read_json(f"{whole}.index.json")):
            return [str(Path(stem).with_name(name)) for name in set(index["weight_map"].values())]
        if not self.folder and not {whole, f"{stem}.fp16.safetensors"} & set(files):
            files = hub.list_files(self.name, self.identity)
        halves = fnmatch.filter(files, f"{stem}*.fp16*.safetensors")
        return halves if halves and whole not in files else [whole]


def _read_header(path: Path) -> dict[str, Header]:
    with safe_open(path, "numpy") as file:
        slices = {key: file.get_slice(key) for key in file.keys()}  # noqa: SIM118
        return {key: Header(part.get_shape(), part.get_dtype()) for key, part in slices.items()}


def is_hub_id(name: str) -> bool:
    return not is_remote(name) and not Path(name).is_absolute()


def find_model(
    name: str,
    revision: str | None,
    scratch: Path,
    cache: Path,
    known: str | None = None,
    on_bytes: OnBytes = ignore,
    guard: Guard | None = None,
) -> BaseModel:
    """Downloads are kept in `cache`. `known` is the identity that a stored job expects."""
    if is_hub_id(name) and (parts := hub.split_file(name)):
        return BaseModel(name, hub.find_file_commit(*parts), None)
    if is_hub_id(name):
        ready = hub.ready_snapshot(name, revision)
        return BaseModel(name, ready.name if ready else hub.find_commit(name, revision), ready)
    if known and (cache / known).is_dir():
        file = cache / known / _ALONE
        return BaseModel(unsigned(name), known, cache / known, file if file.exists() else None)

    source = fetch_source(name, scratch, on_bytes, guard)
    if is_file := source.is_file():
        tensor_names(source, unsigned(name))
        folder, identity = source.parent, digest(_sampled_hash(source))
        if not source.is_relative_to(scratch):
            return BaseModel(name, identity, folder, source)
        source.rename(folder / _ALONE)
    elif roots := [path.parent for path in list_files(source) if path.name in ROOT_FILES]:
        folder = min(roots, key=lambda path: len(path.parts))
        files = [path for path in list_files(folder) if path.suffix in _MODEL_FILES and path.is_file()]
        identity = digest({str(path.relative_to(folder)): _sampled_hash(path) for path in files})
    else:
        raise JobError("model_invalid", f"{unsigned(name)} has neither {' nor '.join(ROOT_FILES)}")
    if folder.is_relative_to(scratch):
        cache.mkdir(parents=True, exist_ok=True)
        try:
            folder.rename(cache / identity)
        except OSError:
            if not (cache / identity).is_dir():
                raise
        shutil.rmtree(scratch, ignore_errors=True)
        folder = cache / identity
    return BaseModel(unsigned(name), identity, folder, folder / _ALONE if is_file else None)


def _sampled_hash(path: Path) -> list[object]:
    """Hashes a small file whole and 4 MB spread over a large one: reading gigabytes would delay every start."""
    size, content = path.stat().st_size, hashlib.sha256()
    with path.open("rb") as file:
        for offset in range(0, size, max(size // _BLOCKS, _BLOCK_BYTES)):
            file.seek(offset)
            content.update(file.read(_BLOCK_BYTES))
    return [size, content.hexdigest()]
