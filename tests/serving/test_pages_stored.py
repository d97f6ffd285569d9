"""The pages in a browser, over jobs that are written straight into a store. The server has no device to run them."""

import socket
import threading
from pathlib import Path
from types import SimpleNamespace

import httpx
import numpy
import pytest
import uvicorn
from playwright.sync_api import expect

from tests.support.browser import MARKUP, PHONE, downloaded, lines_of, rows_of, watched_page
from tests.support.servers import eventually
from tests.support.stored_jobs import KILLED, WEIGHTS, StoredJob
from trainer import delete_job
from trainer.contracts.host_report import Report
from trainer.datasets.clips.video import Video, save_sample
from trainer.errors import CODES
from trainer.host.ledger import Ledger
from trainer.host.verdict import Verdict
from trainer.report.page import report_page
from trainer.serving.payload import Terms
from trainer.serving.server import service
from trainer.serving.server.http import make_app
from trainer.store import open_store

pytestmark = pytest.mark.slow
in_a_folder = pytest.mark.parametrize("store", ["runs"], indirect=True)  # for many jobs, which S3 is slow to take

TOKEN = "a token of this test"
MENDABLE_FAILURES = {"max_attempts", "no_fit_host", "out_of_memory"}

# Elements that stick out of the window, and words that are broken over two lines. Samples may scroll sideways.
MISFITS = """() => {
  const found = [...document.querySelectorAll("body *:not(.grid, .grid *, .plot *)")]
    .filter((element) => element.getBoundingClientRect().right > innerWidth).map((element) => element.outerHTML);
  const walker = document.createTreeWalker(document.querySelector("main"), NodeFilter.SHOW_TEXT);
  while (walker.nextNode()) {
    for (const word of walker.currentNode.data.matchAll(/\\w+/g)) {
      const range = new Range();
      range.setStart(walker.currentNode, word.index);
      range.setEnd(walker.currentNode, word.index + word[0].length);
      if (new Set([...range.getClientRects()].map(({ top }) => top)).size > 1) found.push(word[0]);
    }
  }
  return found;
}"""

SHOWN = """(video) => {
  const pen = new OffscreenCanvas(1, 1).getContext("2d");
  pen.drawImage(video, 0, 0, 1, 1);
  return [video.videoWidth, video.videoHeight, video.duration, [...pen.getImageData(0, 0, 1, 1).data.slice(0, 3)]];
}"""


@pytest.fixture
def page(browser):
    with watched_page(browser) as page:
        page.add_init_script(f"location.protocol === 'http:' && sessionStorage.setItem('token', '{TOKEN}')")
        yield page


@pytest.fixture
def store(request, s3):
    return open_store(getattr(request, "param", s3))


@pytest.fixture
def site(store, operator, monkeypatch):
    monkeypatch.setenv("TRAIN_LORA_RECIPES", operator["TRAIN_LORA_RECIPES"])
    monkeypatch.setenv("TRAIN_LORA_API_TOKEN", TOKEN)
    monkeypatch.setattr(service, "device_environments", list)
    app = make_app(service.Service(Terms.from_environment(store.location)), TOKEN)
    server = uvicorn.Server(uvicorn.Config(app, log_config=None))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        with httpx.Client(base_url=url, headers={"authorization": f"Bearer {TOKEN}"}, timeout=120) as http:
            yield SimpleNamespace(url=url, http=http)
        server.should_exit = True
        thread.join()


def button(place, name):
    return place.get_by_role("button", name=name, exact=True)


def row(page, job_id):
    return page.get_by_role("row").filter(has=page.get_by_role("link", name=job_id, exact=True))


def expect_listed(page, job_ids):
    expect(page.locator(".jobs .name a")).to_have_text(job_ids)


def refresh(page):
    """What the page does by itself every few seconds."""
    page.evaluate("refresh()")


def with_samples(store, job_id, steps=(10, 20), scale=1, **options):
    job = StoredJob(store, job_id, steps[-1], **options).begin()
    for step in steps:
        job.train(step, lambda step: scale / step).validate(scale / step).sample("a dog")
        job.sample(MARKUP, text=f"{job_id} at {step}").snapshot(f"{job_id} at {step}".encode())
    return job


