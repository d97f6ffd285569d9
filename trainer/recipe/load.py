"""Turns a recipe file and `--set` overrides into a `Recipe`, or into one error that names every problem."""

import copy
import difflib
import json
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError
from ruamel.yaml import YAML
from ruamel.yaml.composer import MaxDepthExceededError
from ruamel.yaml.constructor import SafeConstructor
from ruamel.yaml.error import YAMLError

from trainer.errors import JobError, listing
from trainer.recipe.paths import anchor_paths
from trainer.recipe.schema import Recipe

MAX_BYTES = 1 << 20
MAX_VALUES = 10_000
MAX_DEPTH = 16

# What other trainers call a setting, where spelling alone would suggest nothing useful.
_KNOWN_AS = {
    "lr": "train.learning_rate",
    "r": "lora.rank",
    "network_dim": "lora.rank",
    "target_modules": "lora.targets",
    "max_steps": "train.steps",
    "gradient_accumulation_steps": "train.micro_batch_size",
}


class _ScalarsAsText(SafeConstructor):
    """Leaves typing to the schema: `job_id: 007` and `caption: no` stay as written, `1e-4` becomes a rate."""


for _tag in ("int", "float", "bool", "timestamp"):
    _ScalarsAsText.add_constructor(f"tag:yaml.org,2002:{_tag}", SafeConstructor.construct_scalar)


def load_recipe(path: Path, overrides: Iterable[str] = ()) -> Recipe:
    raw, changes = read_settings(path), parse_overrides(overrides)
    recipe = parse_recipe(apply_overrides(raw, changes))
    return anchor_paths(recipe, path.absolute().parent, typed=changes)


