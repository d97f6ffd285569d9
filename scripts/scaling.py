"""Time and memory at ten times the rows, steps and stored jobs, on a tiny model and S3: python -m scripts.scaling"""

import json
import os
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from scripts.benchmark.runs import Run
from tests.support import models
from tests.support.jobs import command
from tests.support.servers import AWS, BUCKET, s3_server
from trainer.store import open_store

with tempfile.TemporaryDirectory() as name, s3_server(f"{name}/s3") as url:
    folder, location = Path(name), f"s3://{BUCKET}"
    os.environ |= AWS | {"AWS_ENDPOINT_URL": url, "TRAIN_LORA_WORKDIR": f"{name}/work", "TRAIN_LORA_STORE": location}
    model, store = models.language_model(folder / "model"), open_store(location)

    def train(job_id, rows, steps):
        source = models.write_rows(folder / "rows.jsonl", models.sums(rows))
        recipe = {"model": {"name": str(model)}, "data": {"source": str(source)}, "train": {"steps": steps}}
        (path := folder / "recipe.json").write_text(json.dumps(recipe | {"job_id": job_id}))
        return Run([sys.executable, "-m", "trainer", path, "--json"])

    for rows in (5_000, 50_000):
        run = train(f"rows-{rows}", rows, 200)
        print(f"{rows} rows: {run.ready:.1f} s to start, {1000 * run.per_step:.1f} ms a step, {run.gigabytes:.2f} GB")

    for steps in (500, 5_000):
        run = train(job_id := f"steps-{steps}", 100, steps)
        store.delete(f"jobs/{job_id}/control/result.json")  # as if it had died before its result
        resumed = train(job_id, 100, steps)
        assert resumed.values("started", "from_step") == [steps]
        print(
            f"{steps} steps: {run.training:.1f} s, {run.gigabytes:.2f} GB; {resumed.ready:.1f} s to resume at the last"
        )

    records = {entry.key: store.get(entry.key) for entry in store.list("jobs/rows-5000/control/")}
    for jobs in (100, 1000):
        copies = [(key.replace("rows-5000", f"copy-{n}"), data) for n in range(jobs) for key, data in records.items()]
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(store.put, *zip(*copies, strict=True)))
        began = time.monotonic()
        assert len(json.loads(command("list", "--json").stdout)) > jobs
        listing, run = time.monotonic() - began, train(f"among-{jobs}", 100, 5)
        print(f"{jobs} stored jobs: {listing:.1f} s to list them, {run.ready:.1f} s to start another")