def test_a_queued_job_is_cancelled_resumed_and_deleted(site, page, request_body):
    page.goto(site.url)
    expect(page.locator("main")).to_contain_text(f"train-lora submit recipe.yaml --to {site.url}")

    assert site.http.post("/run", json=request_body).is_success
    job = row(page, "dev-test-12")
    expect(job).to_contain_text("number 1 in the queue")
    held = []
    page.route("**/cancel/*", lambda route: held.append(route), times=1)
    button(job, "Cancel").click()
    expect(button(job, "Cancelling…")).to_be_visible()  # before the server has answered
    eventually(lambda: page.wait_for_timeout(10) or held)[0].continue_()
    expect(job.locator(".badge")).to_have_text("cancelled")
    button(job, "Resume").click()
    expect(job.locator(".badge")).to_have_text("queued")

    job.get_by_role("link").click()
    button(page.locator("header"), "Cancel").click()
    expect(page.locator(".banner")).to_contain_text("Press Resume to start it from the beginning.")
    button(page, "Delete").click()
    expect(page.get_by_role("heading", name="No jobs yet")).to_be_visible()
    page.go_back()
    expect(page.locator(".banner")).to_contain_text("There is no job dev-test-12")


def test_a_killed_job_says_what_happened_and_waits_its_turn_when_resumed(site, store, page):
    job = StoredJob(store, "dog").begin(KILLED).train(9).beat(phase="validate").train(150).save().train(171)
    Path("report.html").write_text(report_page(job.job, None), encoding="utf-8")
    page.goto(Path("report.html").absolute().as_uri())
    expect(page.locator(".banner code")).to_have_text("train-lora resume dog")
    expect(page.locator("header button")).to_have_count(0)

    page.goto(f"{site.url}/#job/dog")
    banner = page.locator(".banner")
    expect(banner).to_be_in_viewport()
    for words in ("The process died", "last heard from on", "at step 171", "Step 150 is saved", "Press Resume"):
        expect(banner).to_contain_text(words)
    assert "validat" not in page.locator("header").inner_text()
    assert rows_of(page, ".attempts")[0][4] == "0 to 171, 150 saved"

    button(page, "Resume").click()
    expect(page.locator("header .badge")).to_have_text("queued")
    expect(banner).to_contain_text("Queued again")
    page.get_by_role("link", name="Jobs").click()
    expect(row(page, "dog").locator(".badge")).to_have_text("queued")
    assert row(page, "dog").locator("progress").evaluate("bar => bar.value") >= 150


@in_a_folder
def test_resume_is_offered_only_where_it_can_help(site, store, page):
    codes = [code for code, kind in CODES.items() if kind.outcome in ("failed", "refused", "cancelled")]
    codes += ["data_invalid", "job_unfinished", "interrupted"]
    for code in codes:
        StoredJob(store, f"{code}-1").begin().train(3).save().fail(code, MARKUP)
    for code in codes:
        page.goto(f"{site.url}/#job/{code}-1")
        expect(page.locator("h1")).to_have_text(f"{code}-1")
        can_help = code in MENDABLE_FAILURES or CODES[code].outcome not in ("failed", "invalid")
        words = page.locator(".banner").inner_text()
        assert (button(page, "Resume").count(), "Resume to go on from step 3" in words) == (can_help, can_help), code
        assert "ID" not in words and "`" not in words and (MARKUP in words or code == "cancelled")
        if code == "total_seconds":
            assert "train-lora resume total_seconds-1 --set limits.total_seconds=" in words
    page.goto(site.url)
    expect(button(row(page, "max_attempts-1"), "Resume")).to_be_visible()
    expect(button(row(page, "non_finite-1"), "Resume")).to_have_count(0)


def test_cancelling_a_running_job_shows_until_it_stops(site, store, page):
    job = StoredJob(store, "dog").begin().train(5).beat()
    page.goto(site.url)
    button(page, "Cancel").click()
    expect(page.locator("td .badge")).to_have_text("cancelling")
    page.get_by_role("link", name="dog").click()
    expect(page.locator(".banner")).to_contain_text("stops as soon as it has saved")
    job.save().fail("cancelled")
    expect(page.locator(".banner")).to_contain_text("Press Resume to go on from step 5")