def read_text(path: Path) -> str:
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(MAX_BYTES + 1)
    except UnicodeDecodeError:
        raise JobError("recipe_invalid", f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except OSError as error:
        raise JobError("recipe_invalid", f"Cannot read {path}: {error.strerror}") from None
    if len(text) > MAX_BYTES:
        raise JobError("recipe_invalid", f"{path} is larger than {MAX_BYTES} bytes")
    if pasted := re.search(r"^ {0,99}(?:-|\w+ ?[:=])? ?\xa0", text, re.MULTILINE):
        line = text.count("\n", 0, pasted.end()) + 1
        raise JobError("recipe_invalid", f"{path}, line {line}: has a non-breaking space. Type a plain one there.")
    return text


def read_settings(path: Path) -> dict[str, Any]:
    raw = _parse(read_text(path), str(path), as_json=path.suffix.lower() == ".json")
    if not isinstance(raw, dict):
        raise JobError("recipe_invalid", f"{path} must hold settings, starting with `model:` and `data:`")
    return raw


def parse_recipe(raw: Mapping[str, Any]) -> Recipe:
    check_size(raw)
    return _validate({**raw, "variables": raw.get("variables") or {}})


def amend(recipe: Recipe, changes: Mapping[str, Any]) -> Recipe:
    """`recipe` with the values of some dotted keys replaced."""
    return _validate(apply_overrides(recipe.model_dump(mode="json"), changes))


def parse_overrides(overrides: Iterable[str]) -> dict[str, Any]:
    changes = {}
    for override in overrides:
        key, equals, text = (part.strip() for part in override.partition("="))
        if not equals or not key:
            raise JobError("recipe_invalid", f"--set takes dotted.key=value, not {override!r}")
        # Anything else is text as typed, so that a caption may hold ': ' and ' #'.
        structured = text.startswith(("[", "{", '"', "'")) or text in ("", "null", "~")
        changes[key] = _parse(text, f"--set {key}") if structured else text
    return changes


def apply_overrides(raw: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    result = copy.deepcopy(dict(raw))
    for key, value in changes.items():
        *sections, name = key.split(".")
        target = result
        for section in sections:
            if target.get(section) is None:
                target[section] = {}
            target = target[section]
            if not isinstance(target, dict):
                raise JobError("recipe_invalid", f"Cannot set {key}: {section} is not a section")
        target[name] = value
        other = {"train.steps": "epochs", "train.epochs": "steps"}.get(key)
        if other and value is not None and f"train.{other}" not in changes:
            target.pop(other, None)
    return result


def _parse(text: str, where: str, as_json: bool = False) -> Any:
    yaml = YAML(typ="safe", pure=True)
    yaml.Constructor, yaml.max_depth = _ScalarsAsText, MAX_DEPTH + 1
    try:
        value = json.loads(text, object_pairs_hook=_unique_keys) if as_json else yaml.load(text)
    except (RecursionError, MaxDepthExceededError):
        raise JobError("recipe_invalid", f"{where} is nested more than {MAX_DEPTH} deep") from None
    except YAMLError as error:
        # Not str(error): it quotes the line, which may hold a secret URL.
        mark = getattr(error, "problem_mark", None)
        problem = str(getattr(error, "problem", None) or getattr(error, "reason", "not YAML")).split(" with value")[0]
        hint = " Indent with spaces, not tabs." if "\\t" in problem else ""
        line = f", line {mark.line + 1}" if mark else ""
        raise JobError("recipe_invalid", f"{where}{line}: {problem}.{hint}") from None
    except (ValueError, TypeError) as error:
        raise JobError("recipe_invalid", f"{where}: {error}") from None
    check_size(value)
    return value


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result: dict[str, Any] = {}
    for key, value in pairs:
        if key in result:
            raise ValueError(f"found duplicate key {key!r}")
        result[key] = value
    return result


def check_size(value: Any) -> None:
    """Counts values as they expand, because a few YAML aliases can stand for billions."""
    pending, seen = [(value, 0)], 0
    while pending:
        item, depth = pending.pop()
        seen += 1
        if seen > MAX_VALUES or depth > MAX_DEPTH:
            raise JobError("recipe_invalid", f"A recipe holds at most {MAX_VALUES} values, {MAX_DEPTH} deep")
        if isinstance(item, dict | list):
            pending += [(child, depth + 1) for child in (item.values() if isinstance(item, dict) else item)]


def _validate(raw: dict[str, Any]) -> Recipe:
    try:
        return Recipe.model_validate(raw)
    except ValidationError as error:
        problems: dict[str, list[str]] = {}
        for detail in error.errors():
            key, text = _explain(detail)
            problems.setdefault(key, []).append(text)
        lines = [f"{key or 'recipe'}: {', or '.join(dict.fromkeys(texts))}" for key, texts in problems.items()]
        raise JobError("recipe_invalid", listing("The recipe is not valid", lines)) from None


def _explain(detail: Any) -> tuple[str, str]:
    key = ".".join(str(part) for part in detail["loc"][:2])
    children = [name for name in setting_keys() if name.startswith(f"{key}.")]
    if detail["type"] == "extra_forbidden":
        return key, f"unknown setting{_suggestion(key)}"
    if detail["type"] == "missing" and len(detail["loc"]) <= 2:
        return (children[0] if children else key), "is required"
    if detail["type"] == "model_type" and children:
        return key, f"is a section: write `{key}: {{{children[0].partition('.')[2]}: ...}}`"
    text = detail["msg"].removeprefix("Value error, ").removeprefix("Input ")
    shown = isinstance(detail["input"], str | int | float) and not key.startswith("webhook")
    return key, f"{text} (got {str(detail['input'])[:80]!r})" if shown else text


def _suggestion(key: str) -> str:
    name = key.rpartition(".")[2].strip().lower().replace("-", "_")
    keys = [*setting_keys(), *Recipe.model_fields]
    same_name = [known for known in keys if known.rpartition(".")[2] == name]
    same_name.sort(key=lambda known: known.partition(".")[0] != key.partition(".")[0])
    guesses = [_KNOWN_AS[name]] if name in _KNOWN_AS else same_name or difflib.get_close_matches(key.lower(), keys, 1)
    return f"; did you mean {guesses[0]}?" if guesses else ""


def setting_keys() -> list[str]:
    """The dotted name of every setting."""
    keys = []
    for name, field in Recipe.model_fields.items():
        section = field.annotation
        if isinstance(section, type) and issubclass(section, BaseModel):
            keys += [f"{name}.{child}" for child in section.model_fields]
        else:
            keys.append(name)
    return keys
