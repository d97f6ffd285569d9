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

PEERS, HEALTHY, SLOW, SHARE = 5, 50, 20, 0.57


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
    """The benchmark that got the start refused, if one did."""
    with jobs.start({"job_id": name}, worker=name, OMP_NUM_THREADS="1") as child:
        if group:
            group.write_text(str(child.process.pid))
        if child.until("heartbeat", lambda data: data["phase"] in ("cache", "load")):
            return None
    return child.of("refused")[0]["host"]


with tempfile.TemporaryDirectory() as temporary, limited_group() as group:
    folder = Path(temporary)
    model, rows = models.language_model(folder / "model"), models.write_rows(folder / "rows.jsonl", models.sums(2))
    recipe = {"model": {"name": str(model)}, "data": {"source": str(rows)}, "train": {"steps": 1}}
    recipe["heartbeat"] = {"every_seconds": 0.5}
    jobs, healthy, slow = Fleet(folder, str(folder / "store"), recipe), [], []
    runs = [jobs.run({"job_id": f"peer-{n}"}, worker=f"peer-{n}", OMP_NUM_THREADS="1") for n in range(PEERS)]
    peers = [run.of("started")[0]["host"] for run in runs]
    for number in range(HEALTHY):
        healthy.append(start(jobs, f"healthy-{number}"))
        if len(slow) < (number + 1) * SLOW // HEALTHY:
            slow.append(start(jobs, f"slow-{number}", group))

usual = statistics.median(report["tflops"] for report in peers)
for name, starts in (("healthy", healthy), ("slow", slow)):
    speeds = sorted(f"{report['tflops'] / usual:.0%}" for report in starts if report)
    print(f"{name}: {len(speeds)} of {len(starts)} refused, at these shares of the peers' speed: {' '.join(speeds)}")
print(f"longest benchmark: {max(report['seconds'] for report in [*peers, *slow] if report)} s")
sys.exit(slow.count(None) > 1 or healthy.count(None) < HEALTHY - 1)
