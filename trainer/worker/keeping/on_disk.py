"""Quantised layers on the local disk, one file each, so that a worker killed half-way has not worked in vain."""

import logging
import os
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from trainer.errors import describe
from trainer.files import digest, replacing
from trainer.host.quantised_cache import cache_folder, room_for, size_limit
from trainer.threads import spawn
from trainer.worker.keeping.kept import Name
from trainer.worker.keeping.outlines import checksum

ROOM_AT_ONCE = 256 << 20  # adding up the cache for each of a thousand layers would take longer than writing them

log = logging.getLogger(__name__)


class QuantisedFiles:
    """Those of one model. A file that is missing or damaged, or cannot be written, costs only time."""

    def __init__(self, key: str) -> None:
        """`key` covers all that decides the values."""
        self._folder, self._is_on = cache_folder() / key, size_limit() > 0
        self._writing: Future[None] | None = None
        self._may_write, self._room = self._is_on, 0
        with suppress(OSError):  # it is not there yet
            os.utime(self._folder)

    def read(self, name: Name) -> dict[str, Tensor] | None:
        if not self._is_on:
            return None
        try:
            with safe_open(self._path(name), "pt", backend="pread") as file:
                parts, metadata = {part: file.get_tensor(part) for part in file.keys()}, file.metadata()  # noqa: SIM118
        except (OSError, SafetensorError):
            return None
        return parts if metadata == _seal(name, parts) else None

    def write(self, name: Name, parts: dict[str, Tensor]) -> None:
        """It returns while the file is being written."""
        self.finish()
        if self._may_write:
            on_host = {part: tensor.detach().cpu().contiguous() for part, tensor in parts.items()}
            metadata = _seal(name, parts)
            self._writing = spawn(lambda: self._write(self._path(name), on_host, metadata))

    def finish(self) -> None:
        if writing := self._writing:
            self._writing = None
            writing.result()

    def _write(self, path: Path, parts: dict[str, Tensor], metadata: dict[str, str]) -> None:
        size = sum(tensor.nbytes for tensor in parts.values())
        try:
            if size > self._room:
                fitting = (room for room in (max(size, ROOM_AT_ONCE), size) if room_for(self._folder, room))
                self._room = next(fitting, 0)
            self._may_write = size <= self._room
            if self._may_write:
                self._room -= size
                with replacing(path) as partial:
                    save_file(parts, partial, metadata)
        except (OSError, SafetensorError) as error:
            self._may_write = False
            log.warning("No more quantised weights are cached: %s", describe(error))

    def _path(self, name: Name) -> Path:
        return self._folder / f"{digest(name)[:32]}.safetensors"


def _seal(name: Name, parts: dict[str, Tensor]) -> dict[str, str]:
    found = {part: [str(tensor.dtype), tensor.shape, checksum(tensor)] for part, tensor in parts.items()}
    return {"seal": digest([name, found])}
