"""A server without a device, in this process: all that happens to a job before and after it trains."""

import hashlib
import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import unquote

import pytest
from fastapi.testclient import TestClient

from tests.support.servers import Files, Receiver, eventually
from trainer import cancel_job, delete_job, job_status, list_jobs, resume_job
from trainer.events import make_event
from trainer.files import ignore
from trainer.job.blobs import publish
from trainer.job.claim import request_cancel
from trainer.job.index import update_index
from trainer.job.layout import RESULT, Job
from trainer.job.published import record_snapshot
from trainer.job.queue import read_ticket
from trainer.job.records import Claim, Ending
from trainer.recipe.stored import from_stored
from trainer.serving.payload import Terms
from trainer.serving.server import downloads, service
from trainer.serving.server.http import make_app
from trainer.serving.server.job_queue import JobQueue
from trainer.sources.guard import Guard
from trainer.store import open_store
from trainer.supervisor.transfer.job_identity import JobIdentity
from trainer.supervisor.transfer.stored_inputs import Received

TOKEN = "the-api-token"
ROWS = b"".join(json.dumps({"prompt": f"{n}+1", "completion": str(n + 1)}).encode() + b"\n" for n in range(5))
OTHER_ROWS = ROWS.replace(b"+1", b"-1")
TASK = """
model: {name: org/model}
data: {source: '%s/${file}', caption: '${caption?}'}
webhook: {url: '%s'}
labels: {app: photos, plan: '${plan?}'}
samples: {prompts: [first, '${prompt?}', 'a ${style?} photo']}
"""


@pytest.fixture
def web(stack):
    """Every link to /rows.jsonl is signed, and one may name another file or have expired."""

    def rows(request):
        is_expired = "expired" in request.path or files.has_expired
        request.reply(403) if is_expired else request.reply(200, OTHER_ROWS if "other" in request.path else ROWS)

    files = stack.enter_context(Files({"/rows.jsonl": rows, "/moved.jsonl": ROWS, "/bad.jsonl": b"{"}))
    files.has_expired = False
    return files


@pytest.fixture
def receiver(stack):
    return stack.enter_context(Receiver())


@pytest.fixture
def start(stack, monkeypatch, tmp_path, web, receiver):
    monkeypatch.setattr(service, "device_environments", list)
    monkeypatch.setenv("TRAIN_LORA_API_TOKEN", TOKEN)
    (tmp_path / "photos.yaml").write_text(TASK % (web.url, receiver.url))

    def start(hosts=("127.0.0.1",), max_queued=1000, store=str(tmp_path / "runs"), **limits):
        app = make_app(service.Service(Terms(store, Guard(hosts=hosts, **limits), tmp_path), max_queued), TOKEN)
        return stack.enter_context(TestClient(app, headers={"authorization": f"Bearer {TOKEN}"}))

    return start


@pytest.fixture
def send(web):
    def send(api, job_id, path="/rows.jsonl?signature=1", **more):
        recipe = {"job_id": job_id, "model": {"name": "org/model"}, "data": {"source": web.url + path}}
        return api.post("/run", json={"input": recipe | more})

    return send


def output(api, job_id):
    return api.get(f"/status/{job_id}").json()["output"]


def received_ticket(job_id):
    return eventually(lambda: (ticket := read_ticket(open_store("runs"), job_id)).received and ticket)


def test_a_link_may_expire_once_its_job_is_accepted(start, send, web, llama, tmp_path):
    api = start()
    send(api, "job")
    ticket, web.has_expired = received_ticket("job"), True
    recipe = from_stored(ticket.recipe | {"model": {"name": str(llama)}})

    def frozen(folder):
        identity = JobIdentity(recipe, open_store("runs"), tmp_path / folder, received=Received.of(ticket))
        return identity.inputs.describe(ignore)

    assert (frozen("copy").samples, len(web.seen)) == (5, 1)
    web.has_expired = False
    Path("runs/datasets", f"{ticket.received['dataset']}.tar").unlink()
    assert (frozen("source").dataset, len(web.seen)) == (ticket.received["dataset"], 2)


