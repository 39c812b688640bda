"""The link between replicas, a round at a time, through restarts of the lighthouse."""

import contextlib
import time
from datetime import timedelta

import pytest
import torch

from loratrain.launch.lighthouse import Lighthouse
from loratrain.plugins.diloco import _link, _roster
from loratrain.plugins.diloco._exchange import Exchange, Settings
from loratrain.plugins.diloco._ledger import NOT_ENDING, Ledger
from loratrain.plugins.diloco._link import REGROUP_SECONDS, Link

from services import free_ports, wait_until


class Group:
    def __init__(self, stack):
        self.stack = stack
        self.lighthouse = stack.enter_context(contextlib.ExitStack())
        self.address = ("127.0.0.1", free_ports(1)[0])
        self.restart_lighthouse()

    def restart_lighthouse(self, straggler_seconds=600):
        self.lighthouse.close()
        lighthouse = Lighthouse("{}:{}".format(*self.address), straggler_seconds=straggler_seconds)
        self.lighthouse.enter_context(lighthouse.serving())

    def join(self, number):
        settings = Settings(
            replica=number,
            name=_roster.name_of(number, dict.fromkeys(_roster.AGREED)),
            address="127.0.0.1",
            lighthouse=self.address,
            timeout=timedelta(seconds=10),
            quorum_timeout=timedelta(seconds=60),
            bf16=False,
            mix=0.0,
            outer_lr=1.0,
            outer_momentum=0.0,
        )
        replica = Exchange(settings, [torch.zeros(4)], Ledger(lineage=1))
        self.stack.callback(replica.close)
        return replica

    def send(self, *replicas):
        numbers = {replica.settings.replica for replica in replicas}
        wait_until(lambda: numbers <= {member.replica for member in _roster.members(*self.address) or []})
        for replica in replicas:
            replica.send(torch.rand(4), 0, NOT_ENDING)

    def sync(self, *replicas):
        self.send(*replicas)
        self.land(*replicas)

    def land(self, *replicas):
        """The round must land with just these replicas, and leave them with the same weights."""
        numbers = [replica.settings.replica for replica in replicas]
        for replica in replicas:
            assert replica.arrived.wait(60)
            landing = replica.land(torch.rand(4))
            assert (landing.problem, landing.replicas) == ("", numbers)
            assert torch.equal(replica.global_weights[0], replicas[0].global_weights[0])

    def fail(self, *replicas):
        self.send(*replicas)
        for replica in replicas:
            assert replica.arrived.wait(60)
            replica.manager.report_error(RuntimeError("lost"))
            assert replica.land(torch.rand(4)).problem == "lost"


@pytest.fixture
def group(monkeypatch):
    monkeypatch.setattr(_link, "REGROUP_SECONDS", 0)
    with contextlib.ExitStack() as stack:
        yield Group(stack)


def delay_connecting(monkeypatch, late_rank):
    def delayed(link, store, rank, size, create=Link._create_pg):
        time.sleep(0.3 * (rank == late_rank))
        return create(link, store, rank, size)

    monkeypatch.setattr(Link, "_create_pg", delayed)


def test_a_link_is_kept_from_round_to_round(group):
    first, second = group.join(0), group.join(1)
    group.sync(first, second)
    link = first.link.parent
    group.sync(first, second)
    assert first.link.parent is link


def test_a_new_lighthouse_does_not_lead_to_the_addresses_of_an_earlier_link(group, monkeypatch):
    first, second = group.join(0), group.join(1)
    group.sync(first, second)  # quorum 1
    group.fail(first, second)
    group.sync(first, second)  # quorum 2
    group.restart_lighthouse()
    delay_connecting(monkeypatch, 0)  # so that the second finds what the first wrote before, if that is still there
    group.sync(first, second)  # quorum 1 again


def test_gloos_lazy_connections_are_not_used(group, monkeypatch):
    monkeypatch.setenv("TORCH_GLOO_LAZY_INIT", "1")
    delay_connecting(monkeypatch, 1)
    group.sync(group.join(0), group.join(1))


@pytest.mark.slow
def test_replicas_that_wait_for_a_new_lighthouse_find_each_other_there(group, monkeypatch):
    monkeypatch.setattr(_link, "REGROUP_SECONDS", REGROUP_SECONDS)
    first, second = group.join(0), group.join(1)
    group.sync(first, second)
    for _ in range(2):
        group.lighthouse.close()
        for replica in (first, second):
            replica.send(torch.rand(4), 0, NOT_ENDING)
            time.sleep(0.3)  # so that they try again at different times
        group.restart_lighthouse()
        group.land(first, second)


def test_a_new_lighthouses_first_quorum_may_have_other_members(group):
    first, second = group.join(0), group.join(1)
    group.sync(first, second)
    second.close()
    group.restart_lighthouse()
    group.sync(first)


def test_a_replica_that_was_left_out_does_not_keep_its_link(group):
    """Its last quorum has the same number and members as the one in which it is healed."""
    first, second, late = group.join(0), group.join(1), group.join(2)
    group.sync(first, second, late)
    group.restart_lighthouse(straggler_seconds=0)
    group.sync(first, second)
    group.restart_lighthouse()
    group.sync(first, second, late)


def test_closing_ends_the_wait_for_a_quorum(group):
    """The process would not exit before that wait's end."""
    first, second = group.join(0), group.join(1)
    group.sync(first, second)
    group.lighthouse.close()
    first.send(torch.rand(4), 0, NOT_ENDING)
    assert not first.arrived.wait(0.3)
    first.close()
    assert first.arrived.wait(20)
