"""A pause refuses in every process, until its time."""

import pickle
from datetime import timedelta

import pytest

from shardgate import Limit
from tests.support.wire import before
from tests.support.world import START, refusal, steer

ONE = {"n": 1}


@pytest.fixture
def w(single):
    single.admin.set_limits([Limit.per_minute("n", 600)])
    return single


@pytest.mark.parametrize("shard_count", [1, 4])
def test_a_warm_process_is_refused_with_the_time_left_and_spends_nothing(world, shard_count):
    w = world
    w.admin.set_limits([Limit.quota("n", 100, reset="day")])
    w.admin.grow_shards("e", "r", shard_count)
    assert w.admitted(8, ONE) == 8
    w.new_limiter().pause("e", "r", 20)
    w.clock.advance(5)
    for amount in (1, 90):  # from one shard, and from several
        error = refusal(w.new_limiter() if amount > 1 else w.limiter, {"n": amount})
        assert error.retry_after_seconds == 15
    assert "'r' is paused for 'e'" in str(pickle.loads(pickle.dumps(error)))
    assert w.limiter.peek("e", "r").paused_until == START + timedelta(seconds=20)
    assert w.admitted(1, ONE, resource="other") == 1
    w.clock.advance(15)
    assert w.admitted(100, ONE) == 92
    assert w.admin.status("e", "r").paused_until is None


def test_it_only_ever_lengthens(w):
    for seconds, left in [(20, 20), (5, 20), (0, 20), (30, 30)]:
        w.new_limiter().pause("e", "r", seconds)
        assert refusal(w.new_limiter(), ONE).retry_after_seconds == left


def test_it_adds_no_call_to_an_acquire(w):
    def calls_of(tries):
        w.wire.take_calls()
        w.admitted(tries, ONE)
        return [call.operation for call in w.wire.take_calls()]

    calls_of(1)
    w.new_limiter().pause("e", "r", 2)
    assert calls_of(50) == ["UpdateItem"]
    w.clock.advance(2)
    calls_of(1)
    assert calls_of(1) == ["UpdateItem"]
    assert "pu" not in w.items()[0]


def test_an_ancestor_s_pause_holds_its_descendants_and_is_recorded(w):
    w.admin.create_entity("org")
    w.admin.create_entity("e", "org", cascade=True)
    w.new_limiter().pause("org", "r", 20)
    assert w.admitted(3, ONE) == 0
    assert w.balance("n") == 600
    w.limiter.close()
    [row] = w.admin.refusals()
    assert (row.limited_entity_id, row.limit_name, row.count) == ("org", "(paused)", 3)


def test_it_outlasts_splits_merges_refunds_top_ups_and_the_aggregator(w, monkeypatch):
    lease = w.limiter.acquire("e", "r", {"n": 590})
    w.limiter.pause("e", "r", 300)
    changes = [
        lambda: w.admin.grow_shards("e", "r", 4),
        lambda: (w.clock.advance(30), w.aggregate()),
        lease.release,
        lambda: w.admin.top_up("e", "r", ONE),
        lambda: w.admin.set_limits([Limit.per_minute("n", 900)]),
        lambda: w.admin.shrink_shards("e", "r", 2),
    ]
    for change in changes:
        change()
        for shard in range(w.admin.status("e", "r").shard_count):
            limiter = w.new_limiter()
            steer(monkeypatch, shard)
            assert refusal(limiter, ONE).retry_after_seconds >= 270
        assert all(item["vu"] == {"N": "0"} for item in w.items())


def test_a_split_that_overtakes_it_is_paused_too(w):
    w.admitted(1, ONE)
    w.wire.on("UpdateItem", before(lambda: w.admin.grow_shards("e", "r", 4)))
    w.limiter.pause("e", "r", 20)
    assert ["pu" in item for item in w.items()] == [True] * 4


def test_a_refill_from_before_it_cannot_undo_it(w):
    w.admitted(1, {"n": 600})
    w.clock.advance(5)
    w.wire.on("UpdateItem", before(lambda: w.new_limiter().pause("e", "r", 20)))
    assert refusal(w.limiter, ONE).retry_after_seconds == 20


def test_the_retry_time_is_the_tokens_if_they_take_longer(w):
    w.limiter.charge("e", "r", {"n": 1200})
    w.limiter.pause("e", "r", 20)
    assert refusal(w.limiter, ONE).retry_after_seconds == 60.1


def test_a_reset_ends_it_but_not_a_later_one(w):
    w.limiter.pause("e", "r", 600)
    w.admin.reset("e", "r")
    assert w.admitted(1, ONE, limiter=w.new_limiter()) == 1
    w.admin.reset("e", "r")
    w.limiter.pause("e", "r", 5)
    assert refusal(w.new_limiter(), ONE).retry_after_seconds == 5


def test_it_holds_callers_with_their_own_limits_and_keeps_what_they_used(single):
    limits = [Limit.quota("n", 5, reset="day")]
    assert single.admitted(3, ONE, limits=limits) == 3
    single.limiter.pause("e", "r", 20)
    assert single.admitted(3, ONE, limits=limits) == 0
    single.clock.advance(20)
    assert single.admitted(3, ONE, limits=limits) == 2


def test_a_waiter_goes_when_it_ends(shardgate_sandbox):
    box, limits = shardgate_sandbox, [Limit.per_minute("n", 60)]
    started = box.clock()
    box.limiter().pause("e", "r", 20)
    box.limiter().acquire("e", "r", ONE, limits=limits, wait=30)
    assert box.clock() - started == 20


@pytest.mark.parametrize("options", [{"on_unavailable": "allow"}, {"prepay_seconds": 10}])
def test_one_that_is_known_holds_in_an_outage_and_over_prepaid_tokens(shardgate_sandbox, options):
    box = shardgate_sandbox
    box.admin().set_limits([Limit.per_minute("n", 6000)])
    limiter = box.limiter(**options)
    for _ in range(30):
        limiter.acquire("e", "r", ONE)
    limiter.pause("e", "r", 20)
    refusal(limiter, ONE)
    if "on_unavailable" in options:
        box.advance(5)
        with box.outage():
            refusal(limiter, ONE)


@pytest.mark.parametrize("seconds", [-1, 86_401, float("nan")])
def test_its_length_is_checked(w, seconds):
    with pytest.raises(ValueError, match="seconds must be between 0 and 86400"):
        w.limiter.pause("e", "r", seconds)


def test_it_does_not_refill_a_bucket_whose_callers_override_a_looser_limit(w):
    limits = [Limit.per_hour("n", 10)]
    assert w.admitted(10, ONE, limits=limits) == 10
    w.limiter.pause("e", "r", 1)
    w.clock.advance(2)
    assert w.admitted(10, ONE, limits=limits) == 0