@pytest.mark.parametrize(("path", "code"), [("/bad.jsonl", "data_invalid"), ("/rows.jsonl?expired", "source_missing")])
def test_bad_data_is_reported_without_a_device_and_may_be_corrected(start, send, receiver, path, code):
    api, more = start(), {"labels": {"customer": 42}, "webhook": {"url": receiver.url}}
    assert send(api, "job", path, **more).json()["status"] == "IN_QUEUE"
    [event] = eventually(lambda: receiver.events)
    assert (event["type"], event["data"]["error"]["code"]) == ("job.invalid", code)
    assert event["data"]["labels"] == output(api, "job")["labels"] == {"customer": "42"}
    assert api.get("/stream/job").json()["stream"] == [{"output": event}]
    assert eventually(lambda: list_jobs(states="invalid"))[0]["error"]["code"] == code
    assert send(api, "job", **more).json()["status"] == "IN_QUEUE"
    assert received_ticket("job").received["samples"] == 5


def test_a_queued_job_is_known_by_its_content(start, send, web):
    api = start()
    send(api, "job")
    paths = {"/rows.jsonl?signature=2": 200, "/moved.jsonl": 200, "/rows.jsonl?other": 409, "/missing.jsonl": 409}
    assert {path: send(api, "job", path).status_code for path in paths} == paths
    assert send(api, "job", "/rows.jsonl?expired").status_code == 422
    assert send(api, "job", train={"seed": 1}).status_code == 409
    web.has_expired = True
    assert send(api, "job").json()["output"]["queue_position"] == 1


def test_a_slow_source_holds_up_no_request_and_a_full_queue_takes_no_more(start, send, web):
    api, is_released = start(max_queued=6), threading.Event()
    web.paths["/slow.jsonl"] = lambda request: is_released.wait(60) and request.reply(200, ROWS)
    with ThreadPoolExecutor(10) as pool:
        answers = list(pool.map(lambda n: send(api, f"job-{n}", "/slow.jsonl").status_code, range(10)))
    assert sorted(answers) == [200] * 6 + [429] * 4
    is_released.set()
    assert all(received_ticket(row["job_id"]) for row in api.get("/jobs").json())


def test_a_job_that_ends_in_the_queue_can_be_queued_again_with_its_tasks_grants(start, receiver, web):
    api = start(hosts=())
    for job_id, more in (("first", {}), ("brief", {"policy": {"ttl": 1000}}), ("last", {})):
        task = {"task": "photos", "job_id": job_id, "file": "rows.jsonl?signature=hush", "labels": {"customer": "42"}}
        api.post("/run", json={"input": task, **more})
    grants = received_ticket("first").grants
    assert api.post("/cancel/first").json()["status"] == "CANCELLED"
    eventually(lambda: len(receiver.events) == 2)
    assert [event["data"]["labels"] for event in receiver.events] == [{"app": "photos", "customer": "42"}] * 2
    assert not [path for path in Path("runs/jobs").rglob("*.json") if "hush" in path.read_text()]
    assert "/retry/first" in resume_job("first", force=True).error["message"]

    web.has_expired = True
    assert api.post("/retry/first").json()["output"]["queue_position"] == 2
    assert api.post("/run", json={"input": {"job_id": "brief"}}).json()["output"]["queue_position"] == 3
    assert [received_ticket(job_id).grants for job_id in ("first", "brief")] == [grants] * 2
    assert [job_status(job_id)["queue_position"] for job_id in ("last", "first", "brief")] == [1, 2, 3]
    assert api.post("/retry/first").status_code == 409


def test_a_restarted_server_answers_truly_before_it_has_read_its_queue(start, send, monkeypatch):
    first, is_released, read = start(), threading.Event(), JobQueue._read
    for job_id in ("b", "a"):
        send(first, job_id)
    monkeypatch.setattr(JobQueue, "_read", lambda self, job_id: is_released.wait(60) and read(self, job_id))
    api = start(max_queued=3)
    assert [send(api, job_id).status_code for job_id in ("c", "d", "a")] == [200, 429, 200]
    for _ in range(2):
        assert api.get("/health").json()["jobs"]["inQueue"] == 3
        assert [row["queue_position"] for row in api.get("/jobs").json()] == [2, 1, 3]
        is_released.set()
        eventually(lambda: not api.app.state.service.dispatcher.queue.unread)


