"""50 clients poll /status on a server with 1,000 stored jobs and one training: python -m scripts.status_load

Each client asks about a random job, waits PAUSE seconds (the argument; default 0) and asks again, for 30 s.
"""

import asyncio
import json
import os
import random
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.support import models
from tests.support.platform import Api
from tests.support.servers import AWS, BUCKET, s3_server
from trainer import run_job
from trainer.job.layout import Job
from trainer.job.summary import marks_of, read_summary
from trainer.store import open_store

JOBS, CLIENTS, SECONDS = 1000, 50, 30
pause = float(sys.argv[1]) if sys.argv[1:] else 0


async def poll(port, names, seed, times):
    """On a bare socket, so that the clients take little of the cores that they share with the server."""
    draw, deadline = random.Random(seed), time.monotonic() + SECONDS
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    await asyncio.sleep(draw.uniform(0, pause))
    while (began := time.monotonic()) < deadline:
        writer.write(f"GET /status/{(name := draw.choice(names))} HTTP/1.1\r\nhost: localhost\r\n\r\n".encode())
        head = await reader.readuntil(b"\r\n\r\n")
        body = await reader.readexactly(int(head.split(b"content-length: ")[1].split()[0]))
        times.append(time.monotonic() - began)
        assert head.startswith(b"HTTP/1.1 200") and json.loads(body)["id"] == name, head + body
        await asyncio.sleep(pause)


async def load(port, names):
    times = []
    await asyncio.gather(*(poll(port, names, seed, times) for seed in range(CLIENTS)))
    return times


def fill(store, recipe):
    """With copies of one real job's records."""
    assert run_job(recipe | {"job_id": "original", "store": store.location}).outcome == "succeeded"
    records = {e.key: store.get(e.key) for e in store.list("jobs/original/") if e.key.endswith(".json")}
    names = [f"job-{number}" for number in range(JOBS)]

    def copy(name):
        for key, data in records.items():
            store.put(key.replace("original", name), data.replace(b"original", name.encode()))
        for key in marks_of(name, read_summary(Job(store, name))):  # or the server would index them while it is timed
            store.put(key, b"")

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(copy, names))
    return names


with tempfile.TemporaryDirectory() as temporary, s3_server(f"{temporary}/s3") as url:
    folder = Path(temporary)
    os.environ |= AWS | {"AWS_ENDPOINT_URL": url}
    rows = models.write_rows(folder / "rows.jsonl", models.sums(7))
    recipe = models.small_job(models.language_model(folder / "model"), rows) | {"checkpoint": {}, "heartbeat": {}}
    for kind, location in (("folder", str(folder / "store")), ("S3", f"s3://{BUCKET}")):
        names = fill(open_store(location), recipe)
        with Api(folder / kind, {"TRAIN_LORA_STORE": location, "TRAIN_LORA_ALLOW_PATHS": temporary}) as api:
            api.http.post("/run", json={"input": recipe | {"job_id": "live", "train": {"steps": 10**6}}})
            api.until("live", lambda answer: answer["output"]["step"])
            times = asyncio.run(load(api.port, [*names, *["live"] * 100]))
            assert api.status("live")["status"] == "IN_PROGRESS"
        cuts = [f"{statistics.quantiles(times, n=100)[at - 1] * 1000:.0f} ms" for at in (50, 95, 99)]
        print(f"{kind}: {len(times)} answers, no error; median, 95th and 99th percentile: {', '.join(cuts)}")
