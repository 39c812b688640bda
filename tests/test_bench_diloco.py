"""`bench diloco`'s commands and arithmetic, and its slow link, without network namespaces."""

import contextlib
import json
import socket
import types

import pytest

from loratrain import RunError
from loratrain.arguments import parse
from loratrain.launch import jobs
from loratrain.launch.bench import diloco, link

from helpers import words


@pytest.fixture
def started(monkeypatch):
    """The configs of the trainers, which end at once. DDP's sends 2,000 bytes a step, and any other 100."""
    configs = []

    def job(command, log, environment):
        if "lighthouse" not in command:
            config = parse(words(command[command.index("--max-steps") :]))
            configs.append(config)
            per_step = 2000 if "RANK" in environment else 100
            meter = [(0.5 * step, per_step * step, 0) for step in range(config.max_steps + 1)]
            if "RANK" not in environment:  # the round of this step is still on its way
                meter[20] = (10.0, per_step * 10, 0)
            result = {"meter": meter, "last": {"val_loss": 1.0 if "RANK" in environment else 1.1}}
            log.with_suffix("").mkdir()
            (log.with_suffix("") / "result.json").write_text(json.dumps(result))
        return ended(0)

    sites = [link.Site("first", "127.0.0.1"), link.Site("second", "127.0.0.2")]
    monkeypatch.setattr(jobs, "Job", job)
    monkeypatch.setattr(link, "two_sites", lambda *slowness: contextlib.nullcontext(sites))
    return configs


def ended(status):
    process = types.SimpleNamespace(poll=lambda: status, returncode=status, kill=lambda: None, wait=lambda: None)
    return types.SimpleNamespace(process=process, output=lambda: "Starting.\nerror: No room.")


def test_each_method_sees_the_same_rows_and_is_compared_with_ddp(started):
    rows = diloco.compare_losses(diloco.Bench(also=("mix=0.25",)), "lora", [], steps=60, batch=3)
    assert [row["method"] for row in rows] == ["ddp", "diloco", "mix=0.25", "alone"]
    assert [row["fewer_bytes"] for row in rows] == [1, 20, 20, None]
    assert [row["loss_over_ddp"] for row in rows] == pytest.approx([0, 0.1, 0.1, 0.1])
    assert [config.batch_size for config in started] == [6, 6, 3, 3, 3, 3, 3, 3]
    assert [(x.diloco.replica, x.diloco.mix) for x in started[2:6]] == [(0, 0.5), (1, 0.5), (0, 0.25), (1, 0.25)]
    assert [config.link_meter.alone for config in started[6:]] == [(0, 2), (1, 2)]


def test_steps_are_timed_on_both_links(started):
    rows = diloco.compare_speeds(diloco.Bench(on_link=("delay=3",)))
    assert [(row["method"], row["slow_step_s"], row["share"]) for row in rows] == [("delay=3", 0.5, 1), ("ddp", 0.5, 1)]


def test_a_trainer_that_fails_ends_the_benchmark_with_its_message(started, monkeypatch):
    monkeypatch.setattr(jobs, "Job", lambda *arguments: ended(2))
    with pytest.raises(RunError, match=r"^No room\.$"):
        diloco.compare_speeds(diloco.Bench())


def test_the_slow_link_delays_packets_and_drops_those_that_its_queue_cannot_hold():
    sender, source = socket.socketpair(type=socket.SOCK_DGRAM)
    target, receiver = socket.socketpair(type=socket.SOCK_DGRAM)
    with sender, source, target, receiver:
        source.setblocking(False)
        direction = link._Direction(source.fileno(), target.fileno(), delay=1.0, bytes_per_s=1000)
        for letter in b"abc":
            sender.send(bytes([letter]) * 60)
        direction.take_in(now=0.0)
        assert [arrival for arrival, _ in direction.in_flight] == pytest.approx([1.06, 1.12])
        direction.deliver(now=1.1)
        assert (receiver.recv(100), len(direction.in_flight)) == (b"a" * 60, 1)
