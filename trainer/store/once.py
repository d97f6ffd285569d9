"""Keys that many may try to write and exactly one does, with or without conditional writes."""

import secrets
from collections.abc import Iterable

from trainer.clock import Clock
from trainer.store.base import Entry, Store

BID = "~"
SETTLE_SECONDS = 1.2  # more than the whole second to which S3 rounds modification times


def put_once(store: Store, key: str, data: bytes, clock: Clock) -> bytes:
    """Returns what the key holds for good. `data` must be unique to the writer, who won if it comes back."""
    if store.conditional:
        return data if store.create(key, data) else store.get(key)
    # Each writer places a bid under a key of its own and the oldest bid wins. Any bid that the listing
    # misses was placed after the pause, so the store dates it later than ours.
    store.put(f"{key}{BID}{secrets.token_hex(6)}", data)
    clock.sleep(SETTLE_SECONDS)
    return store.get(winners(store.list(key))[key])


def winners(entries: Iterable[Entry]) -> dict[str, str]:
    """For each logical key in a listing, the stored key that holds its value."""
    result: dict[str, str] = {}
    for entry in sorted(entries, key=lambda entry: (entry.modified, entry.key)):
        result.setdefault(entry.key.partition(BID)[0], entry.key)
    return result
