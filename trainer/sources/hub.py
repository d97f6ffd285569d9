"""Repositories on the Hugging Face Hub and in its caches. Its library is slow to import, so that is left to each use.

A model is named `owner/name`, and a dataset `datasets/owner/name`, as in their addresses.
"""

import hashlib
import logging
import os
import re
import threading
import time
from collections import Counter
from collections.abc import Callable, Collection
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import suppress
from fnmatch import fnmatch
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from trainer.compat.services import set_hub_chunk_size
from trainer.errors import JobError, describe, is_disk_full
from trainer.files import BLOCK_BYTES, OnBytes, ignore
from trainer.threads import finishes_within, spawn

ROOT_FILES = ("config.json", "model_index.json")
RUNPOD_CACHE = "/runpod-volume/huggingface-cache/hub"
OUTAGE_SECONDS = 100  # for a download that has been moving; the watchdog allows it 120
_ANSWER_SECONDS = 20

log = logging.getLogger(__name__)


def ready_snapshot(name: str, revision: str | None) -> Path | None:
    """The model's folder in a cache that is only read: that of an image, or RunPod's."""
    return _snapshot_in([*os.environ.get("TRAIN_LORA_MODEL_CACHES", "").split(":"), RUNPOD_CACHE], name, revision)


def cached_snapshot(name: str, revision: str | None) -> Path | None:
    """The folder in the library's own cache, which may lack files."""
    return _snapshot_in([str(_repository(name).parent)], name, revision)


def _snapshot_in(caches: list[str], name: str, revision: str | None) -> Path | None:
    revision = revision or "main"
    for cache in filter(None, caches):
        repository = Path(cache, _folder_name(name))
        reference = repository / "refs" / revision
        commit = reference.read_text().strip() if os.path.isfile(reference) else revision  # noqa: PTH113
        if re.fullmatch("[0-9a-f]{40}", commit) and os.path.isdir(repository / "snapshots" / commit):  # noqa: PTH112
            return repository / "snapshots" / commit
    return None


def find_commit(name: str, revision: str | None) -> str:
    # A cached root file is asked for first: only that answer does not need the Hub.
    cached = [file for file in ROOT_FILES if any(_repository(name).glob(f"snapshots/*/{file}"))]
    for file in dict.fromkeys([*cached, *ROOT_FILES]):
        if path := small_file(name, file, revision):
            return path.parent.name  # the cache names each snapshot after its commit
    raise JobError("model_invalid", f"{name} is no folder here, and no model that the hub will serve")


def split_file(name: str) -> tuple[str, str] | None:
    """The repository and the file, if it is named as `owner/name/file.safetensors`."""
    match = re.fullmatch(r"([^/]+/[^/]+)/(.+\.safetensors)", name)
    return (match[1], match[2]) if match else None


def find_file_commit(name: str, file: str) -> str:
    """The file is not downloaded. Without the Hub, a cached copy decides."""
    from huggingface_hub import constants, get_hf_file_metadata, hf_hub_url

    if (ready := ready_snapshot(name, None)) and (ready / file).exists():
        return ready.name
    try:
        return str(get_hf_file_metadata(hf_hub_url(name, file), timeout=_ANSWER_SECONDS).commit_hash)
    except Exception as error:
        is_refused = isinstance(error, ValueError) or status_of(error) in (401, 403, 404)
        if not is_refused and (cached := cached_snapshot(name, None)) and (cached / file).exists():
            return cached.name
        if is_refused or constants.HF_HUB_OFFLINE:
            raise JobError("model_invalid", f"{name}/{file} is no file here, and none that the hub serves") from None
        raise JobError("source_unavailable", f"Cannot reach the hub for {name}: {describe(error)}") from None


def quieten() -> None:
    from huggingface_hub import utils

    utils.disable_progress_bars()
    utils.logging.set_verbosity_error()


