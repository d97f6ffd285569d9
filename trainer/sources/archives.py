"""Unpacks zip and tar files, inside their folder and within limits."""

import io
import lzma
import mmap
import re
import stat
import struct
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path, PureWindowsPath
from typing import IO, Any, NamedTuple, Self

from trainer.contracts.editions import EDITION, FIRST_EDITION
from trainer.errors import JobError, is_disk_full
from trainer.files import OnBytes, copy_stream, free_stretch, ignore

MAX_FILES = 500_000
MAX_BYTES = 200 << 30
MAX_DEPTH = 32
MAX_RATIO = 200  # unpacked to packed size; text reaches about 20 and photos 1
RATIO_APPLIES_FROM = 64 << 20
MAX_HEADER_BYTES = 1 << 20  # of one file in a tar: its name, attributes and map of holes
MAX_DIRECTORY_BYTES = 256 << 20  # of a zip's list of its files

_USUAL_HEADER_BYTES = 4096  # what is beyond counts as unpacked data
_MAX_GLOBAL_ATTRIBUTES = 100
_UTF8_FLAG, _UNICODE_PATH = 0x800, 0x7075
_SUFFIXES = (".zip", ".tar", ".tgz", ".tar.gz", ".tar.bz2", ".tar.xz")
_NEVER = (".xlsx", ".ods", ".ckpt", ".pt", ".pth", ".safetensors", ".parquet", ".jsonl", ".json", ".csv", ".tsv")
_DAMAGE = (
    zipfile.BadZipFile,
    tarfile.TarError,
    zlib.error,
    lzma.LZMAError,
    EOFError,
    OSError,
    RuntimeError,
    ValueError,
)

_DoneWith = Callable[[int, int], None]  # hears of each stretch of the archive that will not be read again


class _Member(NamedTuple):
    """One entry of an archive."""

    name: str
    size: int  # both libraries stop reading a member at its declared size
    stream: IO[bytes] | None  # None for a folder


class _PastLimit(Exception):
    """Its text completes a sentence that starts with the archive's name."""


def is_archive(path: Path) -> bool:
    """By content too, because download links often have no extension. Workbooks and pickles only look like zips."""
    name = path.name.lower()
    if name.endswith(_NEVER):
        return False
    return name.endswith(_SUFFIXES) or zipfile.is_zipfile(path) or _is_tar(path)


def archive_name(path: Path) -> str:
    """Without the suffix. It counts as a folder's name would: `10_sks dog.zip`."""
    suffix = next((suffix for suffix in _SUFFIXES if path.name.lower().endswith(suffix)), "")
    return path.name[: len(path.name) - len(suffix)].strip(".") or "archive"


def unpack(
    archive: Path,
    folder: Path,
    on_bytes: OnBytes = ignore,
    max_bytes: int = MAX_BYTES,
    warn: Callable[[str], None] = ignore,
    edition: int = EDITION,
    consume: bool = False,
) -> Path:
    """With `consume`, the archive is removed, and gives up its room on the disk as its files take theirs."""
    done_with: _DoneWith = partial(free_stretch, archive) if consume else ignore
    allowed = min(max_bytes, max(RATIO_APPLIES_FROM, archive.stat().st_size * MAX_RATIO))
    folder.mkdir(parents=True, exist_ok=True)
    total = 0
    try:
        is_zip = zipfile.is_zipfile(archive)
        members = _zip_members(archive, done_with, warn, edition) if is_zip else _tar_members(archive, done_with)
        for count, (name, size, stream) in enumerate(members, 1):
            total += size
            if count > MAX_FILES or total > allowed:
                limit = f"{MAX_FILES} files, {max_bytes / 2**30:.3g} GB, or {MAX_RATIO} times its own size"
                raise _PastLimit(f"expands past the limit of {limit}")
            target = safe_target(folder, name, archive.name)
            if stream is not None:
                target.parent.mkdir(parents=True, exist_ok=True)
                with target.open("wb") as file:
                    copy_stream(stream, file, on_bytes)
    except _PastLimit as error:
        raise JobError("data_invalid", f"{archive.name} {error}") from None
    except MemoryError:  # LZMA reserves a dictionary of whatever size the file asks for
        raise JobError("data_invalid", f"{archive.name} needs more memory to unpack than there is") from None
    except _DAMAGE as error:
        if is_disk_full(error):
            raise
        reason = str(error).splitlines()[0][:300] if str(error) else type(error).__name__
        raise JobError("data_invalid", f"{archive.name} is not a whole, unencrypted zip or tar: {reason}") from None
    if consume:
        archive.unlink()
    return folder


def safe_target(folder: Path, name: str, origin: str) -> Path:
    path = PureWindowsPath(name)  # splits at both kinds of slash, and knows drive letters
    if path.root or ".." in path.parts or len(path.parts) > MAX_DEPTH:
        message = f"{origin} holds {name[:300]!r}, which points outside it or is nested too deep"
        raise JobError("data_invalid", message)
    return folder.joinpath(*path.parts)


