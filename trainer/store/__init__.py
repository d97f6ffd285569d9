"""Bytes under keys, in a folder or a bucket. Nothing here knows what a job is."""

import os
from pathlib import Path

from trainer.errors import JobError
from trainer.store.base import Store
from trainer.store.local import LocalStore


def store_location(given: str | None = None) -> str:
    location = given or os.environ.get("TRAIN_LORA_STORE") or "runs"
    if location.startswith("s3://") and location[5:].strip("/"):
        return location.rstrip("/")
    location = location.removeprefix("file://")
    if "://" in location:
        raise JobError("store_invalid", f"A store is a folder or s3://bucket/prefix, not {location}")
    return os.path.normpath(Path(location).expanduser().absolute())


def open_store(given: str | None = None) -> Store:
    location = store_location(given)
    if location.startswith("s3://"):
        from trainer.store.s3 import S3Store  # boto3 takes a third of a second to import

        return S3Store(location)
    return LocalStore(Path(location))
