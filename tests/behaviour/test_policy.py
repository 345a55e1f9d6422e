"""Stored limits: how levels merge, and how changes reach buckets."""

import pytest

from shardgate import ConfigurationError, Limit, RequestTooLarge, ResourceDisabled
from tests.support.world import refusal, steer

ONE = {"n": 1}
TTL = 10


def daily(amount, name="n"):
    return [Limit.per_day(name, amount)]


def monthly(amount):
    return [Limit.quota("n", amount, reset="month")]


def test_the_most_specific_level_wins_for_each_name(stores):
    admin = stores.admin
    admin.set_limits([Limit.per_day(name, 1) for name in "abcd"])
    admin.set_limits([Limit.per_day(name, 2) for name in "bcd"], resource="r")
    admin.set_limits([Limit.per_day(name, 3) for name in "cd"], entity_id="e")
    admin.set_limits(daily(4, "d"), entity_id="e", resource="r")
    explained = [(x.limit.name, x.limit.amount, x.level) for x in admin.explain("e", "r").limits]
    levels = ["system", "resource", "entity", "entity_resource"]
    assert explained == list(zip("abcd", (1, 2, 3, 4), levels, strict=True))
    peeked = stores.limiter.peek("e", "r", limits=daily(5, "a")).limits
    assert [status.available for status in peeked.values()] == [5, 2, 3, 4]


def test_each_level_can_be_set_read_listed_and_deleted(stores):
    admin = stores.admin
    scopes = [(None, None), (None, "*"), (None, "r"), ("e", None), ("e", "*"), ("e", "r")]
    limits = [
        Limit.per_minute("a", 5, burst=2, soft=True).during("sat,sun", 1, tz="Asia/Tokyo"),
        Limit.quota("b", 0.5, reset="month:15", tz="Europe/Paris"),
    ]
    for scope in scopes:
        admin.set_limits(limits, *scope)
        assert admin.get_limits(*scope) == limits
    assert [(each.entity_id, each.resource) for each in admin.list_limits()] == scopes
    assert [each.entity_id for each in admin.list_limits(resource="r")] == [None, "e"]
    for scope in scopes:
        admin.delete_limits(*scope)
    assert admin.list_limits() == admin.get_limits("e") == []


def test_an_override_does_not_hide_the_rest(everywhere):
    w = everywhere
    w.admin.set_limits([Limit.per_minute("rpm", 1), *monthly(3)], resource="r")
    w.admin.set_limits([Limit.per_minute("rpm", 100)], "e", "r")
    assert w.admitted(5, {"rpm": 1, "n": 1}) == 3


def test_a_lowered_rate_reaches_busy_shards(everywhere):
    w = everywhere
    w.admin.set_limits(daily(100), resource="r")
    w.admin.grow_shards("e", "r", 4)
    w.admitted(8, ONE)
    w.admin.set_limits(daily(8), resource="r")
    w.clock.advance(TTL)
    assert w.admitted(20, ONE) == 8


@pytest.mark.parametrize("first_draw", [0, 1])
def test_a_lowered_quota_keeps_what_any_shard_used(everywhere, monkeypatch, first_draw):
    w = everywhere
    w.admin.set_limits(monthly(1000))
    w.admin.grow_shards("e", "r", 2)
    w.limiter.acquire("e", "r", {"n": 500})
    w.admin.set_limits(monthly(600))
    w.clock.advance(TTL)
    assert w.balance("n") == 100
    steer(monkeypatch, first_draw)
    assert w.admitted(15, {"n": 10}) == 10


def test_raising_a_rate_mints_nothing_and_raising_a_quota_keeps_use(world):
    world.admin.set_limits([Limit.per_day("rate", 10), *monthly(10)])
    world.limiter.acquire("e", "r", {"rate": 10, "n": 10})
    world.admin.set_limits([Limit.per_day("rate", 8640), *monthly(15)])
    world.clock.advance(TTL)
    assert (world.admitted(3, {"rate": 1}), world.admitted(6, ONE)) == (1, 5)


def test_a_limit_that_leaves_and_returns_is_not_full_again(world):
    world.admin.set_limits(daily(5) + daily(5, "other"))
    world.limiter.acquire("e", "r", {"n": 5})
    for limits in daily(5, "other"), daily(5) + daily(5, "other"):
        world.admin.set_limits(limits)
        world.clock.advance(TTL)
        world.limiter.acquire("e", "r", {"other": 1})
    refusal(world.limiter, ONE)


def test_an_older_policy_never_undoes_a_newer_one(world):
    world.admin.set_limits(daily(100))
    world.limiter.acquire("e", "r", ONE)
    world.admin.set_limits(daily(3))
    world.new_limiter().acquire("e", "r", ONE)
    assert world.admitted(5, ONE) == 2


def test_deleting_an_override_counts_as_newer(world):
    world.admin.set_limits(daily(2))
    world.admin.set_limits(daily(100), "e")
    world.limiter.acquire("e", "r", ONE)
    world.admin.delete_limits("e")
    world.new_limiter().acquire("e", "r", ONE)
    assert world.admitted(3, ONE) == 1


def test_a_policy_removed_by_hand_does_not_wedge_its_buckets(world):
    world.admin.set_limits(daily(100))
    world.limiter.acquire("e", "r", ONE)
    (item,) = world.items("POLICY")
    world.dynamodb.delete_item(TableName=world.table, Key={k: item[k] for k in ("PK", "SK")})
    assert world.admitted(3, ONE, limiter=world.new_limiter(), limits=daily(2)) == 2


def test_a_limit_can_span_all_resources(world):
    world.admin.set_limits(monthly(5), "e", "*")
    assert [world.admitted(3, ONE, resource=resource) for resource in "ab"] == [3, 2]
    assert world.limiter.peek("e", "c").limits["n"].available == 0


