"""A link and a host, joined in one process."""

import os
import threading
import time
from queue import SimpleQueue

import pytest
import torch

from tests.servers import eventually
from triton_omni.engines.arrays import file_array, placed_array
from triton_omni.engines.host import Host
from triton_omni.orchestrator.link import Link
from triton_omni.protocol import wire
from triton_omni.protocol.errors import RequestError, unavailable
from triton_omni.protocol.messages import (
    Abort,
    Failed,
    Identity,
    Image,
    Media,
    Operate,
    Span,
    StageInfo,
    Start,
)


class Echo:
    """Gives each job's files back. Then it does what the job's parameters say, at every step."""

    info = StageInfo("cpu", "float32")

    def __init__(self):
        self.jobs, self.gate, self.steps = [], threading.Event(), 0

    def add(self, job):
        self.jobs.append(job)
        for media in job.start.media:
            job.emit(Image(job.id, media.file, 0, 0))

    def remove(self, job):
        self.jobs.remove(job)

    def step(self):
        for job in self.jobs:
            self.steps += 1
            match job.start.params["then"]:
                case "flood":
                    job.emit(Image(job.id, file_array(bytes(2**20)), 0, 0))
                case "place":
                    job.emit(Span(job.id, "rows", 0, 1, placed_array(torch.ones(1, 4))))
                    job.finish("stop")
                case "hang":
                    self.gate.wait(30)
                case "spin":
                    while not self.gate.is_set():
                        sum(range(1000))
                case "break":
                    job.fail(unavailable("a shard failed"))
                case "stop":
                    job.finish("stop")
        time.sleep(0.001)
        return bool(self.jobs)


class Pair:
    def __init__(self):
        self.stage, self.heard, self.sizes, self.beats = Echo(), SimpleQueue(), [], []
        self.wire_is_whole = threading.Event()
        self.wire_is_whole.set()
        self.host = Host(
            lambda: self.stage, "cpu", "secret", Identity("echo", "", {}, 1), 3, self.beats.append
        )
        self.link = Link("echo", self.carry, "secret", self.hear, max_bytes=2**24)
        self.link.meet(5)

    def carry(self, packet):
        self.wire_is_whole.wait()
        self.host.call(packet, (answers := SimpleQueue()).put)
        answer = answers.get()
        self.sizes += [len(packet.payload), len(answer.payload)]
        return answer

    def hear(self, _, messages):
        for message in messages:
            if not isinstance(message, Image) or message.job != "flood":
                self.heard.put(message)

    def start(self, job, then, *files):
        media = tuple(Media("image", file_array(file)) for file in files)
        self.link.send(Start(job, frozenset(), {"then": then}, 0, 60, media=media))

    def operate(self, method, timeout=60):
        self.link.send(Operate(method, method, {}, timeout))

    def next(self):
        eventually(lambda: self.link.watch() or not self.heard.empty(), seconds=10)
        return self.heard.get()


@pytest.fixture
def pair(monkeypatch):
    monkeypatch.setattr(wire, "SILENCE_SECONDS", 2.0)
    monkeypatch.setattr(wire, "HEARTBEAT_SECONDS", 0.1)
    yield (pair := Pair())
    pair.stage.gate.set(), pair.wire_is_whole.set()
    pair.link.close(), pair.host.close()


def test_a_large_file_travels_both_ways_in_small_packets(pair):
    pair.start("large", "stop", file := os.urandom(5 * wire.PACKET_BYTES + 1))
    assert (pair.next().file.data == file, pair.next().reason) == (True, "stop")
    assert max(pair.sizes) == wire.PACKET_BYTES


def test_a_span_whose_copy_failed_is_not_delivered(pair, monkeypatch):
    def call(packet, respond):
        def badly(answer):
            respond(answer)
            if wire.read_head(answer).apart:
                raise ConnectionError

        whole(packet, badly)

    whole = pair.host.call
    monkeypatch.setattr(pair.host, "call", call)
    pair.start("span", "place")
    assert pair.next().status == 503


def test_when_the_wire_is_cut_both_ends_hold_little_give_up_and_meet_again(pair):
    pair.start("flood", "flood")
    eventually(lambda: pair.stage.steps)
    pair.wire_is_whole.clear()
    before = pair.stage.steps
    with pytest.raises(RequestError, match="429 overloaded"):
        for number in range(40):
            pair.start(f"more {number}", "stop", bytes(2**20))
    pair.link.send(Abort("more 0"))
    assert {pair.next().status for _ in range(number + 1)} == {503}
    eventually(lambda: not pair.stage.jobs, seconds=5)
    assert pair.stage.steps - before < 100 and pair.link.state == "down"
    pair.wire_is_whole.set()
    eventually(lambda: pair.link.state == "ready")
    pair.start("next", "stop")
    assert pair.next().reason == "stop"


@pytest.mark.parametrize(
    ("then", "cause"),
    [("hang", "it hangs in a step"), ("spin", "max_step_seconds (3)"), ("break", "a shard failed")],
)
def test_a_stage_that_cannot_go_on_fails_its_jobs_and_stops_beating(pair, then, cause):
    pair.start("innocent", "wait"), pair.start("guilty", then)
    for failed in (pair.next(), pair.next()):
        assert failed.status == 503 and cause in failed.message
    pair.beats.clear()
    time.sleep(0.4)
    assert (pair.beats, pair.link.state) == ([], "down")


def test_sleep_waits_for_running_jobs_and_takes_no_new_ones(pair):
    pair.start("running", "wait"), pair.operate("sleep", timeout=0.2)
    assert pair.next().status == 504
    pair.operate("sleep"), pair.start("new", "stop")
    assert pair.next() == Failed("new", 503, "it is asleep")
    pair.link.send(Abort("running"))
    assert ({pair.next().job, pair.next().job}, pair.link.state) == ({"running", "sleep"}, "asleep")
    pair.operate("wake"), pair.start("after", "stop")
    assert (pair.next().job, pair.next().reason, pair.link.state) == ("wake", "stop", "ready")
