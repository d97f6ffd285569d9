"""Tiny models of further families. Each file here has a dictionary `TINY`, from names to `Tiny`.

Each is killed and resumed in a real worker, on the CPU and on a card. The tests that take `family_job` are repeated for
them on a real GPU, or with EVERY_FAMILY=1 in the environment.
"""

import os
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

from tests.support.gathering import gathered

EVERY_FAMILY = os.environ.get("EVERY_FAMILY") == "1"


class Tiny(NamedTuple):
    """How to write a model, and what a small job on it needs."""

    write: Callable  # writes the model into a folder, and returns that
    # Given the test's folder, where `photos` is written already, it writes any other data. It returns what to change,
    # by dotted name, in a job on those photos at 32 pixels, with any `samples` settings that a prompt needs.
    settings: Callable = lambda folder: {}
    is_variant: bool = False  # of another entry, so that only its own tests use it, unless EVERY_FAMILY is set


@cache
def tiny_models():
    return gathered(__name__, "TINY")


def further_families():
    return [name for name, tiny in tiny_models().items() if EVERY_FAMILY or not tiny.is_variant]