def test_an_id_that_is_deleted_and_trained_again(site, store, page):
    StoredJob(store, "dog", 10).begin().train(10).succeed(b"the first")
    page.goto(site.url)
    expect(row(page, "dog")).to_contain_text("10 of 10")
    page.get_by_role("link", name="dog").click()
    assert Path(downloaded(page, button(page, WEIGHTS)).path()).read_bytes() == b"the first"

    delete_job("dog", store=store.location)
    StoredJob(store, "dog", 4).begin().train(4).succeed(b"the second")
    expect(page.locator(".tile").first).to_contain_text("4 of 4")
    assert lines_of(page, "losses")["attempt 1"][0] == [1, 2, 3, 4]
    download = downloaded(page, button(page, WEIGHTS))
    assert Path(download.path()).read_bytes() == b"the second"
    assert download.url.startswith(site.url)  # no blob, which would hold the whole file in memory first
    page.get_by_role("link", name="Jobs").click()
    expect(row(page, "dog")).to_contain_text("4 of 4")


def test_the_age_of_the_page_shows_and_a_failed_picture_heals(site, store, page):
    with_samples(store, "dog", steps=[10])
    page.route("**/samples/**", lambda route: route.abort())
    page.clock.install()
    page.goto(f"{site.url}/#job/dog")
    expect(page.get_by_text("This picture did not arrive")).to_be_visible()
    page.unroute("**/samples/**")
    expect(page.locator(".samples img")).to_have_js_property("naturalWidth", 32)

    held = []  # a frozen server takes requests, and never answers
    page.route("**/report/*", lambda route: held.append(route))
    with page.expect_request("**/report/*"):
        page.clock.fast_forward(15_000)
    page.get_by_role("heading", name="Settings").scroll_into_view_if_needed()
    expect(page.get_by_role("alert")).to_contain_text("Not up to date")
    expect(page.get_by_role("alert")).to_be_in_viewport()
    assert int(page.locator("#age").inner_text().split()[1]) >= 15
    page.unroute("**/report/*")
    expect(page.get_by_role("alert")).to_have_count(0)


def test_an_update_keeps_the_focus_the_click_and_the_scrolling(site, store, page):
    job = with_samples(store, "dog", steps=range(10, 100, 10))
    other = StoredJob(store, "cat").begin()
    page.goto(site.url)
    expect(page.locator(".jobs .name a")).to_have_count(2)
    expect(row(page, "cat").locator("progress")).to_have_attribute("value", "0")  # without one, it would be animated
    first, second = page.locator(".jobs .name a").all_inner_texts()
    button(row(page, second), "Cancel").focus()
    {"dog": job, "cat": other}[second].beat("slow")
    expect_listed(page, [second, first])
    expect(button(row(page, second), "Cancel")).to_be_focused()

    page.get_by_role("link", name="dog").hover()
    page.mouse.down()
    refresh(page)
    page.mouse.up()
    samples = page.get_by_role("region", name="Samples").locator(".scroller")
    expect(samples.get_by_text("dog at 90")).to_be_visible()
    samples.evaluate("scroller => { scroller.scrollLeft = 200; scroller.focus(); }")
    job.train(100).sample(MARKUP, text="the newest")
    refresh(page)
    expect(samples.get_by_text("the newest")).to_be_attached()
    expect(samples).to_be_focused()
    expect(samples).to_have_js_property("scrollLeft", 200)


def test_rendering_matches_any_sequence_of_pages(site, page):
    page.goto(site.url)
    faults = page.evaluate(
        """() => {
          let seed = 1;
          const below = (limit) => (seed = (seed * 48271) % 2147483647) % limit;
          const children = (depth) => [..."abcdef"].map((key) => [below(9), key]).sort().map(([, key]) => [
            null, false, 0, `<i>${below(3)}`, depth && h("b", {}, children(depth - 1)),
            h("p", { key, id: key, title: [null, "x", "y"][below(3)] }, depth && children(depth - 1)),
          ][below(6)]);
          const [kept, faults] = [document.createElement("div"), []];
          for (let round = 0; round < 300; round++) {
            const before = [...kept.querySelectorAll(":scope > p")];
            const [wanted, fresh] = [children(2), document.createElement("div")];
            render(kept, wanted);
            render(fresh, wanted);
            const isReplaced = (old) => ![null, old].includes(kept.querySelector(`:scope > #${old.id}`));
            if (!kept.isEqualNode(fresh) || kept.querySelector("i") || before.some(isReplaced)) faults.push(round);
          }
          return faults;
        }"""
    )
    assert faults == []


