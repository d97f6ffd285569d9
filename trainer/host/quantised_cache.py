"""The room that quantised weights take on this machine's disk. They give way to whatever else a job must write."""

import shutil
from contextlib import suppress
from pathlib import Path

from trainer.host.scratch import workdir
from trainer.host.settings import number_from_environment

GB = 10**9
DEFAULT_GB = 64
RESERVE = 20 * GB  # that the cache leaves free, for datasets and checkpoints
LEAST_FREE = 5 * GB  # beyond what a job is known to need; with less, the cache is given up


def cache_folder() -> Path:
    """It has a folder for each model, last changed when that was last used."""
    return workdir() / "quantised"


def size_limit() -> float:
    return number_from_environment("TRAIN_LORA_QUANTISED_GB", DEFAULT_GB) * GB


def room_for(model: Path, size: int) -> bool:
    """Whether this many more bytes may be written for a model. Others are removed for it, the longest unused first."""
    cache_folder().mkdir(parents=True, exist_ok=True)
    others, limit = [folder for folder in _models() if folder != model], size_limit()
    while _bytes_in([model, *others]) + size > limit or shutil.disk_usage(cache_folder()).free < size + RESERVE:
        if not others:
            return False
        shutil.rmtree(others.pop(0), ignore_errors=True)
    return True


def give_way(folder: Path, size: float) -> None:
    """Removes models until there is room for this many bytes in a folder, if that is on the same disk."""
    for model in _models():
        with suppress(FileNotFoundError):  # another process has removed it
            if model.stat().st_dev == folder.stat().st_dev and shutil.disk_usage(folder).free < size + LEAST_FREE:
                shutil.rmtree(model, ignore_errors=True)


def _models() -> list[Path]:
    used = {}
    for model in cache_folder().glob("*"):
        with suppress(FileNotFoundError):
            used[model] = model.stat().st_mtime
    return sorted(used, key=used.__getitem__)


def _bytes_in(models: list[Path]) -> int:
    total = 0
    for file in (file for model in models for file in model.glob("*")):
        with suppress(FileNotFoundError):
            total += file.stat().st_size
    return total
