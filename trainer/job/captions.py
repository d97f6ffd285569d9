"""The captions that a model wrote for a job, in batches. The first to be stored of each batch stands for good."""

import json
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor

from pydantic import TypeAdapter, ValidationError

from trainer.errors import JobError
from trainer.files import OnBytes, digest
from trainer.job.layout import Job
from trainer.recipe.schema import Data
from trainer.store.once import put_once, winners

BATCH = 16  # part of the store's format

Batch = dict[str, tuple[str, str]]  # the name of a file and its caption, by what is shown to the model
_BATCH = TypeAdapter(Batch)


class StoredCaptions:
    """Those of one dataset by one model and prompt, since a job that never trained may be given others."""

    def __init__(self, job: Job, dataset: str, data: Data) -> None:
        self._job, self._name = job, digest([dataset, data.autocaption, data.autocaption_prompt])[:16]
        self.prefix = job.key("captions", self._name, "")

    def read(self, wanted: Collection[int]) -> dict[int, Batch]:
        """Those of the batches that are stored, by number."""
        keys = {number: key for number, key in self._keys().items() if number in wanted}
        with ThreadPoolExecutor(8) as pool:
            return dict(zip(keys, map(self._decode, pool.map(self._job.store.get, keys.values())), strict=True))

    def settle(self, number: int, batch: Batch) -> Batch:
        """Returns the one that stands, which is another if an attempt that was given up for dead was first."""
        job, content = self._job, json.dumps(batch).encode()
        return self._decode(put_once(job.store, f"{self.prefix}{number:06d}.json", content, job.clock))

    def copy_from(self, other: "StoredCaptions", on_bytes: OnBytes) -> None:
        for number, batch in other.read(other._keys()).items():
            self.settle(number, batch)
            on_bytes(0)

    def _keys(self) -> dict[int, str]:
        found = winners(self._job.store.list(self.prefix))
        return {int(name.removeprefix(self.prefix).removesuffix(".json")): key for name, key in sorted(found.items())}

    def _decode(self, content: bytes) -> Batch:
        try:
            return _BATCH.validate_json(content)
        except ValidationError:
            raise JobError("store_damaged", f"Captions in {self._job.store.uri(self.prefix)} are unreadable") from None
