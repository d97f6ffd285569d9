"""How often the host gate refuses a host held to 57% speed, and a healthy one: python -m scripts.gate_trial

Each start is a real job on one thread, ended once the gate has ruled. The slow ones run in a cgroup that this
script makes and removes, so it needs root. Leave the machine otherwise idle.
"""

import os
import statistics
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

from tests.support import models
from tests.support.jobs import Fleet
from tests.support.servers import eventually

PEERS, HEALTHY, SLOW, SHARE = 3, 50, 20, 0.57


@contextmanager
def limited_group():
    root = Path("/sys/fs/cgroup")
    v1 = (root / "cpu/cpu.cfs_quota_us").exists()
    (group := (root / "cpu" if v1 else root) / f"train-lora-trial-{os.getpid()}").mkdir()
    try:
        (group / ("cpu.cfs_quota_us" if v1 else "cpu.max")).write_text(str(round(SHARE * 100_000)))
        yield group / "cgroup.procs"
    finally:
        eventually(lambda: not (group / "cgroup.procs").read_text())
        group.rmdir()


def start(jobs, name, group=None):
    """Whether the start was refused, and its benchmark."""
    with jobs.start({"job_id": name}, worker=name, OMP_NUM_THREADS="1") as child:
        if group:
            group.write_text(str(child.process.pid))
        event = next(event for event in child if event["type"] in ("job.started", "job.refused"))
        child.finish()
    return event["type"] == "job.refused", event["data"]["host"]


with tempfile.TemporaryDirectory() as temporary, limited_group() as group:
    folder = Path(temporary)
    model, rows = models.language_model(folder / "model"), models.write_rows(folder / "rows.jsonl", models.sums(2))
    recipe = {"model": {"name": str(model)}, "data": {"source": str(rows)}, "train": {"steps": 1}}
    jobs, healthy, slow = Fleet(folder, str(folder / "store"), recipe), [], []
    for number in range(PEERS):
        start(jobs, f"peer-{number}")
    for number in range(HEALTHY):
        healthy.append(start(jobs, f"healthy-{number}"))
        if len(slow) < (number + 1) * SLOW // HEALTHY:
            slow.append(start(jobs, f"slow-{number}", group))

usual = statistics.median(report["tflops"] for _, report in healthy)
for name, starts in (("healthy", healthy), ("slow", slow)):
    speeds = sorted(report["tflops"] / usual for _, report in starts)
    print(
        f"{name}: {sum(refused for refused, _ in starts)} of {len(starts)} refused; speed {speeds[0]:.0%} to "
        f"{speeds[-1]:.0%} of the healthy median; longest benchmark {max(r['seconds'] for _, r in starts)} s"
    )
sys.exit(sum(refused for refused, _ in slow) < SLOW - 1 or sum(refused for refused, _ in healthy) > 1)
