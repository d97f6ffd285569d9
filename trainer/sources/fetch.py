"""Brings a local, `s3://` or `http(s)://` source onto this machine, unpacked."""

from collections.abc import Callable
from pathlib import Path, PurePosixPath
from urllib.parse import unquote, urlsplit

from trainer.contracts.editions import EDITION, FIRST_EDITION
from trainer.errors import JobError
from trainer.files import OnBytes, ignore
from trainer.recipe.paths import is_remote
from trainer.redact import is_http
from trainer.sources.archives import MAX_BYTES, MAX_FILES, archive_name, is_archive, safe_target, unpack
from trainer.sources.guard import Guard, http_client
from trainer.sources.web import WebDownload, check_size
from trainer.store import is_bucket, open_store
from trainer.store.base import NotFound
from trainer.store.retrying import RetryingStore
from trainer.store.transfer import Transfer, saving

TIMEOUT_SECONDS = 20
FIRST_CONTACT_SECONDS = 3
OUTAGE_SECONDS = 120  # once there is something to lose


def fetch_source(
    location: str,
    folder: Path,
    on_bytes: OnBytes = ignore,
    guard: Guard | None = None,
    warn: Callable[[str], None] = ignore,
    edition: int = EDITION,
) -> Path:
    """The source as a file or a folder. A local one that needs no unpacking is used where it is."""
    limit = guard.max_bytes if guard else MAX_BYTES
    if is_http(location):
        path = _download(location, folder / "download", on_bytes, guard, limit)
    elif is_bucket(location):
        path = _copy_from_bucket(location, folder / "download", on_bytes, limit)
    elif is_remote(location):
        known = "a path, s3:// or http(s)://, and data may be hf://datasets/owner/name"
        raise JobError("recipe_invalid", f"A source is {known}; not {location.split(':')[0]}://")
    elif not (path := Path(location)).exists():
        raise JobError("source_missing", f"{location} does not exist")
    if path.is_file() and is_archive(path):
        name = (path.name.partition(".")[0] or "archive") if edition == FIRST_EDITION else archive_name(path)
        target = folder / "unpacked" / name
        return unpack(path, target, lambda _: on_bytes(0), limit, warn, edition, consume=is_remote(location))
    return path


def _download(url: str, folder: Path, on_bytes: OnBytes, guard: Guard | None, limit: int) -> Path:
    transfer = Transfer(on_bytes, FIRST_CONTACT_SECONDS, once_moving=OUTAGE_SECONDS)
    with (
        http_client(guard, follow_redirects=True, timeout=TIMEOUT_SECONDS) as client,
        saving(path := folder / _file_name(url)) as temporary,
    ):
        transfer.restarting(lambda fresh: WebDownload(client, url, temporary, limit, fresh).run(), "source_unavailable")
    return path


def _file_name(url: str) -> str:
    name = PurePosixPath(unquote(urlsplit(url).path).replace("\0", "")).name[-100:]
    return name if name.strip(".") else "download"


def _copy_from_bucket(location: str, folder: Path, on_bytes: OnBytes, limit: int) -> Path:
    scheme, _, path = location.partition("://")
    bucket, _, key = path.rstrip("/").partition("/")
    root = folder / (PurePosixPath(key).name.strip(".") or "bucket")
    received = 0

    def count(size: int) -> None:
        nonlocal received
        received += size  # bytes that were lost come back as a negative count
        check_size(location, received, limit)
        on_bytes(size)

    try:
        store = open_store(f"{scheme}://{bucket}")
        try:
            if key:
                store.resuming_download(key, root, Transfer(count, TIMEOUT_SECONDS, once_moving=OUTAGE_SECONDS))
                return root
        except NotFound:
            key += "/"
        entries = RetryingStore(store, TIMEOUT_SECONDS).list(key)
        if not entries:
            raise JobError("source_missing", f"{location} does not exist")
        if len(entries) > MAX_FILES:
            raise JobError("data_invalid", f"{location} holds more than {MAX_FILES} files")
        check_size(location, sum(entry.size for entry in entries), limit)
        for entry in entries:
            target = safe_target(root, entry.key.removeprefix(key), location)
            store.resuming_download(entry.key, target, Transfer(count, OUTAGE_SECONDS))
    except JobError as error:
        code = {"store_invalid": "source_missing", "store_unavailable": "source_unavailable"}.get(error.code)
        if code is None:
            raise
        raise JobError(code, f"Cannot download {location}: {error.message}") from error
    return root