def small_file(name: str, file: str, revision: str | None) -> Path | None:
    """None if there is no such file or model."""
    from huggingface_hub import constants, errors, hf_hub_download

    quieten()
    try:
        return Path(hf_hub_download(name, file, revision=revision))
    except errors.GatedRepoError:
        raise JobError("model_invalid", f"{name} is gated: accept its terms on the hub") from None
    except (errors.HfHubHTTPError, errors.LocalEntryNotFoundError) as error:
        status = status_of(error) or 503
        if constants.HF_HUB_OFFLINE or (status < 500 and status != 429):
            return None
        raise JobError("source_unavailable", f"Cannot reach the hub for {name}: {describe(error)}") from None
    except (errors.HFValidationError, errors.EntryNotFoundError):
        return None


def list_files(name: str, revision: str | None) -> list[str]:
    from huggingface_hub import list_repo_files

    return spawn(lambda: list_repo_files(**address(name), revision=revision)).result(_ANSWER_SECONDS)  # no timeout


def file_sizes(name: str, commit: str, on_page: Callable[[], None] = ignore, most: int = 1 << 20) -> dict[str, int]:
    """Of the repository's files, up to `most`. The library has no timeout, so each of its steps gets one here."""
    from huggingface_hub import RepoFile, list_repo_tree

    entries = iter(list_repo_tree(**address(name), revision=commit, recursive=True))
    sizes: dict[str, int] = {}
    while len(sizes) <= most and (page := spawn(lambda: list(islice(entries, 1000))).result(_ANSWER_SECONDS)):
        sizes |= {entry.path: entry.size for entry in page if isinstance(entry, RepoFile)}
        on_page()
    return sizes


def snapshot_folder(name: str, commit: str) -> Path:
    """Where the model's files are, or will be."""
    return ready_snapshot(name, commit) or _repository(name) / "snapshots" / commit


def bytes_to_download(name: str, commit: str, patterns: Collection[str]) -> int:
    """What `download` would still write. The Hub is not asked about a model that is whole here."""
    folder = snapshot_folder(name, commit)
    here = weights_in(folder)
    if ready_snapshot(name, commit) or (_has_all_shards(here) and not _lacking_weights(patterns, here)):
        return 0
    sizes = file_sizes(name, commit)
    wanted = [*patterns, *_in_half_precision(_unmatched(patterns, sizes))]
    lacking = [file for file in sizes if any(map(partial(fnmatch, file), wanted)) and not (folder / file).exists()]
    begun = Counter[str]()
    for path in (_repository(name) / "blobs").glob("*.incomplete"):
        with suppress(OSError):  # it has just been finished
            etag = path.name.partition(".")[0]
            begun[etag] = max(begun[etag], path.stat().st_size)
    return max(sum(sizes[file] for file in lacking) - begun.total(), 0)


def _has_all_shards(files: Collection[str]) -> bool:
    shards = Counter(match.groups() for file in files if (match := re.fullmatch(r"(.*)-\d{5}-of-(\d{5})(.*)", file)))
    return all(count == int(total) for (_, total, _), count in shards.items())


def _lacking_weights(patterns: Collection[str], files: Collection[str]) -> list[str]:
    return _unmatched(_in_half_precision(_unmatched(patterns, files)), files)


def require_weights(name: str, commit: str, patterns: Collection[str]) -> None:
    """Refuses a model that the worker would download, only to find no weights that it may load."""
    if not _unmatched(patterns, weights_in(_repository(name) / "snapshots" / commit)):
        return
    try:
        files = list_files(name, commit)
    except Exception as error:
        log.debug("The files of %s were not checked: %s", name, describe(error))
        return
    if lacking := _lacking_weights(patterns, files):
        advice = "Pickled weights (.ckpt, .pt, .bin) are never loaded; convert them."
        raise JobError("model_invalid", f"{Path(name, lacking[0]).parent} has no .safetensors weights. {advice}")


def download(name: str, revision: str | None, patterns: Collection[str], on_bytes: OnBytes = ignore) -> Path:
    """The model's folder, with the files that match. `on_bytes` also hears of another process that fetches them."""
    return ready_snapshot(name, revision) or _Download(name, revision, patterns).run(on_bytes)


