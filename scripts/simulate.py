"""Runs the protocol simulation over many schedules: python -m scripts.simulate [COUNT]"""

import sys
import tempfile
from collections import Counter
from pathlib import Path

from tests.support.simulation import simulate

schedules = int(sys.argv[1]) if sys.argv[1:] else 10_000
counts, broken = Counter(), []
with tempfile.TemporaryDirectory() as folder:
    for seed in range(schedules):
        try:
            counts += simulate(seed, Path(folder))
        except AssertionError as error:
            broken.append(seed)
            print(f"seed {seed}: {error}")
print(f"{schedules} schedules, {len(broken)} with a broken promise: {dict(counts)}")
sys.exit(bool(broken))
