"""Finds each target's control images by their names."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path, PurePosixPath

from trainer.datasets.findings import Findings, Sample
from trainer.datasets.frozen import Dataset
from trainer.datasets.images import decoding
from trainer.datasets.images.controls import MOST_CONTROLS, as_media, has_same_shape
from trainer.datasets.images.names import fold, without_suffix
from trainer.errors import JobError

_BEFORE = "start|before|input|source|src|original|control|condition|cond|condlabel|reference|ref"
_AFTER = "end|after|output|target|result|edited|edit"
_CONTROL_NAMES = (
    re.compile(rf"(?P<root>.+?)[-_. ](?:{_BEFORE})[-_ ]?(?P<number>[0-9]{{0,4}})"),
    re.compile(rf"(?:{_BEFORE})(?P<number>)[-_. ](?P<root>.+)"),
)
_NUMBERED = re.compile(r"(?P<root>.+)_(?P<number>[0-9]{1,4})")  # musubi's
_TARGET_NAMES = (re.compile(rf"(?P<root>.+)[-_. ](?:{_AFTER})"), re.compile(rf"(?:{_AFTER})[-_. ](?P<root>.+)"))
_REMEMBERED = 1 << 16  # where many folders hold a file of one name, each is compared with all the others

_COPIES = "Images whose control is a copy of them teach the model to change nothing"
_OTHER_SHAPE = "Images whose first control has another shape are not lined up with it"

Namesakes = frozenset[PurePosixPath]  # targets of one stem


class Unpaired(Exception):
    """Its text completes a sentence that starts with the target's name."""


class ControlSource:
    """One source of control images. Several sources of targets may draw on it."""

    def __init__(self, name: str, files: Mapping[str, Path]) -> None:
        self.name, self._files = name, files
        self._takers: dict[str, set[str]] = {}  # the splits that have taken each file
        self._by_stem = defaultdict[str, list[str]](list)
        self._by_root = defaultdict[str, list[tuple[int, str]]](list)  # with each one's place among its target's
        for file in (file for file, path in files.items() if decoding.is_image(path)):
            self._by_stem[stem := _stem(file)].append(file)
            if match := _match(stem, (*_CONTROL_NAMES, _NUMBERED)):
                self._by_root[match["root"]].append((int(match["number"] or -1), file))

    def take(self, target: PurePosixPath, targets: Mapping[str, Namesakes], split: str) -> list[Path]:
        """The target's controls, in order. `targets` are all of its source, by their stems."""
        stem, places = _stem(target), defaultdict[int, list[str]](list)
        places[-1] += self._by_stem.get(stem) or self._by_stem.get(fold(target.name), [])
        root = _root_of(stem)
        if root != stem and root not in targets and not places[-1]:
            places[-1] += self._by_stem.get(root, [])
        for number, file in (entry for key in dict.fromkeys([stem, root]) for entry in self._by_root.get(key, [])):
            if _stem(file) not in targets:  # `a_1` belongs to the target `a_1`, if there is one, and not to `a`
                places[number].append(file)
        nearest = {number: self._nearest(files, target, targets[stem]) for number, files in sorted(places.items())}
        found = {number: file for number, file in nearest.items() if file}
        if not found:
            raise Unpaired(f"has no control image of the same name in {self.name}")
        _require_no_gap(found, self.name)
        for file in found.values():
            self._takers.setdefault(file, set()).add(split)
            if len(self._takers[file]) > 1:
                advice = "Rename it, or set data.validation_control"
                raise Unpaired(f"is held out, and its control, {file}, is that of a training image. {advice}.")
        return [self._files[file] for file in found.values()]

    def report_unused(self, findings: Findings) -> None:
        unused = [file for file in self._files if file not in self._takers]
        findings.warn_about(f"Files of {self.name} that are no image's control are unused", unused)

    def _nearest(self, files: Sequence[str], target: PurePosixPath, namesakes: Namesakes) -> str | None:
        """Folders decide between files of one name. A file that fits another target's better is that one's."""
        scores = {file: _shared_folders(file, target) for file in files}
        own = {file: score for file, score in scores.items() if score == _best_fit(file, namesakes)}
        highest = max(own.values(), default=None)
        best = [file for file, score in own.items() if score == highest]
        if len(best) > 1:  # such as 0.png and 0.jpg, for targets of both names
            best = [file for file in best if fold(PurePosixPath(file).suffix) == fold(target.suffix)] or best
        if len(best) > 1:
            raise Unpaired(f"could take any of {', '.join(best[:5])} in {self.name} as its control. Keep one.")
        return best[0] if best else None