@in_a_folder
def test_finding_jobs_among_many(site, store, page):
    StoredJob(store, "oldest").begin(KILLED)
    for number in range(52):
        StoredJob(store, f"done-{number:02d}", 1).begin().succeed()
    StoredJob(store, "Rex", labels={"customer": f"Acme {MARKUP}"}).begin().train(4).fail("non_finite")
    page.goto(site.url)
    names = page.locator(".jobs .name a")
    expect(names).to_have_count(51)
    first_page = names.all_inner_texts()
    assert first_page[0] == "oldest"
    expect(row(page, "Rex").locator(".label")).to_have_text(f"customer=Acme {MARKUP}")
    page.get_by_role("link", name="Older").click()
    expect(page.get_by_role("link", name="Newer")).to_be_visible()
    assert len({*first_page, *names.all_inner_texts()}) == 54

    search = page.get_by_label("Find a job")
    for words, found in {"rEX": ["Rex"], "LOST": ["oldest"], "acme": ["Rex"], "nobody": [], "Failed": ["Rex"]}.items():
        search.fill(words)
        expect_listed(page, found)
        expect(search).to_be_focused()
    search.fill("")
    button(page, "1 lost").click()
    expect_listed(page, ["oldest"])
    page.reload()
    expect_listed(page, ["oldest"])
    button(page, "1 lost").click()
    expect(names).to_have_count(51)

    names.last.scroll_into_view_if_needed()
    position = page.evaluate("scrollY")
    names.last.click()
    expect(page.locator(".tiles")).to_be_visible()
    assert (position > 1000, page.evaluate("scrollY")) == (True, 0)
    page.go_back()
    expect(names).to_have_count(51)
    assert page.evaluate("scrollY") == position


def test_comparing_jobs_and_downloading_their_snapshots(site, store, page):
    with_samples(store, "gentle", scale=1, learning_rate=1e-4).succeed(b"finished")
    with_samples(store, "bold", scale=2, learning_rate=4e-4)
    page.goto(site.url)
    for name in ("gentle", "bold"):
        page.get_by_label(f"Compare {name}").check()
    page.get_by_role("link", name="Compare 2 jobs").click()
    assert lines_of(page, "validation-loss") == {"gentle": [[10, 20], [0.1, 0.05]], "bold": [[10, 20], [0.2, 0.1]]}
    assert [values[0] for _, values in lines_of(page, "training-loss").values()] == [1, 2]
    assert rows_of(page, ".differences")[-1] == ["0.0001", "0.0004"]
    assert "lora.rank" not in page.locator(".differences").inner_text()
    expect(page.locator(".samples img")).to_have_count(2)

    page.get_by_label("Step of bold").select_option("10")
    refresh(page)
    assert rows_of(page, ".samples")[-1] == ["gentle at 20", "bold at 10"]
    files = [downloaded(page, each) for each in page.locator(".samples thead button").all()]
    assert [Path(file.path()).read_bytes() for file in files] == [b"finished", b"bold at 10"]

    page.locator(".samples").get_by_role("link", name="gentle").click()
    beside_its_samples = page.get_by_role("columnheader", name="Step 10").get_by_role("button")
    assert Path(downloaded(page, beside_its_samples).path()).read_bytes() == b"gentle at 10"


