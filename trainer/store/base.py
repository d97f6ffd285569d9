"""What every store does. tests/contract/test_stores.py holds each to it."""

import builtins
import math
import secrets
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from trainer.errors import JobError
from trainer.files import OnBytes, Openable, ignore
from trainer.store.transfer import Transfer


class NotFound(Exception):
    """The store has no such key."""


class NoConditionalWrites(Exception):
    """The store refuses put-if-absent."""


class Entry(NamedTuple):
    """A key in a listing."""

    key: str
    size: int
    modified: float  # on the store's clock


class Blob(NamedTuple):
    """The content of a key."""

    data: bytes
    age: float  # seconds since it was written, by the store's clock; S3 rounds to a second


class Store(ABC):
    """Writes are atomic and durable on return. Faults are `JobError`s with a `store_*` code."""

    location: str
    is_shared = True  # whether other machines can be expected to reach it
    conditional = True  # whether `create` can be trusted; `probe` finds out

    @abstractmethod
    def read(self, key: str) -> Blob: ...

    @abstractmethod
    def put(self, key: str, data: bytes) -> None: ...

    @abstractmethod
    def create(self, key: str, data: bytes) -> bool:
        """Put if absent. False may also mean that a retried request met its own first write."""

    @abstractmethod
    def download(self, key: str, path: Path, on_bytes: OnBytes = ignore) -> None:
        """`path` appears once it is whole. `Transfer` says what `on_bytes` hears, here and in `upload`."""

    @abstractmethod
    def upload(self, key: str, source: Openable, on_bytes: OnBytes = ignore) -> None: ...

    @abstractmethod
    def list(self, prefix: str) -> Sequence[Entry]:
        """Every key that starts with `prefix`, in key order."""

    @abstractmethod
    def folders(self, prefix: str) -> Sequence[str]:
        """The names one level below `prefix`, which ends in a slash."""

    @abstractmethod
    def delete(self, key: str) -> None:
        """Deleting a missing key is no error."""

    def sweep(self, prefix: str, before: float = math.inf) -> builtins.list[str]:
        """Removes the old versions and unfinished uploads under `prefix` that date from `before` this Unix time.

        An upload that is under way there has to start over. Returns a warning for each kind that it may not remove.
        """
        return []

    def resuming_download(self, key: str, path: Path, transfer: Transfer) -> None:
        """`download` with retries. A store that can continue in mid-file overrides this."""
        transfer.retry_whole(lambda: self.download(key, path, transfer.count))

    def resuming_upload(self, key: str, source: Openable, transfer: Transfer) -> None:
        """`upload` with retries. A store that can continue in mid-file overrides this."""
        transfer.retry_whole(lambda: self.upload(key, source, transfer.count))

    def scan(self, prefix: str, after: str = "") -> Iterator[str]:
        """The keys of `list` that sort behind `after`. A store that lists in pages reads only those that are used."""
        return (entry.key for entry in self.list(prefix) if entry.key > after)

    def read_part(self, key: str, start: int, count: int) -> bytes:
        """Up to `count` bytes from `start`, which lies within the content. A store of large files overrides this."""
        return self.get(key)[start : start + count]

    def get(self, key: str) -> bytes:
        return self.read(key).data

    def find(self, key: str) -> bytes | None:
        try:
            return self.get(key)
        except NotFound:
            return None

    def uri(self, key: str) -> str:
        return f"{self.location}/{key}"

    def link(self, key: str, seconds: int) -> str | None:
        """A URL that needs no credentials, where the store can make one."""
        return None

    def probe(self) -> None:
        """Prove that the store can be written, read and listed, and learn whether put-if-absent works."""
        key = f"probes/{secrets.token_hex(8)}"
        self.put(key, b"first")
        if self.find(key) != b"first" or not self.list(key):
            raise JobError("store_invalid", f"{self.location} did not return what was just written to it")
        try:
            self.conditional = not self.create(key, b"second")
        except NoConditionalWrites:
            self.conditional = False
        with suppress(JobError):  # a store that forbids deletes still works; pruning warns about it
            self.delete(key)
