"""Names all that decides a base's weights as they are loaded and quantised."""

from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import torch

from trainer.files import ASSISTANT, digest, sha256_file
from trainer.host.cpu import cpu_name
from trainer.models.base import Family

_LIBRARIES = ("torch", "transformers", "diffusers", "bitsandbytes")
_READING_CODE = ("adapters", "compat", "models", "sources")  # our packages that have a part in it


def base_key(family: Family) -> str:
    """A file counts as the same while its place, size and times of change are."""
    places = {"": family.folder, **family.weights}
    places.pop(ASSISTANT, None)  # it is never merged, and each job reads its own
    files = {name: [_state_of(file) for file in _files_in(place)] for name, place in places.items()}
    kind = f"{type(family).__module__}.{type(family).__name__}"
    return digest([kind, files, str(family.dtype), str(family.device), family.edition, family.train.quantize])


def folder_key(folder: Path) -> str:
    """Of every file, since a tokenizer also reads templates and vocabularies."""
    return digest([_state_of(file) for file in _all_files_in(folder)])


def disk_key(key: str, device: torch.device) -> str:
    """Files outlast a process, so the software and the hardware count too."""
    root = Path(__file__).parents[2]
    code = [sha256_file(file) for package in _READING_CODE for file in sorted((root / package).rglob("*.py"))]
    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else cpu_name()
    return digest([key, code, hardware, [_version(library) for library in _LIBRARIES]])[:32]


def stored_bytes(family: Family, component: str) -> int:
    """At least what the component's files take."""
    place = family.weights.get(component, family.folder)
    return sum(file.stat().st_size for file in _files_in(place / component if (place / component).is_dir() else place))


def _files_in(place: Path) -> list[Path]:
    if place.is_file():
        return [place]
    return [file for file in _all_files_in(place) if file.suffix in (".json", ".safetensors")]


def _all_files_in(folder: Path) -> list[Path]:
    return sorted(filter(Path.is_file, [*folder.glob("*"), *folder.glob("*/*")]))


def _state_of(file: Path) -> list[object]:
    state = file.stat()
    return [str(file), state.st_size, state.st_mtime_ns, state.st_ctime_ns]


def _version(library: str) -> str | None:
    try:
        return version(library)
    except PackageNotFoundError:
        return None
