"""Reads the images that lie inside Parquet files, as datasets on the Hugging Face Hub keep them."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from trainer.datasets.findings import Findings
from trainer.datasets.images.captions import UNCAPTIONED, Captioned, IsWanted
from trainer.datasets.images.cells import USUAL_COLUMNS, BadCaption, caption_in, columns_for, has_column, tidy
from trainer.datasets.images.listings import ADVICE
from trainer.datasets.kind import Source
from trainer.datasets.text.capped import PastLimit, iterate_capped
from trainer.datasets.text.tables import BadFile, open_parquet
from trainer.recipe.schema import Role
from trainer.sources.archives import MAX_FILES, MAX_RATIO, RATIO_APPLIES_FROM

_CHAT_COLUMNS = ("messages", "conversations", "conversation")


def holds_images(source: Source) -> bool:
    """By its first Parquet file. A conversation about an image is a row of text, and is judged as one."""
    first = next((path for path in source.files.values() if path.suffix.lower() == ".parquet"), None)
    if first is None or set(source.columns) - set(USUAL_COLUMNS):
        return False
    try:
        kinds = dict(iterate_capped(_column_kinds, first))
    except (BadFile, PastLimit, OSError):  # whoever reads the file says why
        return False
    return _image_column(kinds, source.columns) is not None and not any(has_column(c, kinds) for c in _CHAT_COLUMNS)


class Embedded:
    """The rows of a source's Parquet files. Each image is at `scratch` until the next is asked for."""

    def __init__(self, source: Source, scratch: Path, findings: Findings, has_model: bool = False) -> None:
        self._has_model = has_model
        self._source, self._scratch, self._findings = source, scratch, findings
        self._uncaptioned: list[str] = []
        self.columns: list[str] = []

    def read(self, is_wanted: IsWanted) -> Iterator[Captioned]:
        files = {name: path for name, path in self._source.files.items() if path.suffix.lower() == ".parquet"}
        training = {name: path for name, path in files.items() if path.name.lower().startswith("train")} or files
        unused = [name for name in self._source.files if name not in training]
        self._findings.warn_about("Files beside the Parquet files that are trained are unused", unused)
        for name, path in training.items():
            try:
                yield from self._read_file(name, path, is_wanted)
            except (BadFile, PastLimit, OSError) as error:
                self._findings.problems.append(f"{name}: {error}")
        self._scratch.unlink(missing_ok=True)
        self._findings.warn_about(UNCAPTIONED, self._uncaptioned)

    def _read_file(self, name: str, path: Path, is_wanted: IsWanted) -> Iterator[Captioned]:
        mapping, fallback = self._source.columns, tidy(self._source.subset.caption or "")
        rows = iterate_capped(_kinds_and_rows, path)
        kinds = next(rows)
        self.columns += kinds
        if (column := _image_column(kinds, mapping)) is None:
            raise BadFile("has no column of images")
        texts = [other for other, kind in kinds.items() if kind == "text"]
        if texts and not (fallback or self._has_model) and not columns_for("caption", kinds, mapping):
            self._findings.refusals.append(f"{name}: gives no captions. It has {', '.join(kinds)[:200]}. {ADVICE}.")
            return
        used = {column}
        for number, row in enumerate(rows, 1):
            place, cell = f"{name} row {number}", row[column]
            try:
                caption, holder = caption_in(row, mapping)
            except BadCaption as error:
                self._findings.problems.append(f"{place}: {error}")
                continue
            if not (content := cell.get("bytes") if isinstance(cell, dict) else cell):
                self._findings.problems.append(f"{place}: `{column}` holds no image")
                continue
            self._scratch.write_bytes(content)
            if not is_wanted(place, self._scratch):
                continue
            used.add(holder or column)
            origin = "metadata" if caption else "recipe" if fallback else "model" if self._has_model else "none"
            if origin == "none":
                self._uncaptioned.append(place)
            self._findings.captions[origin] += 1
            yield Captioned(place, self._scratch, caption or fallback, 1, origin == "model")
        if unused := [other for other in kinds if other not in used]:
            self._findings.warn(f"Columns of {self._source.name} that are unused: {', '.join(unused)[:200]}")


def _image_column(kinds: Mapping[str, str], mapping: Mapping[Role, str]) -> str | None:
    """Bare bytes count only under a name that says they are an image."""
    named = columns_for("image", [column for column, kind in kinds.items() if kind in ("file", "bytes")], mapping)
    files = [column for column, kind in kinds.items() if kind == "file" and column.lower() not in ("audio", "video")]
    return next(iter(named or files), None)


def _column_kinds(path: Path) -> Iterator[tuple[str, str]]:
    yield from next(_kinds_and_rows(path)).items()


def _kinds_and_rows(path: Path) -> Iterator[Any]:
    """The kind of each column, and then the rows. It runs in a process with capped memory."""
    left = max(RATIO_APPLIES_FROM, path.stat().st_size * MAX_RATIO)
    with open_parquet(path) as file:
        yield {column.name: _kind(column.type) for column in file.schema_arrow}
        if file.metadata.num_rows > MAX_FILES:
            raise BadFile(f"has more than {MAX_FILES} images")
        for batch in file.iter_batches(4, use_threads=False):
            left -= batch.nbytes
            if left < 0:
                raise BadFile(f"expands past the limit of {MAX_RATIO} times its own size")
            yield from batch.to_pylist()


def _kind(column: Any) -> str:
    from pyarrow import types

    if types.is_struct(column) and column.get_field_index("bytes") >= 0:
        return "file"
    if types.is_binary(column) or types.is_large_binary(column):
        return "bytes"
    return "text" if "string" in str(column) else "other"
