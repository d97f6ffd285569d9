"""Two supervisors as the two nodes of one job."""

import json
import signal

import pytest

from tests.support import plants
from tests.support.jobs import last, rank_of, warnings
from tests.support.servers import Receiver
from trainer.supervisor.nodes.leader import meeting_place


@pytest.fixture
def gang(fleet, text_job):
    text_job["train"] |= {"nodes": 2, "rendezvous": "127.0.0.1"}
    text_job["heartbeat"] = {"every_seconds": 1}
    return fleet(text_job)


def pair(gang, changes=(), second=(), plant=None):
    plant = plant or plants.pace(0.2)
    owner = gang.start(changes, worker="a", plant=plant)
    owner.until("heartbeat", lambda data: data["phase"] == "gang")
    return owner, gang.start(changes, worker="b", **{"plant": plant} | dict(second))


def test_a_node_that_never_comes(gang):
    child = gang.run({"limits.gang_seconds": 2}, worker="a", expect=75)
    assert last(child)["error"]["message"] == "The gang did not form within 2 s: 1 of 2 nodes joined (a)"
    assert (child.of("heartbeat")[-1]["nodes"], child.of("heartbeat")[-1]["nodes_joined"]) == (2, 1)


def test_only_the_machine_at_the_rendezvous_may_own_the_job(gang):
    assert meeting_place("127.0.0.1:29500") == ("127.0.0.1", 29500)
    child = gang.run({"limits.gang_seconds": 1, "train.rendezvous": "192.0.2.1:29500"}, expect=75)  # only bound to
    assert last(child)["error"]["code"] == "gang_incomplete"
    assert gang.job.control().number == 0


def test_nodes_die_and_hang_and_the_adapter_is_that_of_two_ranks(gang, fleet, text_job, tmp_path):
    with Receiver() as receiver:
        settings = {"heartbeat.stall_seconds": 4, "webhook.url": receiver.url, "train.steps": 24}
        a, b = pair(gang, settings, plant=plants.pace_until(tmp_path / "refused", 1.5))
        a.until("checkpoint", lambda data: data["step"] >= 2)
        assert last(gang.run(settings, worker="one too many", expect=77))["error"]["code"] == "busy"
        (tmp_path / "refused").touch()
        assert gang.job.control().number == 1
        assert a.finish() == b.finish() == 0
        assert last(a) == last(b)
        assert [event["type"] for event in receiver.events].count("job.succeeded") == 1

    broken = fleet(text_job, gang.store + "-broken")
    a, b = pair(broken, settings := {"heartbeat.stall_seconds": 4, "train.steps": 24})
    a.until("checkpoint", lambda data: data["step"] >= 3)
    rank_of(b, 1).suspend()
    message = a.until("warning")["message"]
    assert message.startswith("Node 1 (b): No progress in phase train")
    assert "waiting for rank 1" in message

    owner, other = _by_role(broken, a, b, attempt=2, step=6)
    other.signal_all(signal.SIGKILL)
    assert owner.until("warning")["code"] == "node_lost"
    c = broken.start(settings, by_id=True, worker="c", plant=plants.pace(0.2))

    owner.until("checkpoint", lambda data: data["step"] >= 10)
    owner.signal_all(signal.SIGKILL)
    d = broken.start(settings, by_id=True, worker="d", plant=plants.pace(0.2))
    assert c.finish() == d.finish() == 0
    assert [*c.of("started"), *d.of("started")][-1]["from_step"] >= 10
    assert last(c)["artifacts"][0]["sha256"] == gang.job.control().result().event["data"]["artifacts"][0]["sha256"]


def _by_role(jobs, a, b, attempt, step):
    """After a crash either node may claim the next attempt."""
    training = {"attempt": attempt, "phase": "train"}.items()  # the last attempt may have stored that step already
    a.until("heartbeat", lambda data: data.items() >= training and data["durable_step"] >= step)
    return (a, b) if jobs.job.control().claim().worker == "a" else (b, a)


def test_a_stop_on_one_node_saves_and_suspends_both_and_a_dead_one_is_not_awaited_for_ever(gang):
    a, b = pair(gang, settings := {"checkpoint.every_steps": None, "train.steps": 200})
    a.reach(2)
    b.process.terminate()
    assert a.finish() == b.finish() == 75
    assert last(a)["durable_step"] == a.of("progress")[-1]["step"] < 200

    a, b = pair(gang, settings | {"limits.gang_seconds": 8})
    assert a.until("started")["from_step"] >= 2
    b.signal_all(signal.SIGKILL)
    assert a.finish() == 75
    assert warnings(a) == ["node_lost"]
    assert "1 of 2 nodes joined" in last(a)["error"]["message"]


def test_no_node_trains_unless_all_pass_the_gate(gang):
    a, b = pair(gang, second={"plant": plants.measures(correct=False)})
    assert a.finish() == b.finish() == 76
    assert last(a)["error"]["message"].startswith("Node 1 (b):")
    assert not a.of("started")
    assert {block["name"] for block in json.loads(gang.ask("hosts", "list", "--json").stdout)["blocks"]} == {"b"}
