"""The kinds of data."""

from collections.abc import Collection

from trainer.datasets.clips.decoding import is_clip
from trainer.datasets.clips.kind import NO_VIDEO_MODEL, Clips
from trainer.datasets.images.kind import Images
from trainer.datasets.kind import DataKind, Source
from trainer.datasets.text.kind import TextRows
from trainer.errors import JobError

# A source is of the first kind that recognises it. Clips may have stills among them, and captions may be in rows.
DATA_KINDS: list[DataKind] = [
    Clips(),
    Images(),
    TextRows(),
]


def detect_kind(source: Source) -> DataKind:
    for kind in DATA_KINDS:
        if kind.recognises(source):
            return kind.reader_of(source)
    if any(map(is_clip, source.files.values())):
        raise JobError("data_invalid", f"{source.name} holds only video clips. {NO_VIDEO_MODEL}")
    wanted = " and no ".join(kind.description for kind in DATA_KINDS if not isinstance(kind, Clips))
    found = f"It holds {', '.join(list(source.files)[:5])}" if source.files else "It is empty"
    raise JobError("data_invalid", f"{source.name} has no {wanted}. {found}.")


def one_kind(kinds: Collection[DataKind]) -> DataKind:
    """That of a dataset whose sources are of these kinds."""
    for kind in kinds:
        if all(map(kind.includes, kinds)):
            return kind
    held = " and ".join(sorted(kind.name for kind in kinds))
    raise JobError("data_invalid", f"The data's sources must all hold one kind of data. They hold {held}.")
