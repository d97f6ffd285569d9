from collections import Counter

import pytest

from tests.support.simulation import simulate
from trainer.job import checkpoints


def test_the_protocol_keeps_its_promises(tmp_path):
    counts = sum((simulate(seed, tmp_path) for seed in range(300)), Counter())
    assert all(counts[kind] for kind in ("deaths", "freezes", "lost answers", "busy", "superseded", "max_attempts"))


def test_the_simulation_catches_careless_pruning(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoints, "expendable", lambda found, newest, *_: [ref for ref in found if ref != newest])
    with pytest.raises(AssertionError):
        for seed in range(1000):
            simulate(seed, tmp_path)