def test_a_tasks_optional_variables_leave_their_settings_out(start):
    api, task = start(), {"task": "photos", "file": "rows.jsonl"}
    api.post("/run", json={"input": task | {"job_id": "least", "prompt": None, "caption": ""}})
    api.post("/run", json={"input": task | {"job_id": "most", "prompt": "${plan?}", "style": "red", "plan": "pro"}})
    least, most = (from_stored(read_ticket(open_store("runs"), job_id).recipe) for job_id in ("least", "most"))
    assert (least.samples.prompts, least.labels, least.data.caption) == (["first", "a  photo"], {"app": "photos"}, None)
    assert (most.samples.prompts, most.labels["plan"]) == (["first", "${plan?}", "a red photo"], "pro")
    assert "${file}" in api.post("/run", json={"input": {"task": "photos"}}).json()["detail"]


def test_a_webhook_hears_only_the_types_that_it_chose(start, send, receiver):
    api = start()
    for job_id, types in (("deaf", ["job.succeeded"]), ("by-command", ["succeeded"]), ("told", ["job.cancelled"])):
        send(api, job_id, webhook={"url": receiver.url, "events": types})
        assert cancel_job(job_id).outcome == "cancelled" if "command" in job_id else api.post(f"/cancel/{job_id}")
    eventually(lambda: receiver.events and not open_store("runs").list("private/"))
    assert [event["data"]["job_id"] for event in receiver.events] == ["told"]
    assert send(api, "typo", webhook={"url": receiver.url, "events": ["job.done"]}).status_code == 422


def test_jobs_are_listed_in_pages_and_deleted_with_their_data(start, send, s3):
    api = start(store=s3)
    for number in range(5):
        send(api, f"job-{number}", labels={"customer": number % 2})
    page = api.get("/jobs", params={"label": "customer=0", "limit": 2})
    rows = page.json() + api.get("/jobs" + page.links["next"]["url"]).json()
    assert [(row["job_id"], row["queue_position"]) for row in rows] == [("job-4", 5), ("job-2", 3), ("job-0", 1)]
    assert [api.get(f"/jobs?{query}").status_code for query in ("state=done", "label=x", "since=today")] == [422] * 3

    eventually(lambda: all(read_ticket(open_store(s3), f"job-{number}").received for number in range(5)))
    assert api.delete("/jobs/job-0").json()["error"]["code"] == "job_in_use"
    for number in range(5):
        api.post(f"/cancel/job-{number}")
        assert open_store(s3).list("datasets/")
        assert api.get("/counts").json().items() >= {"cancelled": 1, "queued": 4 - number}.items()
        assert api.delete(f"/jobs/job-{number}").json()["jobs"] == [f"job-{number}"]
    assert [api.get("/status/job-0").status_code, api.delete("/jobs/job-0").status_code] == [404, 404]
    assert open_store(s3).list("") == []


def test_a_job_whose_cancel_was_cut_short_is_deleted_with_all_that_it_was_ever_sent(start):
    api, store = start(), open_store("runs")
    for content in (b"{", ROWS):
        source = api.put("/uploads/rows.jsonl", content=content).json()["uri"]
        api.post("/run", json={"input": {"job_id": "job", "model": {"name": "org/model"}, "data": {"source": source}}})
        eventually(lambda: not (ticket := read_ticket(store, "job")) or ticket.received)
    request_cancel(Job(store, "job"))
    assert api.delete("/jobs/job").is_success
    assert store.list("") == []


def test_an_upload_is_a_source_within_its_limits(start):
    api = start(max_bytes=len(ROWS))
    uri = api.put("/uploads/Zoë (2).jsonl", content=ROWS).json()["uri"]
    api.post("/run", json={"input": {"job_id": "job", "model": {"name": "org/model"}, "data": {"source": uri}}})
    assert received_ticket("job").received["samples"] == 5
    bodies = {"big.zip": iter([ROWS, b"+"]), "empty.zip": b"", ".hidden": ROWS, "ë" * 101: ROWS}
    assert [api.put(f"/uploads/{name}", content=body).status_code for name, body in bodies.items()] == [
        413,
        422,
        422,
        422,
    ]
    assert api.put("/uploads/form.zip", files={"file": b"a"}).status_code == 415
    assert len(open_store("runs").list("uploads/")) == 1