class _ZipSource(io.BufferedReader):
    """The file under `zipfile`, which reads the directory whole, and expands all of each block that it reads."""

    in_directory = True
    most_at_once: int | None = None

    def read(self, size: int | None = -1, /) -> bytes:
        if not self.in_directory:
            return super().read(min(size, self.most_at_once) if size and self.most_at_once else size)
        if size and size > MAX_DIRECTORY_BYTES:
            raise _PastLimit(f"has a list of files past the limit of {MAX_DIRECTORY_BYTES >> 20} MB")
        data = super().read(size)
        if data.count(b"PK\1\2") > MAX_FILES:  # each entry starts so
            raise _PastLimit(f"is past the limit of {MAX_FILES} files")
        return data


def _zip_members(archive: Path, done_with: _DoneWith, warn: Callable[[str], None], edition: int) -> Iterator[_Member]:
    doubtful = []
    with _ZipSource(io.FileIO(archive)) as source, zipfile.ZipFile(source) as file:
        source.in_directory = False
        for member in file.infolist():
            if stat.S_ISLNK(member.external_attr >> 16):
                raise _link_error(archive, member.filename)
            if member.filename.endswith(("/", "\\")):
                continue
            source.most_at_once = None
            with file.open(member) as stream:
                if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                    source.most_at_once = 128  # of bzip2, this much can expand to 200 MB
                name = member.filename if edition == FIRST_EDITION else _unicode_name(member)
                if name is None:
                    doubtful.append(member.filename)
                yield _Member(name or member.filename, member.file_size, stream)
            done_with(member.header_offset, member.header_offset + member.compress_size)
    if doubtful:
        warn(
            f"{archive.name} does not say how {len(doubtful)} of its names are encoded, so they are read as in "
            f"{doubtful[0][:200]!r}. If that is wrong, pack it again with names in UTF-8."
        )


def _unicode_name(member: zipfile.ZipInfo) -> str | None:
    """macOS and `zip` write UTF-8 without the flag that says so. Windows' packers add it in an extra field."""
    if member.flag_bits & _UTF8_FLAG or member.filename.isascii():
        return member.filename
    stored = member.filename.encode("cp437")  # as `zipfile` decoded it
    extra = member.extra
    while len(extra) >= 4:
        kind, size = struct.unpack("<HH", extra[:4])
        if kind == _UNICODE_PATH and extra[5:9] == struct.pack("<I", zlib.crc32(stored)):
            stored = extra[9 : 4 + size]
        extra = extra[4 + size :]
    try:
        return stored.decode()
    except UnicodeDecodeError:
        return None


class _HeaderSource:
    """The stream under `tarfile` while it reads the headers of one member, which it would take at any size."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream, self._left, self.tell = stream, MAX_HEADER_BYTES, stream.tell

    def read(self, size: int) -> bytes:
        if not 0 <= size <= self._left:
            raise _PastLimit(f"has a file whose name and attributes are past the limit of {MAX_HEADER_BYTES >> 20} MB")
        self._left -= size
        data = self._stream.read(size)
        if size > tarfile.BLOCKSIZE and re.search(rb"(?<!\d)\d{300}", data):  # these cost `tarfile` quadratic time
            raise _PastLimit("has an attribute with a number of 300 digits or more")
        return data


class _BoundedTarInfo(tarfile.TarInfo):
    """A member whose headers are read through `_HeaderSource`."""

    @classmethod
    def fromtarfile(cls, tar: Any) -> Self:
        stream = tar.fileobj
        if not isinstance(stream, _HeaderSource):  # a header that extends the next one calls this again
            tar.fileobj = _HeaderSource(stream)
        try:
            return super().fromtarfile(tar)
        finally:
            tar.fileobj = stream


def _is_tar(path: Path) -> bool:
    try:
        with tarfile.open(path, tarinfo=_BoundedTarInfo):
            return True
    except (_PastLimit, MemoryError):  # `unpack` says what is wrong with it
        return True
    except _DAMAGE:
        return False


def _tar_members(archive: Path, done_with: _DoneWith) -> Iterator[_Member]:
    with archive.open("rb") as source, tarfile.open(fileobj=source, tarinfo=_BoundedTarInfo) as file:
        header_start = freed = 0
        while member := file.next():
            file.members.clear()  # type: ignore[attr-defined]  # or it keeps every member's attributes
            if len(file.pax_headers) > _MAX_GLOBAL_ATTRIBUTES:
                raise _PastLimit(f"is past the limit of {_MAX_GLOBAL_ATTRIBUTES} global attributes")
            if not (member.isfile() or member.isdir()):
                raise _link_error(archive, member.name)
            # The space that it takes in the tar: a sparse file takes less than its size, and a long header more.
            space, header_start = file.offset - header_start, file.offset
            if member.size < 0 or space <= 0:
                raise tarfile.ReadError("a file has a negative size")
            yield _Member(member.name, max(member.size, space - _USUAL_HEADER_BYTES), file.extractfile(member))
            done_with(freed, source.tell())
            freed = source.tell() - source.tell() % mmap.PAGESIZE


def _link_error(archive: Path, name: str) -> JobError:
    return JobError("data_invalid", f"{archive.name} holds {name[:300]!r}, a link or device. Pack the file itself.")
