"""Fills `${name}` into parsed values, so that a variable can never change a recipe's structure.

`${name?}` may have no value. A setting or an item that holds nothing else is then left out.
"""

import json
import re
from collections.abc import Mapping
from functools import partial
from typing import Any

from trainer.recipe.documents import MAX_CHARACTERS, check_size, too_large

_PLACEHOLDER = re.compile(r"\$(\$)?\{(\w+)(\?)?\}")
MAX_PLACEHOLDERS = 100


def fill_variables(raw: dict[str, Any]) -> dict[str, Any]:
    variables, inserted = raw["variables"], 0
    is_left_out = partial(is_omitted, variables=variables)

    def replace(match: re.Match[str], where: str) -> str:
        nonlocal inserted
        escaped, name, is_optional = match.groups()
        if escaped:
            return match[0][1:]
        if variables.get(name) is None:
            if is_optional:
                return ""
            raise ValueError(f"{where} uses ${{{name}}}, which has no value under `variables`")
        text = str(variables[name])
        inserted += len(text)
        if inserted > MAX_CHARACTERS:
            raise too_large()
        return text

    def fill(value: Any, where: str) -> Any:
        if isinstance(value, str):
            if value.count("${") > MAX_PLACEHOLDERS:
                raise ValueError(f"{where} uses more than {MAX_PLACEHOLDERS} variables")
            return _PLACEHOLDER.sub(lambda match: replace(match, where), value)
        if isinstance(value, dict):
            return {key: fill(item, f"{where}.{key}") for key, item in value.items() if not is_left_out(item)}
        return [fill(item, where) for item in value if not is_left_out(item)] if isinstance(value, list) else value

    filled = {key: fill(value, key) for key, value in raw.items() if key != "variables" and not is_left_out(value)}
    filled["variables"] = {name: value for name, value in variables.items() if value is not None}
    check_size(filled)
    return filled


def is_omitted(value: Any, variables: Mapping[str, Any]) -> bool:
    """Whether it is an optional variable alone, and that has no value."""
    match = _PLACEHOLDER.fullmatch(value) if isinstance(value, str) else None
    return bool(match and match[3] and not match[1] and variables.get(match[2]) in (None, ""))


def variable_names(value: Any) -> set[str]:
    """The variables that a recipe, or one of its values, declares or uses."""
    used = {name for escaped, name, _ in _PLACEHOLDER.findall(json.dumps(value, default=str)) if not escaped}
    return used | set(value.get("variables") or ()) if isinstance(value, dict) else used


def escape_variables(settled: dict[str, Any]) -> dict[str, Any]:
    """Writes each `${name}` in a filled recipe as `$${name}`, so that filling it again changes nothing."""
    text = json.dumps(settled, ensure_ascii=False)
    return json.loads(re.sub(r"\$\{\w+\??\}", lambda match: f"${match[0]}", text))
