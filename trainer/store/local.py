"""A folder as a store: write a temporary file, sync it, move it into place, sync the folder."""

import errno
import io
import os
import secrets
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import psutil

from trainer.errors import JobError, is_disk_full
from trainer.files import BLOCK_BYTES, PARTIAL, OnBytes, Openable, copy_stream, ignore
from trainer.store.base import Blob, Entry, NoConditionalWrites, NotFound, Store
from trainer.store.transfer import saving

_MISUSE = (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOTDIR, errno.EEXIST, errno.ENAMETOOLONG)
_NO_HARD_LINKS = (errno.EPERM, errno.EOPNOTSUPP, errno.ENOSYS)
_TEMPORARY = f"{PARTIAL}files/"
_ABANDONED_SECONDS = 24 * 3600


class LocalStore(Store):
    """Each key is a file under one folder."""

    is_shared = False

    def __init__(self, root: Path) -> None:
        self.root, self.location = root, str(root)

    def read(self, key: str) -> Blob:
        with self._open(key) as file, self._faults():
            return Blob(file.read(), time.time() - os.fstat(file.fileno()).st_mtime)

    def read_part(self, key: str, start: int, count: int) -> bytes:
        with self._open(key) as file, self._faults():
            file.seek(start)
            return file.read(count)

    def put(self, key: str, data: bytes) -> None:
        self._write(key, io.BytesIO(data))

    def create(self, key: str, data: bytes) -> bool:
        return self._write(key, io.BytesIO(data), replace=False)

    def download(self, key: str, path: Path, on_bytes: OnBytes = ignore) -> None:
        with self._open(key) as source, saving(path) as partial, partial.open("wb") as target:
            while block := self._read_block(source):
                target.write(block)
                on_bytes(len(block))

    def upload(self, key: str, source: Openable, on_bytes: OnBytes = ignore) -> None:
        with source.open("rb") as file:
            self._write(key, file, on_bytes)

    def list(self, prefix: str) -> Sequence[Entry]:
        folder, slash, start = prefix.rpartition("/")
        with self._faults():
            return sorted(self._walk(folder + slash, start))

    def folders(self, prefix: str) -> Sequence[str]:
        with self._faults():
            return sorted(child.name for child in self._children(prefix) if child.is_dir())

    def delete(self, key: str) -> None:
        path = self._path(key)
        with self._faults():
            path.unlink(missing_ok=True)
        with suppress(OSError):  # stops at the first folder that still holds something
            for folder in Path(key).parents[:-2]:
                (self.root / folder).rmdir()

    def probe(self) -> None:
        super().probe()
        for child in self._children(_TEMPORARY):  # left by writers that were killed
            with suppress(OSError):  # it is another user's, or another probe has just removed it
                if time.time() - child.stat().st_mtime > _ABANDONED_SECONDS:
                    Path(child).unlink()

    def _path(self, key: str) -> Path:
        if key.startswith("/") or ".." in key.split("/"):
            raise ValueError(f"{key!r} is not a store key")
        return self.root / key

    def _open(self, key: str) -> BinaryIO:
        with self._faults():
            try:
                return self._path(key).open("rb")
            except (FileNotFoundError, IsADirectoryError):
                raise NotFound(key) from None

    def _read_block(self, file: BinaryIO) -> bytes:
        with self._faults():
            return file.read(BLOCK_BYTES)

    def _children(self, folder: str) -> Sequence[os.DirEntry[str]]:
        try:
            return tuple(os.scandir(self._path(folder)))
        except FileNotFoundError:
            return ()

    def _walk(self, folder: str, start: str = "") -> Iterator[Entry]:
        for child in self._children(folder):
            if not child.name.startswith(start) or child.name.startswith(PARTIAL):
                continue
            if child.is_dir():
                yield from self._walk(f"{folder}{child.name}/")
                continue
            with suppress(FileNotFoundError):  # deleted since the scan
                stat = child.stat()
                yield Entry(folder + child.name, stat.st_size, stat.st_mtime)

    def _write(self, key: str, source: BinaryIO, on_bytes: OnBytes = ignore, replace: bool = True) -> bool:
        path, partial = self._path(key), self.root / _TEMPORARY / secrets.token_hex(8)
        with self._faults():
            _make_folder(partial.parent)
            try:
                with partial.open("wb") as target:
                    if "private" in key.split("/"):
                        partial.chmod(0o600)
                    copy_stream(source, target, on_bytes)
                    target.flush()
                    os.fsync(target.fileno())
                while True:
                    try:
                        _make_folder(path.parent)
                        placed = _place(partial, path, replace)
                        _sync(path.parent)
                        return placed
                    except FileNotFoundError:
                        if not partial.exists():  # otherwise a delete removed the empty folder in between
                            raise
            finally:
                partial.unlink(missing_ok=True)

    @contextmanager
    def _faults(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            code = "store_invalid" if error.errno in _MISUSE else "store_unavailable"
            raise JobError("store_full" if is_disk_full(error) else code, f"Store {self.root}: {error}") from error


def outlives_container(folder: str, mounts: Mapping[str, str] | None = None) -> bool:
    """Whether it lies on a volume: a mount other than the root, and not one in memory. `mounts` gives their types."""
    mounts = mounts or {mount.mountpoint: mount.fstype for mount in psutil.disk_partitions(all=True)}
    path = Path(folder).resolve()
    nearest = next((str(parent) for parent in (path, *path.parents) if str(parent) in mounts), "/")
    return nearest != "/" and mounts[nearest] not in ("tmpfs", "ramfs", "overlay")


def _place(partial: Path, path: Path, replace: bool) -> bool:
    if replace:
        partial.replace(path)
        return True
    try:
        path.hardlink_to(partial)
    except FileExistsError:
        return False
    except OSError as error:
        if error.errno in _NO_HARD_LINKS:
            raise NoConditionalWrites from error
        raise
    return True


def _make_folder(folder: Path) -> None:
    if not folder.is_dir():
        _make_folder(folder.parent)
        folder.mkdir(exist_ok=True)
        _sync(folder.parent)


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.EOPNOTSUPP):  # network volumes that cannot sync a folder
            raise
    finally:
        os.close(descriptor)
