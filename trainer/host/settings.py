"""Settings of the machine, which come from the environment."""

import math
import os

from trainer.errors import JobError


def number_from_environment(name: str, default: float) -> float:
    try:
        number = float(os.environ.get(name) or default)
    except ValueError:
        number = math.nan
    if not 0 <= number < math.inf:
        raise JobError("setup_invalid", f"{name} must be a number that is 0 or more, and is {os.environ[name]!r}")
    return number