class _Download:
    """Leaves new files to the library, which is fast, and continues the unfinished ones, which it would not."""

    def __init__(self, name: str, revision: str | None, patterns: Collection[str]) -> None:
        self._name, self._revision, self._patterns = name, revision, list(patterns)
        self._blobs = _repository(name) / "blobs"
        self._moved_at: float | None = None
        self._abandoned = threading.Event()

    def run(self, on_bytes: OnBytes) -> Path:
        try:
            return self._watch(on_bytes)
        finally:  # if `on_bytes` raised, the library's threads would go on, and keep the process from exiting
            self._abandoned.set()

    def _watch(self, on_bytes: OnBytes) -> Path:
        size, touched = self._measure()
        work = spawn(self._fetch_with_retries)
        while not work.done():
            finishes_within(work, 0.5)
            now_size, now_touched = self._measure()
            if now_size > size:
                self._moved_at = time.monotonic()
            if now_size > size or now_touched != touched:
                on_bytes(max(now_size - size, 0))
            size, touched = now_size, now_touched
        folder = work.result()
        for etag in self._unfinished():
            with suppress(OSError), self._lock(etag, 0.1):  # another process is at it, or the cache is read-only
                for path in self._unfinished().get(etag, []):
                    path.unlink()
        return folder

    def _measure(self) -> tuple[int, int]:
        """The bytes in the cache, whoever wrote them, and when a download last touched it."""
        sizes: dict[str, int] = {}
        for path in self._blobs.glob("*"):
            etag = path.name.partition(".")[0]
            with suppress(OSError):  # it has just been renamed, or already has its second name
                sizes[etag] = max(sizes.get(etag, 0), path.stat().st_size)
                if path.suffix == ".incomplete":  # the library deletes it when the link fails; a second name keeps it
                    os.link(path, self._blobs / f"{etag}.kept.incomplete")
        return sum(sizes.values()), self._blobs.stat().st_mtime_ns if sizes else 0

    def _fetch_with_retries(self) -> Path:
        while True:
            try:
                folder = self._fetch(self._patterns)
                if halves := _in_half_precision(_unmatched(self._patterns, weights_in(folder))):
                    self._revision = folder.name
                    self._fetch(halves)
                return folder
            except Exception as error:
                if is_disk_full(error) or self._abandoned.is_set():
                    raise
                is_denied = status_of(error) in (401, 403, 404)
                if is_denied or self._moved_at is None or time.monotonic() - self._moved_at > OUTAGE_SECONDS:
                    denial = "source_missing" if _is_dataset(self._name) else "model_invalid"
                    code = denial if is_denied else "source_unavailable"
                    raise JobError(code, f"Cannot download {self._name}: {describe(error)}") from error
                log.warning("The download of %s broke off, and is tried again: %s", self._name, describe(error))
            time.sleep(2)

    def _fetch(self, patterns: list[str]) -> Path:
        from huggingface_hub import snapshot_download
        from tqdm import tqdm

        blobs, abandoned = self._blobs, self._abandoned

        class Touching(tqdm):
            """Shows nothing. Xet may receive for minutes before it writes, so each report touches the folder."""

            def __init__(self, *arguments: Any, **options: Any) -> None:
                super().__init__(*arguments, **options | {"disable": True})

            def update(self, n: float | None = 1) -> None:
                if abandoned.is_set():
                    raise CancelledError
                if n:
                    with suppress(OSError):  # a cache that is complete may be read-only
                        os.utime(blobs)

        if self._unfinished():
            self._continue_all(patterns)
        set_hub_chunk_size(BLOCK_BYTES)  # on a slow link, its 10 MB at a time would look like a hang
        options: dict[str, Any] = address(self._name) | {"revision": self._revision, "allow_patterns": patterns}
        return Path(snapshot_download(**options, tqdm_class=Touching))

    def _continue_all(self, patterns: list[str]) -> None:
        try:
            files = list_files(self._name, self._revision)
        except Exception as error:
            if self._moved_at is not None:
                raise
            log.debug("Unfinished files cannot be continued, but the cache may do without them: %s", describe(error))
            return
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(self._continue, [file for file in files if any(map(partial(fnmatch, file), patterns))]))

    def _continue(self, file: str) -> None:
        """Makes a blob of what arrived of this file earlier, if anything did. The library then only links to it."""
        from huggingface_hub import get_hf_file_metadata, get_session, hf_hub_url, utils

        url = hf_hub_url(**address(self._name), filename=file, revision=self._revision)
        about = get_hf_file_metadata(url)
        if not about.etag or not about.size or about.etag not in self._unfinished():
            return
        with self._lock(about.etag, None):
            leftovers = self._unfinished().get(about.etag)
            if not leftovers or (self._blobs / about.etag).exists():
                return
            longest = max(leftovers, key=lambda path: path.stat().st_size)
            with longest.open("a+b") as target:
                if target.tell() < about.size:
                    headers = {"Range": f"bytes={target.tell()}-", "Accept-Encoding": "identity"}
                    options: Any = {"headers": utils.build_hf_headers(headers=headers), "follow_redirects": True}
                    with get_session().stream("GET", url, timeout=_ANSWER_SECONDS, **options) as response:
                        utils.hf_raise_for_status(response)
                        if response.status_code != 206:
                            target.truncate(0)
                        for block in response.iter_bytes():
                            if self._abandoned.is_set():
                                raise CancelledError
                            target.write(block)
                target.seek(0)
                content = hashlib.sha256()
                while block := target.read(64 << 20):
                    content.update(block)
                    os.utime(self._blobs)
                # A large file's ETag is its hash. It differs if the file had holes, as Xet's may.
                is_whole = target.tell() == about.size and (len(about.etag) != 64 or content.hexdigest() == about.etag)
            if is_whole:
                longest.replace(self._blobs / about.etag)
            for path in leftovers:
                path.unlink(missing_ok=True)

    def _unfinished(self) -> dict[str, list[Path]]:
        """By the ETag of the file that they are to become."""
        found: dict[str, list[Path]] = {}
        for path in self._blobs.glob("*.incomplete"):
            found.setdefault(path.name.partition(".")[0], []).append(path)
        return found

    def _lock(self, etag: str, seconds: float | None) -> Any:
        """The one that the library holds while it downloads that file."""
        from huggingface_hub.utils import WeakFileLock

        repository = self._blobs.parent
        return WeakFileLock(repository.parent / ".locks" / repository.name / f"{etag}.lock", timeout=seconds)


