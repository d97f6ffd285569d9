"""Rides out a store outage of bounded length."""

import builtins
import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

from trainer.clock import SYSTEM, Clock
from trainer.files import OnBytes, Openable, ignore
from trainer.store.base import Blob, Entry, Store
from trainer.store.transfer import Transfer

T = TypeVar("T")


class RetryingStore(Store):
    """Repeats each request until it has been failing for `seconds`. A file that moves again restarts that time."""

    def __init__(self, inner: Store, seconds: float, clock: Clock = SYSTEM) -> None:
        self.inner, self.seconds, self._clock = inner, seconds, clock
        self.location, self.is_shared = inner.location, inner.is_shared

    def read(self, key: str) -> Blob:
        return self._retry(lambda: self.inner.read(key))

    def read_part(self, key: str, start: int, count: int) -> bytes:
        return self._retry(lambda: self.inner.read_part(key, start, count))

    def put(self, key: str, data: bytes) -> None:
        self._retry(lambda: self.inner.put(key, data))

    def create(self, key: str, data: bytes) -> bool:
        return self._retry(lambda: self.inner.create(key, data))

    def download(self, key: str, path: Path, on_bytes: OnBytes = ignore) -> None:
        self.inner.resuming_download(key, path, Transfer(on_bytes, self.seconds, self._clock))

    def upload(self, key: str, source: Openable, on_bytes: OnBytes = ignore) -> None:
        self.inner.resuming_upload(key, source, Transfer(on_bytes, self.seconds, self._clock))

    def list(self, prefix: str) -> Sequence[Entry]:
        return self._retry(lambda: self.inner.list(prefix))

    def scan(self, prefix: str, after: str = "") -> Iterator[str]:
        keys: Iterator[str] | None = None

        def next_key() -> str | None:
            nonlocal keys
            current, keys = keys or self.inner.scan(prefix, after), None  # one that fails is begun again at `after`
            key, keys = next(current, None), current
            return key

        while key := self._retry(next_key):
            after = key
            yield key

    def folders(self, prefix: str) -> Sequence[str]:
        return self._retry(lambda: self.inner.folders(prefix))

    def delete(self, key: str) -> None:
        self._retry(lambda: self.inner.delete(key))

    def sweep(self, prefix: str, before: float = math.inf) -> builtins.list[str]:
        return self._retry(lambda: self.inner.sweep(prefix, before))

    def link(self, key: str, seconds: int) -> str | None:
        return self._retry(lambda: self.inner.link(key, seconds))

    def probe(self) -> None:
        self._retry(self.inner.probe)
        self.conditional = self.inner.conditional

    def _retry(self, request: Callable[[], T]) -> T:
        return Transfer(ignore, self.seconds, self._clock).retry(request, since=self._clock.now())
