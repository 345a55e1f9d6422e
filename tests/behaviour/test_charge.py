"""`charge` reports work that is done."""

import pytest

from shardgate import ConfigurationError, Limit, RateLimiterUnavailable
from tests.support.world import refusal

QUOTA = [Limit.quota("n", 10, reset="day")]


@pytest.mark.parametrize("shard_count", [1, 4])
def test_it_never_refuses_and_its_debt_holds_back_every_level(world, shard_count):
    w = world
    w.admin.set_limits(QUOTA)
    w.admin.create_entity("org")
    w.admin.create_entity("e", "org", cascade=True)
    w.admin.grow_shards("org", "r", shard_count)
    w.limiter.charge("e", "r", {"n": 25}, also={"s": {"n": 1}})
    assert [w.balance("n", *at) for at in [("e", "r"), ("org", "r"), ("org", "s")]] == [-15, -15, 9]
    assert w.admin.usage("org")[0].consumed == {"n": 26}
    refusal(w.limiter, {"n": 1}, "org")


def test_it_is_one_write(single):
    single.admin.set_limits(QUOTA)
    single.limiter.charge("e", "r", {"n": 1})
    single.wire.take_calls()
    single.limiter.charge("e", "r", {"n": 1})
    assert [call.operation for call in single.wire.calls] == ["UpdateItem"]


def test_neither_the_kill_switch_nor_a_pause_nor_spent_credits_refuse_it(single):
    w = single
    w.admin.set_limits([*QUOTA, Limit.credits("usd"), Limit.per_day("none", 0)])
    w.limiter.pause("e", "r", 60)
    w.admin.disable("e")
    w.new_limiter().charge("e", "r", {"n": 3, "usd": 0.5, "none": 1})
    assert (w.balance("n"), w.balance("usd")) == (7, -0.5)


def test_an_unknown_name_is_an_error_unless_limits_give_it(single):
    with pytest.raises(ConfigurationError, match="no limit named 'n'"):
        single.limiter.charge("e", "r", {"n": 3})
    single.limiter.charge("e", "r", {"n": 3}, limits=QUOTA)
    assert single.balance("n") == 7


def test_in_an_outage_it_raises_only_where_requests_are_blocked(shardgate_sandbox):
    box = shardgate_sandbox
    with box.outage():
        box.limiter(on_unavailable="allow").charge("e", "r", {"n": 3}, limits=QUOTA)
        with pytest.raises(RateLimiterUnavailable):
            box.limiter().charge("e", "r", {"n": 3}, limits=QUOTA)
    assert box.admin().usage("e") == []
