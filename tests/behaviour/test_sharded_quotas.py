"""A change of policy finds a quota's shards in different periods, and they must still act as one.

Each step is a new process's, so it has the latest policy and no cached refusal.
"""

import pytest

from shardgate import Limit
from tests.support.world import steer


@pytest.fixture
def w(stores):
    return stores


@pytest.fixture
def admitted_at(w, monkeypatch):
    def admitted_at(shard, amount):
        """Whether a request passes that tries `shard` first."""
        limiter = w.new_limiter()
        limiter.peek("e", "r")  # or it would know of shard 0 alone
        steer(monkeypatch, shard)
        return w.admitted(1, {"n": amount}, limiter=limiter) == 1

    return admitted_at


@pytest.mark.parametrize(
    ("reset", "idle_shard_is_in"),
    [("hour", "the last period"), ("1h", "the last period"), ("1h", "no period")],
)
def test_an_idle_shard_pays_its_part_of_a_lowered_quota(w, admitted_at, reset, idle_shard_is_in):
    w.admin.set_limits([Limit.quota("n", 100, reset=reset)])
    w.admin.grow_shards("e", "r", 2)
    if idle_shard_is_in == "the last period":
        assert admitted_at(1, 1)
        w.clock.advance(3600)
    assert admitted_at(0, 50)
    w.admin.set_limits([Limit.quota("n", 60, reset=reset)])
    assert not admitted_at(1, 11)
    assert admitted_at(1, 10)


def test_shard_0_keeps_a_period_that_it_spent_nothing_of_through_a_bypass(w, admitted_at):
    w.admin.set_limits([Limit.quota("n", 100, reset="1h")])
    w.admin.grow_shards("e", "r", 2)
    assert admitted_at(1, 50)
    w.clock.advance(600)
    w.admin.set_bypass("e", "r")
    assert admitted_at(0, 1)
    w.admin.set_bypass("e", "r", bypass=False)
    assert admitted_at(0, 50)
    w.clock.advance(3000)
    assert admitted_at(1, 50)
    w.clock.advance(600)  # when a period that shard 0 began after the bypass would end
    assert not admitted_at(1, 51)
    assert admitted_at(0, 50)