def finished_job(store, content):
    """With a sample, and snapshots as this release and the first store them. That of step 3 was cut short."""
    job, claim = Job(store, "job"), Claim(1, hashlib.sha256(content).hexdigest()[:12], "worker", {}, time.time(), 5)
    job.settle("claim-000001.json", claim.encode())

    def put(folder, name, data=content):
        Path(name).write_bytes(data)
        return publish(job, job.key(folder, claim.attempt, name), Path(name))

    record_snapshot(job, 1, claim.attempt, [put("snapshots/000000001", "adapter.safetensors", b"first")])
    for folder, name in (("2", "adapter.safetensors"), ("2", "README.md"), ("3", "adapter.safetensors")):
        put(f"snapshots/00000000{folder}", name, b"later")
    put("samples", "000000001-0.png", b"picture")
    artifacts = [put("artifacts", "adapter.safetensors")]
    event = make_event("succeeded", job_id="job", attempt=1, seq=2, step=4, artifacts=artifacts)
    job.settle(RESULT, Ending("succeeded", event).encode())
    return artifacts[0]


@pytest.mark.parametrize("kind", ["folder", "bucket"])
def test_files_stream_by_name_step_range_and_signed_link(start, monkeypatch, kind, s3, tmp_path):
    monkeypatch.setattr(downloads, "BLOCK_BYTES", 100)
    store, content = open_store(s3 if kind == "bucket" else "runs"), bytes(range(256))
    weights, api, path = finished_job(store, content), start(store=store.location), "/artifacts/job/adapter.safetensors"
    assert [snapshot["step"] for snapshot in output(api, "job")["snapshots"]] == [1, 2]
    found = [api.get(path + query).content for query in ("", "?step=1", "?step=2", "?step=4")]
    assert found == [content, b"first", b"later", content]
    assert api.get("/artifacts/job/000000001-0.png").content == b"picture"
    assert [api.get(other).status_code for other in (f"{path}?step=3", "/artifacts/job/summary.json")] == [404, 404]
    parts = [api.get(path, headers={"range": f"bytes={part}"}) for part in ("90-209", "-6", "250-", "256-")]
    assert [part.content for part in parts[:3]] == [content[90:210], content[-6:], content[250:]]
    assert [part.status_code for part in parts] == [206, 206, 206, 416]

    link, nobody = api.get("/link/job/adapter.safetensors?step=1").json()["url"], {"authorization": ""}
    assert api.get(link, headers=nobody).content == b"first"
    others = [path, link.replace("step=1", "step=2"), link.replace("expires=", "expires=1"), f"/status/job?{link[35:]}"]
    assert [api.get(other, headers=nobody).status_code for other in others] == [401] * 4
    with monkeypatch.context() as later:
        later.setattr("trainer.job.links.LINK_SECONDS", -1)
        assert api.get(api.get("/link/job/adapter.safetensors").json()["url"], headers=nobody).status_code == 401

    store.put(weights["key"], content[::-1])
    with pytest.raises(Exception, match=r"does not match its hash|response already started"):
        api.get(path)
    delete_job("job", store=store.location)  # behind the server's back
    assert [api.get(other).status_code for other in ("/status/job", path)] == [404, 404]
    finished_job(store, b"trained again")
    assert api.get(path).content == b"trained again"


def test_a_known_success_costs_one_request_and_still_shows_a_deletion(start, s3, proxy, monkeypatch):
    def succeed(content):
        finished_job(store, content)
        update_index(Job(store, "job"))
        return hashlib.sha256(content).hexdigest()

    store = open_store(s3)
    digest = succeed(b"first")
    with monkeypatch.context() as patch:
        patch.setenv("AWS_ENDPOINT_URL", proxy.url)
        api = start(store=s3)
    first = output(api, "job")
    proxy.seen.clear()
    time.sleep(0.02)
    again = output(api, "job")
    assert [path.rpartition("/")[2] for _, path, _ in proxy.seen if "job/" in unquote(path)] == ["summary.json"]
    assert again.pop("seconds_since_heartbeat") > first.pop("seconds_since_heartbeat")
    assert (again, again["artifacts"][0]["sha256"]) == (first, digest)

    delete_job("job", store=s3)  # behind the server's back, as is what follows
    digest = succeed(b"second")
    assert output(api, "job")["artifacts"][0]["sha256"] == digest
    delete_job("job", store=s3)
    assert api.get("/status/job").status_code == 404
