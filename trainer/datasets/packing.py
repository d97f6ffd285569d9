"""A folder read as a tar file that is never written, so that storing a dataset takes no room for a second copy."""

import io
import os
import tarfile
from bisect import bisect_right
from itertools import accumulate
from pathlib import Path
from tarfile import BLOCKSIZE
from typing import Any, BinaryIO, Literal

_END_BYTES = 2 * BLOCKSIZE


class FolderAsTar:
    """The files must stay as they are while it is read, and each one's path must fit a plain header: 100 bytes."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._names = sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())
        self._sizes = [(folder / name).stat().st_size for name in self._names]
        self._starts = [0, *accumulate(BLOCKSIZE + size + -size % BLOCKSIZE for size in self._sizes)]
        self.size = self._starts[-1] + _END_BYTES

    def open(self, mode: Literal["rb"]) -> BinaryIO:
        return io.BufferedReader(_Reader(self))

    def read_at(self, position: int, most: int) -> bytes:
        """Stops at the end of the header, the content or the padding in which it begins."""
        index = bisect_right(self._starts, position) - 1
        if index == len(self._names):
            return bytes(max(0, min(most, self.size - position)))
        member, offset = tarfile.TarInfo(self._names[index]), position - self._starts[index]
        member.size = self._sizes[index]
        if offset < BLOCKSIZE:
            header = member.tobuf(tarfile.GNU_FORMAT)  # the format that has no limit on a file's size
            assert len(header) == BLOCKSIZE
            return header[offset : offset + most]
        if (left := BLOCKSIZE + member.size - offset) <= 0:
            return bytes(min(most, self._starts[index + 1] - position))
        with (self._folder / member.name).open("rb") as file:
            if not (content := os.pread(file.fileno(), min(most, left), offset - BLOCKSIZE)):
                raise OSError(f"{file.name} was cut short while it was being stored")
            return content


class _Reader(io.RawIOBase):
    """One reader's position in the tar. An upload has several at once."""

    def __init__(self, tar: FolderAsTar) -> None:
        self._tar, self._position = tar, 0

    def readinto(self, buffer: Any) -> int:
        block = self._tar.read_at(self._position, len(buffer))
        buffer[: len(block)] = block
        self._position += len(block)
        return len(block)

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._tar.size}[whence]
        return self._position

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True
