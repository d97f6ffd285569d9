"""The data kind of text-to-image models."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from trainer.contracts.editions import EDITION
from trainer.datasets.findings import Findings, Sample
from trainer.datasets.frozen import SPLITS, Dataset
from trainer.datasets.images import decoding
from trainer.datasets.images.controls import controls_in
from trainer.datasets.images.embedded import holds_images
from trainer.datasets.images.samples import arrange_images, bucket_of, count_buckets, freeze_images
from trainer.datasets.images.wording import word_caption
from trainer.datasets.kind import DataKind, Source
from trainer.datasets.pictured.detection import has_rows_with_images
from trainer.recipe.schema import Data


class Images(DataKind):
    """Images with captions, and optionally with masks."""

    name = "images"
    description = "images"

    def recognises(self, source: Source) -> bool:
        has_images = any(map(decoding.is_image, source.files.values())) or holds_images(source)
        return has_images and not has_rows_with_images(source)

    def read(self, source: Source, data: Data, dataset: Dataset, findings: Findings) -> Iterator[Sample]:
        return freeze_images(source, data, dataset, findings)

    def sort(self, dataset: Dataset) -> None:
        """By content, so that renaming, wrapping or zipping the files changes nothing."""
        for split in SPLITS:
            dataset.write(split, sorted(dataset.read(split), key=lambda sample: str(sample.content)))

    def arrange(self, dataset: Dataset, data: Data, findings: Findings) -> None:
        for split in SPLITS:
            dataset.write(split, arrange_images(list(dataset.read(split)), data.resolutions, findings))

    def media_problem(self, path: Path, name: str) -> str | None:
        return decoding.decode_problem(path, name)

    def summarise(self, dataset: Dataset, data: Data, findings: Findings) -> dict[str, object]:
        buckets = self.count_buckets(dataset, data)
        fields = {"buckets": dict(buckets), "captions": dict(findings.captions), "folders": findings.folders}
        return fields | ({"folder_captions": findings.folder_captions} if findings.folder_captions else {})

    def preview(self, sample: Sample, dataset: Dataset, data: Data, edition: int = EDITION) -> dict[str, object]:
        """The sample as it is trained, with nothing dropped or shuffled. `size` is its bucket's width and height."""
        extras = {"controls": controls_in(sample.content), "is_model_caption": bool(sample.content.get("autocaption"))}
        return {
            "source": sample.name,
            "caption": word_caption(sample.content, data, edition=edition),
            "size": self.bucket(sample, dataset, data),
            "repeats": sample.content["repeats"],
            **{name: value for name, value in extras.items() if value},
        }

    def count_buckets(self, dataset: Dataset, data: Data) -> Counter[str]:
        return count_buckets(dataset, data)

    def bucket(self, sample: Sample, dataset: Dataset, data: Data) -> list[int]:
        return list(bucket_of(sample.content, dataset, data))

    def count_tags(self, dataset: Dataset, data: Data) -> Counter[str]:
        captions = (word_caption(sample.content, data) for sample in dataset.read("train"))
        return Counter(tag.strip() for caption in captions for tag in caption.split(",") if tag)