def test_also_takes_several_resources_or_none(world):
    world.admin.set_limits(daily(10), resource="r")
    world.admin.set_limits(daily(3), resource="s")
    world.admin.set_limits(daily(20), resource="*")
    lease = world.limiter.acquire("e", "r", ONE, also={"s": {"n": 2}})
    refusal(world.new_limiter(), ONE, also={"s": {"n": 2}})
    assert [world.balance("n", resource=name) for name in "rs*"] == [9, 1, 17]
    lease.settle({"n": 1}, resource="s")
    assert [world.balance("n", resource=name) for name in "rs*"] == [9, 2, 18]


def test_a_soft_limit_is_debited_and_reported_but_never_refuses(world):
    world.admin.set_limits(
        [Limit.quota("n", 5, reset="day", soft=True), Limit.per_day("r", 2, soft=True)]
    )
    leases = [world.limiter.acquire("e", "r", {"n": 4, "r": 3}) for _ in range(2)]
    assert [(x.limits["n"].available, x.limits["n"].exceeded) for x in leases] == [
        (1, False),
        (-3, True),
    ]
    assert leases[1].headers() == {}


def test_bypass_counts_without_limiting(world):
    world.admin.set_limits(daily(2))
    world.limiter.acquire("e", "r", ONE)
    world.admin.set_bypass("e")
    world.clock.advance(TTL)
    assert world.admitted(3, {"n": 10}) == 3
    world.admin.set_bypass("e", bypass=False)
    world.clock.advance(TTL)
    assert world.admitted(3, ONE) == 1
    assert world.admin.usage("e")[0].consumed == {"n": 32}


@pytest.mark.parametrize("scope", [("e", None), (None, "r"), ("e", "r")])
def test_the_kill_switch_stops_the_next_write(world, scope):
    world.admin.set_limits(daily(10))
    lease = world.limiter.acquire("e", "r", ONE)
    world.admin.disable(*scope)
    with pytest.raises(ResourceDisabled):
        world.limiter.acquire("e", "r", ONE)
    lease.settle({"n": 3})  # work that was done is still charged
    world.admin.set_limits(daily(10), *scope)
    assert world.limiter.peek("e", "r").disabled
    assert world.admitted(1, ONE, "other", "elsewhere") == 1
    world.admin.enable(*scope)
    world.clock.advance(TTL)
    assert world.admitted(9, ONE) == 7


def test_a_reset_refills_every_shard_once(world):
    world.admin.set_limits(monthly(8))
    world.limiter.acquire("e", "r", {"n": 8})
    world.admin.grow_shards("e", "r", 2)
    world.admin.reset("e", "r")
    world.admin.grow_shards("e", "r", 4)
    world.clock.advance(1)
    assert world.admitted(10, ONE) == 8


@pytest.mark.parametrize("limits", [monthly(10), daily(10)])
def test_a_top_up_applies_once_and_may_exceed_capacity(world, limits):
    world.admin.set_limits(limits)
    applied = [world.admin.top_up("e", "r", {"n": 15}, idempotency_key="order#1") for _ in range(2)]
    assert (applied, world.balance("n")) == ([True, False], 25)
    with pytest.raises(ConfigurationError, match="other amounts"):
        world.admin.top_up("e", "r", {"n": 1}, idempotency_key="order#1")
    with pytest.raises(RequestTooLarge):
        world.limiter.acquire("e", "r", {"n": 26})
    world.limiter.acquire("e", "r", {"n": 20}).release()
    assert world.admitted(7, {"n": 5}) == 5


def test_a_top_up_names_a_limit_that_does_not_exist(single):
    single.admin.set_limits(daily(1, "tokens"))
    with pytest.raises(ConfigurationError, match="Did you mean 'tokens'"):
        single.admin.top_up("e", "r", {"token": 1})
    assert single.items() == []


def test_a_top_up_keeps_the_limits_that_a_call_passed(world):
    world.limiter.acquire("e", "r", {"n": 10}, limits=monthly(10))
    world.admin.top_up("e", "r", {"n": 2})
    world.clock.advance(1)
    assert world.admitted(3, ONE, limits=monthly(10)) == 2


def test_namespaces_share_nothing(stores):
    other = stores.new_admin(namespace="other")
    stores.admin.set_limits(daily(1))
    other.set_limits(daily(2))
    stores.admin.create_entity("e")
    assert stores.admitted(3, ONE) == 1
    stores.admin.disable("e")
    assert stores.admitted(3, ONE, limiter=stores.new_limiter(namespace="other")) == 2
    assert (other.list_entities(), len(other.audit())) == ([], 1)
    assert other.usage(resource="r")[0].consumed == {"n": 2}


def test_each_change_is_audited_with_who_when_before_and_after(stores):
    admin = stores.new_admin(actor="deploy-bot")
    admin.set_limits(daily(1), "e")
    stores.clock.advance(5)
    admin.set_limits(daily(2), "e")
    admin.set_limits(daily(2), "e")
    admin.create_entity("f")
    admin.top_up("e", "r", ONE)
    admin.grow_shards("e", "r", 2)
    admin.disable(resource="r")
    actions = ["disable", "grow_shards", "top_up", "create_entity", "set_limits", "set_limits"]
    assert [entry.action for entry in admin.audit()] == actions
    entry = admin.audit("e")[2]
    assert (entry.actor, entry.at.timestamp()) == ("deploy-bot", stores.clock())
    assert [state["limits"][0]["amount"] for state in (entry.before, entry.after)] == [1, 2]
    assert len(admin.audit(since=entry.at)) == 5
    assert [entry.action for entry in admin.audit(limit=2)] == actions[:2]