def part_mixed(name: str, files: Mapping[str, Path]) -> tuple[dict[str, Path], dict[str, Path]]:
    """The targets' files and the controls of a source that holds both, as `a_start.png`, `a_end.png` and `a.txt`.

    Such a caption is given its target's name, so that it is read as any other.
    """
    pictures = {file for file, path in files.items() if decoding.is_image(path)}
    controls = {file: path for file, path in files.items() if file in pictures and _match(_stem(file), _CONTROL_NAMES)}
    if not controls:
        advice = "Put the controls in a folder of their own, or name the pairs as in a_start.png and a_end.png"
        raise JobError("data_invalid", f"data.control names the images' own folder, {name}. {advice}.")
    targets = [PurePosixPath(file) for file in sorted(pictures - controls.keys())]
    by_root = {(target.parent, _root_of(_stem(target))): target for target in targets}
    others = {}
    for file, path in files.items():
        place = PurePosixPath(file)
        if file not in pictures and (target := by_root.get((place.parent, _stem(file)))):
            renamed = without_suffix(str(target)) + place.suffix
            others[file if renamed in files else renamed] = path
        elif file not in controls:
            others[file] = path
    return others, controls


def pair(
    samples: Iterable[Sample],
    files: Collection[str],
    sources: Sequence[ControlSource],
    split: str,
    dataset: Dataset,
    findings: Findings,
) -> Iterator[Sample]:
    """Each sample with its controls. Every source must have one for it, so that none moves into another's place."""
    by_stem, noted = defaultdict[str, list[str]](list), defaultdict[str, list[str]](list)
    for file in (file for file in files if decoding.is_image(Path(file))):
        by_stem[_stem(file)].append(file)
    targets = {stem: frozenset(map(PurePosixPath, names)) for stem, names in by_stem.items()}
    counts: dict[str, int] = {}
    for name, content in samples:
        if name not in files or _stem(name) not in targets:
            raise JobError("data_invalid", f"data.control is paired with image files by name, and {name} is none")
        try:
            paths = [path for source in sources for path in source.take(PurePosixPath(name), targets, split)]
            if len(paths) > MOST_CONTROLS:
                raise Unpaired(f"has {len(paths)} control images, and the limit is {MOST_CONTROLS}")
            hashes = [dataset.keep(path) for path in paths]
        except Unpaired as error:
            findings.problems.append(f"{name}: {error}")
            continue
        except OSError as error:
            if error.errno is not None and not isinstance(error, FileNotFoundError | PermissionError):
                raise  # such as a full disk
            findings.problems.append(f"{name}: its control cannot be read ({error.strerror or 'not a plain file'})")
            continue
        counts[name] = len(hashes)
        for heading in _doubts(content["image"], hashes, dataset):
            noted[heading].append(name)
        yield Sample(name, content | {"media": as_media(hashes)})
    for usual, _ in Counter(counts.values()).most_common(1):
        heading = f"Images with another number of controls than the usual {usual}"
        noted[heading] = [name for name, count in counts.items() if count != usual]
    for heading, names in noted.items():
        findings.warn_about(heading, names)


def _doubts(image: str, controls: Sequence[str], dataset: Dataset) -> list[str]:
    doubts = [_COPIES] if image in controls else []
    with suppress(Exception):  # a file that cannot be decoded is named later
        if not has_same_shape(*(decoding.upright_size(dataset.media(sha256)) for sha256 in (image, controls[0]))):
            doubts.append(_OTHER_SHAPE)
    return doubts


def _require_no_gap(found: Mapping[int, str], source: str) -> None:
    """Numbers begin at 0 or 1, or at 2 after a control that has none."""
    numbers = [number for number in found if number >= 0]
    if numbers and (numbers[0] > 1 + (-1 in found) or numbers[-1] - numbers[0] >= len(numbers)):
        raise Unpaired(f"has a gap in the numbers of its controls in {source}: {', '.join(found.values())}")


def _stem(file: str | PurePosixPath) -> str:
    return fold(PurePosixPath(file).stem).strip()


def _root_of(stem: str) -> str:
    """A target's stem without a word such as `end`."""
    return match["root"] if (match := _match(stem, _TARGET_NAMES)) else stem


def _match(stem: str, patterns: Sequence[re.Pattern[str]]) -> re.Match[str] | None:
    return next(filter(None, (pattern.fullmatch(stem) for pattern in patterns)), None)


@lru_cache(maxsize=_REMEMBERED)
def _best_fit(file: str, namesakes: Namesakes) -> tuple[int, int]:
    return max(_shared_folders(file, target) for target in namesakes)


def _shared_folders(file: str, target: PurePosixPath) -> tuple[int, int]:
    """How many folders' names the two have in common, and then how few they have not."""
    one, other = _folders(file), _folders(str(target))
    return len(one & other), -len(one ^ other)


@lru_cache(maxsize=_REMEMBERED)
def _folders(path: str) -> frozenset[str]:
    return frozenset(map(fold, PurePosixPath(path).parent.parts))