def _unmatched(patterns: Collection[str], files: Collection[str]) -> list[str]:
    """The patterns for weights, of each folder in which none of them matches a file."""
    weights = [pattern for pattern in patterns if pattern.endswith(".safetensors")]
    found = {Path(pattern).parent for pattern in weights if any(fnmatch(file, pattern) for file in files)}
    return [pattern for pattern in weights if Path(pattern).parent not in found]


def _in_half_precision(patterns: list[str]) -> list[str]:
    return [pattern.replace(".safetensors", ".fp16*.safetensors") for pattern in patterns]


def weights_in(folder: Path) -> list[str]:
    return [str(path.relative_to(folder)) for path in folder.rglob("*.safetensors")]


def _repository(name: str) -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE, _folder_name(name)).expanduser()


def _folder_name(name: str) -> str:
    return (name if _is_dataset(name) else f"models/{name}").replace("/", "--")


def address(name: str) -> dict[str, Any]:
    """The library's arguments for a repository."""
    return {"repo_id": name.partition("/")[2], "repo_type": "dataset"} if _is_dataset(name) else {"repo_id": name}


def _is_dataset(name: str) -> bool:
    return name.startswith("datasets/") and name.count("/") == 2


def status_of(error: BaseException) -> int | None:
    response = getattr(error, "response", None) or getattr(error.__cause__, "response", None)
    return getattr(response, "status_code", None)
