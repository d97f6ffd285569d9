import json
import re
from datetime import UTC, datetime
from pathlib import Path

from fastapi.testclient import TestClient

from scripts.reference import pages

ROOT = Path(__file__).parents[2]


def test_the_generated_pages_are_current():
    generated = pages()
    assert generated
    assert {path: path.read_text() for path in generated} == generated


def test_links_between_pages_lead_somewhere():
    written = [ROOT / "README.md", *ROOT.glob("docs/**/*.md"), *ROOT.glob("deploy/*.md")]
    links = [page.parent / link for page in written for link in re.findall(r"\]\(([^)#:]+)[)#]", page.read_text())]
    assert ROOT / "docs/guarantees.md" in links
    assert [link for link in links if not link.exists()] == []


def test_the_webhook_receiver_takes_only_what_is_signed(monkeypatch):
    monkeypatch.setenv("TRAIN_LORA_WEBHOOK_SECRET", "whsec_a2V5")
    exec(re.search(r"(?s)```python(.*?)```", (ROOT / "docs/events.md").read_text())[1], example := {})
    body, now = json.dumps({"type": "job.succeeded", "data": {"job_id": "dog", "artifacts": []}}), datetime.now(UTC)
    headers = {"webhook-id": "1", "webhook-timestamp": str(int(now.timestamp()))}
    headers["webhook-signature"] = example["signer"].sign("1", now, body)
    post = TestClient(example["app"]).post
    assert [post("/hook", content=text, headers=headers).status_code for text in (body + " ", body)] == [401, 200]
    assert example["adapters"] == {"dog": []}
