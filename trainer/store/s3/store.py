"""The store's operations as S3 requests."""

import builtins
import logging
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from email.utils import parsedate_to_datetime
from functools import partial
from pathlib import Path
from typing import Any

from botocore.exceptions import ClientError

from trainer.errors import JobError
from trainer.files import OnBytes, Openable, ignore
from trainer.store.base import Blob, Entry, NoConditionalWrites, NotFound, Store
from trainer.store.s3.bucket import DENIED, TRANSIENT, Bucket, Denied, status_of
from trainer.store.s3.files import Download, Upload, abort
from trainer.store.transfer import MAX_CONNECTIONS, Transfer
from trainer.threads import in_background

_REMEMBERED_VERSIONS = 1000
_FIRST_PAGE_KEYS, _PAGE_KEYS = 128, 1000

log = logging.getLogger(__name__)


class S3Store(Store):
    """Each key is an object under one prefix of a bucket."""

    def __init__(self, location: str) -> None:
        self.location = location.rstrip("/")
        self._bucket = Bucket(self.location)
        self._is_versioned = False  # as far as the answers so far have shown
        self._may_remove_versions = True
        self._versions: dict[str, str] = {}  # of the keys that were put most recently
        self._lock = threading.Lock()

    def read(self, key: str) -> Blob:
        with self._bucket.faults(key):
            response = self._bucket.client().get_object(**self._bucket.at(key))
            now = parsedate_to_datetime(response["ResponseMetadata"]["HTTPHeaders"]["date"])
            return Blob(response["Body"].read(), now.timestamp() - response["LastModified"].timestamp())

    def read_part(self, key: str, start: int, count: int) -> bytes:
        with self._bucket.faults(key):
            wanted = f"bytes={start}-{start + count - 1}"
            return self._bucket.client().get_object(**self._bucket.at(key), Range=wanted)["Body"].read()

    def put(self, key: str, data: bytes) -> None:
        with self._bucket.faults(key):
            version = self._bucket.client().put_object(**self._bucket.at(key), Body=data).get("VersionId", "null")
        if version != "null":
            self._is_versioned = True
            self._remove_overwritten(key, version)

    def create(self, key: str, data: bytes) -> bool:
        with self._bucket.faults(key):
            try:
                self._bucket.client().put_object(**self._bucket.at(key), Body=data, IfNoneMatch="*")
            except ClientError as error:
                status, code = status_of(error)
                if status == 412:
                    return False
                if status == 501 or (status == 400 and code not in (*TRANSIENT, *DENIED)):
                    raise NoConditionalWrites from error
                raise
        return True

    def download(self, key: str, path: Path, on_bytes: OnBytes = ignore) -> None:
        self.resuming_download(key, path, Transfer(on_bytes))

    def upload(self, key: str, source: Openable, on_bytes: OnBytes = ignore) -> None:
        self.resuming_upload(key, source, Transfer(on_bytes))

    def resuming_download(self, key: str, path: Path, transfer: Transfer) -> None:
        transfer.restarting(lambda fresh: Download(self._bucket, key, path, fresh).run())

    def resuming_upload(self, key: str, source: Openable, transfer: Transfer) -> None:
        transfer.restarting(lambda fresh: Upload(self._bucket, key, source, fresh).run())

    def list(self, prefix: str) -> Sequence[Entry]:
        pages = self._bucket.pages("list_objects_v2", self._bucket.prefix + prefix)
        self._bucket.region = pages[0]["ResponseMetadata"]["HTTPHeaders"].get("x-amz-bucket-region")
        return sorted(
            Entry(item["Key"].removeprefix(self._bucket.prefix), item["Size"], item["LastModified"].timestamp())
            for page in pages
            for item in page.get("Contents", [])
            if not item["Key"].endswith("/")
        )

    def scan(self, prefix: str, after: str = "") -> Iterator[str]:
        root = self._bucket.prefix
        request = {"Bucket": self._bucket.name, "Prefix": root + prefix, "MaxKeys": _FIRST_PAGE_KEYS}
        place = {"StartAfter": root + after} if after > prefix else {}
        while True:
            with self._bucket.faults(prefix):
                page = self._bucket.client().list_objects_v2(**request, **place)
            keys = [item["Key"].removeprefix(root) for item in page.get("Contents", [])]
            yield from (key for key in keys if key > after and not key.endswith("/"))
            if not page["IsTruncated"]:
                return
            request["MaxKeys"], place = _PAGE_KEYS, {"ContinuationToken": page["NextContinuationToken"]}

    def folders(self, prefix: str) -> Sequence[str]:
        pages = self._bucket.pages("list_objects_v2", self._bucket.prefix + prefix, Delimiter="/")
        return sorted(item["Prefix"].split("/")[-2] for page in pages for item in page.get("CommonPrefixes", []))

    def delete(self, key: str) -> None:
        # A versioned bucket only hides the key behind a marker. If its versions must stay, `sweep` warns of them.
        if self._bucket.optional(partial(self._delete, key)):
            self._is_versioned = True
            self._unless_forbidden(partial(self._remove_old_versions, key, exact=True))

    def sweep(self, prefix: str, before: float = math.inf) -> builtins.list[str]:
        warnings = []
        if not self._is_allowed(partial(self._remove_old_versions, prefix, before)) and self._is_versioned:
            warnings.append(
                f"Deleted files remain in {self.location} as old versions, and are billed. Allow s3:ListBucketVersions "
                "and s3:DeleteObjectVersion, or give the bucket a lifecycle rule that expires old versions."
            )
        if not self._is_allowed(partial(self._abort_uploads, prefix, before)):
            warnings.append(
                f"Unfinished uploads may remain in {self.location}, and are billed. Allow s3:AbortMultipartUpload and "
                "s3:ListBucketMultipartUploads, or give the bucket a lifecycle rule that aborts them."
            )
        return warnings

    def link(self, key: str, seconds: int) -> str | None:
        if self._bucket.is_hosted_by("runpod.io"):  # its network volumes accept no presigned URLs
            return None
        with self._bucket.faults(key):
            return self._bucket.client("links").generate_presigned_url("get_object", self._bucket.at(key), seconds)

    def probe(self) -> None:
        super().probe()
        self._bucket.has_worked = True

    def _is_allowed(self, request: Callable[[], object]) -> bool:
        """Makes the request. False if the store forbids it or does not know it."""
        try:
            self._bucket.optional(request)
        except JobError as error:
            if error.code != "store_invalid":
                raise
            log.debug("%s", error.message)
            return False
        return True

    def _unless_forbidden(self, removal: Callable[[], object]) -> None:
        if self._may_remove_versions and not self._is_allowed(removal):
            self._may_remove_versions = False

    def _delete(self, key: str, **version: str) -> bool:
        """Returns whether it made, or removed, a delete marker."""
        with suppress(NotFound), self._bucket.faults(key):  # some stores answer 404 for what is gone already
            return self._bucket.client().delete_object(**self._bucket.at(key), **version).get("DeleteMarker", False)
        return False

    def _remove_old_versions(self, prefix: str, before: float = math.inf, exact: bool = False) -> None:
        """Leaves only what a listing shows. With `exact`, `prefix` is one key."""
        pages = self._bucket.pages("list_object_versions", self._bucket.prefix + prefix)
        versions = [item for page in pages for item in page.get("Versions", []) if not item["IsLatest"]]
        markers = [item for page in pages for item in page.get("DeleteMarkers", [])]
        for items in (versions, markers):  # in this order: without its marker, an old version would be current again
            requests = []
            for item in items:
                key = item["Key"].removeprefix(self._bucket.prefix)
                if item["LastModified"].timestamp() < before and (key == prefix or not exact):
                    requests.append(partial(self._delete, key, VersionId=item["VersionId"]))
            Transfer(seconds=0).in_parallel(requests, MAX_CONNECTIONS)

    def _abort_uploads(self, prefix: str, before: float) -> None:
        def listed(start: str) -> builtins.list[Any]:
            pages = self._bucket.pages("list_multipart_uploads", start)
            return [item for page in pages for item in page.get("Uploads", [])]

        uploads = listed(start := self._bucket.prefix + prefix)
        if not uploads and not self._bucket.is_hosted_by("amazonaws.com"):  # MinIO lists one exact key, or all
            with suppress(Denied):  # the credentials may be limited to the prefix
                uploads = listed("")
        for upload in uploads:
            if upload["Key"].startswith(start) and upload["Initiated"].timestamp() < before:
                abort(self._bucket, upload["Key"].removeprefix(self._bucket.prefix), upload["UploadId"])

    def _remove_overwritten(self, key: str, version: str) -> None:
        """A heartbeat would otherwise leave 17,000 versions a day. What this misses is left to `sweep`."""
        with self._lock:
            previous = self._versions.pop(key, None)
            self._versions[key] = version
            if len(self._versions) > _REMEMBERED_VERSIONS:
                del self._versions[next(iter(self._versions))]
        if previous:
            removal = partial(self._unless_forbidden, partial(self._delete, key, VersionId=previous))
            in_background("Removing a version", removal, lambda error: log.debug("An old %s remains: %s", key, error))
