"""Small helpers for local files and content hashes."""

import hashlib
import json
import mmap
import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, Literal, Protocol

PARTIAL = ".partial-"
BLOCK_BYTES = 1 << 18
CARD, CARD_MARK = "README.md", "This adapter was trained with train-lora."
ASSISTANT = "assistant_adapter"  # the name under which it reaches the worker, as the weights of a component do
DIFFUSERS_CONFIG_KEY = "lora_adapter_metadata"  # in the header of an adapter for diffusers
NEW_TOKENS_KEY = "train_lora_new_tokens"  # in the header of an adapter that has some

OnBytes = Callable[[int], None]


class Openable(Protocol):
    """A path, or content that is put together as it is read. Each opening has a position of its own, and can seek."""

    def open(self, mode: Literal["rb"], /) -> BinaryIO: ...


def ignore(*_: object) -> None:
    """The callback of a caller that does not care."""


def sha256_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def digest(value: Any) -> str:
    """A hash of a JSON value that does not depend on key order."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def copy_stream(source: Any, target: BinaryIO, on_bytes: OnBytes = ignore) -> None:
    while block := source.read(BLOCK_BYTES):
        target.write(block)
        on_bytes(len(block))


def free_stretch(path: Path, start: int, end: int) -> None:
    """Gives the disk back the whole pages within a stretch that is done with. Some file systems keep them."""
    start, end = start + -start % mmap.PAGESIZE, end - end % mmap.PAGESIZE
    if start < end and hasattr(mmap, "MADV_REMOVE"):
        with suppress(OSError), path.open("r+b") as file, mmap.mmap(file.fileno(), end - start, offset=start) as pages:
            pages.madvise(mmap.MADV_REMOVE)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path that becomes `path` on success and disappears on failure."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(PARTIAL + secrets.token_hex(8))
    try:
        yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
