"""Moves files in pieces, so that a cut loses little and several connections can fill a fast link."""

import io
import math
import os
import secrets
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO

from botocore.exceptions import ClientError

from trainer.errors import JobError
from trainer.files import BLOCK_BYTES, Openable
from trainer.store.base import NotFound
from trainer.store.s3.bucket import Bucket, Denied, status_of
from trainer.store.transfer import PIECE_BYTES, StartOver, Transfer, saving
from trainer.threads import best_effort

_MAX_PARTS = 10_000
_ABORT_SECONDS = 2


class Download:
    """Fetches ranges of one version of an object. A range that is cut continues where it broke."""

    def __init__(self, bucket: Bucket, key: str, path: Path, transfer: Transfer) -> None:
        self._bucket, self._key, self._path, self._transfer = bucket, key, path, transfer
        self._reached: dict[int, int] = {}  # by the start of each range
        self._etag: str | None = None
        self._size = 0

    def run(self) -> None:
        with saving(self._path) as temporary:
            temporary.touch()
            self._transfer.retry(partial(self._fetch, temporary, 0))  # its answer gives the size
            starts = range(self._reached.get(0, 0), self._size, PIECE_BYTES)
            self._transfer.in_parallel((partial(self._fetch, temporary, start) for start in starts), 4)

    def _fetch(self, target: Path, start: int) -> None:
        try:
            self._fetch_range(target, start)
        except Denied as error:
            if self._reached:  # it was allowed a moment ago, so the credentials are rotating
                raise JobError("store_unavailable", error.message) from error
            raise

    def _fetch_range(self, target: Path, start: int) -> None:
        offset = self._reached.get(start, start)
        changed = StartOver(f"{self._bucket.location}/{self._key} kept changing while it was downloaded")
        with self._bucket.faults(self._key):
            try:
                wanted = f"bytes={offset}-{start + PIECE_BYTES - 1}"
                response = self._bucket.client().get_object(**self._bucket.at(self._key), Range=wanted)
            except ClientError as error:
                if status_of(error)[0] != 416:
                    raise
                if offset == 0:  # an empty object has no range
                    return
                raise changed from None
            with closing(response["Body"]) as body, target.open("r+b") as file:
                if offset == 0:
                    self._etag = response.get("ETag")
                    self._size = int(response.get("ContentRange", "/0").rpartition("/")[2])  # else it comes whole
                elif response.get("ETag") != self._etag or "ContentRange" not in response:
                    raise changed
                file.seek(offset)
                while block := body.read(BLOCK_BYTES):
                    file.write(block)
                    self._reached[start] = file.tell()
                    self._transfer.count(len(block))


class Upload:
    """Sends a small file in one request and a large one in parts. Only a part that is cut is sent again."""

    def __init__(self, bucket: Bucket, key: str, source: Openable, transfer: Transfer) -> None:
        self._bucket, self._key, self._source, self._transfer = bucket, key, source, transfer
        with source.open("rb") as file:
            self._size = file.seek(0, os.SEEK_END)
        self._part_bytes = max(PIECE_BYTES, math.ceil(self._size / _MAX_PARTS))
        self._mark = secrets.token_hex(8)
        self._etags: dict[int, str] = {}

    def run(self) -> None:
        if self._size <= self._part_bytes:
            self._transfer.retry(partial(self._send, "put_object", 0))
            return
        upload_id = self._transfer.retry(self._begin)
        try:
            numbers = range(1, math.ceil(self._size / self._part_bytes) + 1)
            self._transfer.in_parallel((partial(self._send_part, upload_id, number) for number in numbers), 1)
            self._transfer.retry(partial(self._complete, upload_id))
        except BaseException:
            best_effort("Aborting an upload", partial(abort, self._bucket, self._key, upload_id), _ABORT_SECONDS)
            raise

    def _begin(self) -> str:
        with self._bucket.faults(self._key):
            at = self._bucket.at(self._key)
            begun = self._bucket.client().create_multipart_upload(**at, Metadata={"upload": self._mark})
            return begun["UploadId"]

    def _send_part(self, upload_id: str, number: int) -> None:
        start = (number - 1) * self._part_bytes
        self._etags[number] = self._send("upload_part", start, UploadId=upload_id, PartNumber=number)

    def _send(self, operation: str, start: int, **options: object) -> str:
        """Returns the ETag."""
        with self._source.open("rb") as file:
            body = _Body(file, start, min(self._part_bytes, self._size - start), self._transfer)
            try:
                with self._bucket.faults(self._key):
                    send = getattr(self._bucket.client("uploads"), operation)
                    return send(**self._bucket.at(self._key), Body=body, **options).get("ETag", "")
            except JobError:
                body.seek(0)
                raise

    def _complete(self, upload_id: str) -> None:
        at = self._bucket.at(self._key)
        parts = {"Parts": [{"PartNumber": number, "ETag": etag} for number, etag in sorted(self._etags.items())]}
        try:
            with self._bucket.faults(self._key):
                self._bucket.client("uploads").complete_multipart_upload(
                    **at, UploadId=upload_id, MultipartUpload=parts
                )
        except StartOver:
            # The upload is also unknown if an earlier try completed it and only the answer was lost.
            with suppress(NotFound), self._bucket.faults(self._key):
                if self._mark in self._bucket.client().head_object(**at)["Metadata"].values():
                    return
            raise


def abort(bucket: Bucket, key: str, upload_id: str) -> None:
    with suppress(StartOver, NotFound), bucket.faults(key):  # it is gone already
        bucket.client().abort_multipart_upload(**bucket.at(key), UploadId=upload_id)


class _Body(io.RawIOBase):
    """A stretch of a file. boto3 reads it once to sign it and again to send it; only the second is progress."""

    def __init__(self, file: BinaryIO, start: int, size: int, transfer: Transfer) -> None:
        self._file, self._start, self._size, self._transfer = file, start, size, transfer
        self._position = self._counted = 0
        self._is_sending = False

    def begin(self) -> None:
        """Called just before the request is sent."""
        self._is_sending = True

    def read(self, size: int | None = -1) -> bytes:
        # The socket has taken the previous block by the time that the next is asked for.
        if self._is_sending and self._position > self._counted:
            sent, self._counted = self._position - self._counted, self._position
            self._transfer.count(sent)
        left = self._size - self._position
        wanted = left if size is None or size < 0 else min(size, left, BLOCK_BYTES)
        self._file.seek(self._start + self._position)
        block = self._file.read(wanted)
        self._position += len(block)
        return block

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        lost, self._counted, self._is_sending = self._counted, 0, False
        if lost:
            self._transfer.count(-lost)
        self._position = offset + {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._size}[whence]
        return self._position

    def tell(self) -> int:
        return self._position

    def seekable(self) -> bool:
        return True