def test_metrics_and_the_preview_in_a_report_file(store, page):
    job = StoredJob(store, "dog", 3).begin().train(3, reward_margin=lambda step: step / 2).validate(1, accuracy=0.75)
    text = f"🐕 {MARKUP} Woof."
    job.preview(
        {"source": "rows.jsonl line 1", "text": text, "spans": [[len(text) - 5, len(text)]], "tokens": 9},
        {"source": "a.jpg", "caption": MARKUP, "size": [512, 768], "repeats": 10},
    )
    Path("report.html").write_text(report_page(job.sample("a dog").succeed().job, None), encoding="utf-8")
    page.goto(Path("report.html").absolute().as_uri())
    assert lines_of(page, "metric-reward_margin") == {"attempt 1": [[1, 2, 3], [0.5, 1, 1.5]]}
    assert lines_of(page, "metric-accuracy") == {"validation": [[3], [0.75]]}
    expect(page.locator(".preview pre")).to_have_text([text, MARKUP])
    expect(page.locator(".preview mark")).to_have_text("Woof.")
    expect(page.locator(".preview").last).to_contain_text("512 × 768 · 10 times")  # noqa: RUF001
    button(page, "validation").first.click()
    expect(page.locator("#losses .scatterlayer .trace")).to_have_count(1)
    button(page, "a dog").click()
    expect(page.get_by_role("dialog").get_by_role("img")).to_be_visible()


@pytest.mark.parametrize("is_live", [False, True])
def test_a_video_plays_in_its_colours_beside_a_models_captions(site, store, page, monkeypatch, is_live):
    pytest.importorskip("av")
    drawn = numpy.full((17, 48, 80, 3), (220, 110, 30), numpy.uint8)
    content = save_sample(Video(drawn, 16), Path("sample")).read_bytes()
    job = StoredJob(store, "dog", 2, data={"source": "s3://bucket/data.zip", "autocaption": "owner/seer"}).begin()
    job.captions({"hash": ("a.jpg", MARKUP)}).train(1).video("a dog", content).train(2).video("a dog", content)
    monkeypatch.setattr("trainer.report.page.MOST_VIDEO_BYTES", len(content))
    Path("report.html").write_text(report_page(job.job, None), encoding="utf-8")
    page.goto(f"{site.url}/#job/dog" if is_live else Path("report.html").absolute().as_uri())

    page.locator(".samples").scroll_into_view_if_needed()
    expect(page.locator("video")).to_have_count(2 if is_live else 1)
    expect(page.get_by_text("This video is not in this file.")).to_have_count(0 if is_live else 1)
    (video := page.locator("video").last).click()
    page.wait_for_function("video => video.currentTime > 0.2", arg=video.element_handle())
    width, height, seconds, colour = video.evaluate(SHOWN)
    assert (width, height, seconds) == (80, 48, pytest.approx(17 / 16, abs=0.01))
    assert abs(numpy.array(colour) - drawn[0, 0, 0]).max() <= 7  # Chromium's blue is off by 6; a wrong matrix, by 10
    if is_live:
        job.train(3)
        refresh(page)
        assert not video.evaluate("video => video.paused")
    assert rows_of(page, ".captions") == [["a.jpg", MARKUP]]
    expect(page.locator("main")).to_contain_text("owner/seer was asked")


def test_the_hosts_and_every_page_on_a_phone(site, store, page):
    ledger = Ledger(store)
    for name in ("good", "bad"):
        who = {"worker": name, "host": f"host-of-{name}"}
        ledger.record_benchmark(Report("NVIDIA GeForce RTX 4090", "cuda", tflops=160), Verdict("pass"), who)
    ledger.block("host-of-bad", MARKUP)
    with_samples(store, "done", labels={"customer": "42"}).succeed()
    StoredJob(store, "a-failed-job-with-a-long-name-0123456789ab").begin().train(5).fail("max_attempts", "Words. " * 30)
    StoredJob(store, "lost").begin(KILLED).train(5).save()

    page.set_viewport_size(PHONE)
    page.goto(f"{site.url}/#hosts")
    expect(page.locator(".workers .badge")).to_have_text(["pass", "blocked"])
    assert rows_of(page, ".blocks") == [["host-of-bad", "any", "never, unless it is lifted", MARKUP]]
    views = {"hosts": ".blocks", "jobs": ".jobs", "job/lost": ".banner", "compare/done/lost": ".differences"}
    for address, content in (views | {"job/done": ".hash"}).items():
        page.goto(f"{site.url}/#{address}")
        expect(page.locator(content)).to_be_visible()
        assert page.evaluate(MISFITS) == [], address
    legend, plot = (page.locator(f"#timeline {part}").bounding_box() for part in ("> .legend", ".plot"))
    assert legend["y"] + legend["height"] <= plot["y"]
