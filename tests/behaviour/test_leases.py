"""Correcting a charge after the work."""

import contextlib

import pytest

from shardgate import ConfigurationError, Limit, RateLimiterUnavailable
from shardgate_core.replies import Outcome, Reply
from tests.support.world import in_threads, refusal


@pytest.fixture
def w(world):
    world.admin.set_limits([Limit.per_minute("rpm", 10), Limit.per_minute("tpm", 1000)])
    return world


def test_a_lease_is_charged_before_the_work(racing):
    racing.admin.set_limits([Limit.per_minute("tpm", 100)])
    limiters = [racing.new_limiter() for _ in range(3)] + [racing.limiter] * 2
    assert (
        sum(in_threads(lambda each: racing.admitted(1, {"tpm": 60}, limiter=each), limiters)) == 1
    )


def test_settle_adjust_and_release(w):
    lease = w.limiter.acquire("e", "r", {"rpm": 1, "tpm": 500})
    for change, left in [
        (lambda: lease.settle({"tpm": 620}), 380),
        (lambda: lease.settle({"tpm": 620}), 380),
        (lambda: lease.adjust({"tpm": -20, "rpm": 1}), 400),
        (lease.release, 1000),
        (lease.release, 1000),
    ]:
        change()
        assert lease.limits["tpm"].available == w.balance("tpm") == left
    assert (lease.consumed, w.balance("rpm")) == ({"rpm": 0, "tpm": 0}, 10)


def test_a_lease_says_what_remains_and_when_it_resets_with_no_call(w):
    lease = w.limiter.acquire("e", "r", {"rpm": 1, "tpm": 500})
    w.wire.take_calls()
    found = [(s.name, s.available, s.reset_after_seconds) for s in lease.statuses]
    assert (found, w.wire.calls) == ([("rpm", 9, 6), ("tpm", 500, 30)], [])


def test_debt_is_repaid_before_anything_passes(w):
    w.limiter.acquire("e", "r", {"rpm": 1}).adjust({"tpm": 1500})
    assert w.balance("tpm") == -500
    assert refusal(w.limiter, {"tpm": 0}).retry_after_seconds == 30
    assert refusal(w.limiter, {"tpm": 100}).retry_after_seconds == 36


@pytest.mark.parametrize("limit", [Limit.per_day("n", 100), Limit.quota("n", 100, reset="day")])
def test_debt_is_the_entity_s_not_the_shard_s(world, limit):
    world.admin.set_limits([limit])
    world.admin.grow_shards("e", "r", 4)
    lease = world.limiter.acquire("e", "r", {"n": 1})
    lease.settle({"n": 90})
    assert world.admitted(12, {"n": 1}, limiter=world.new_limiter()) == 10
    lease.settle({"n": 130})
    assert [s.balances["n"] for s in world.admin.status("e", "r").shards] == [-10] * 4


def test_a_refund_or_top_up_pays_a_quota_s_debt_first(world):
    world.admin.set_limits([Limit.quota("n", 100, reset="day")])
    world.admin.grow_shards("e", "r", 2)
    early = world.limiter.acquire("e", "r", {"n": 30})
    world.limiter.acquire("e", "r", {"n": 1}).settle({"n": 120})
    early.release()
    assert world.admitted(1, {"n": 1}, limiter=world.new_limiter()) == 0
    world.admin.top_up("e", "r", {"n": 23})
    assert world.admitted(15, {"n": 1}, limiter=world.new_limiter()) == 3


def test_a_lease_cannot_return_more_than_it_took_or_name_a_typo(w):
    lease = w.limiter.acquire("e", "r", {"tpm": 5})
    with pytest.raises(ValueError, match="has charged 5"):
        lease.adjust({"tpm": -6})
    with pytest.raises(ConfigurationError, match="'tpn'"):
        lease.settle({"tpn": 6})
    with pytest.raises(ValueError, match="not on 'x'"):
        lease.settle({"tpm": 6}, resource="x")
    assert w.balance("tpm") == 995


@pytest.mark.parametrize(
    ("refund", "reported", "error", "charged"),
    [
        (False, None, OSError, 100),
        (True, None, OSError, 0),
        (True, 900, OSError, 900),
        (False, 900, OSError, 900),
        (True, None, KeyboardInterrupt, 100),
    ],
)
def test_what_an_error_inside_with_leaves_charged(w, refund, reported, error, charged):
    with (
        pytest.raises(error),
        w.limiter.acquire("e", "r", {"tpm": 100}, refund_on_error=refund) as lease,
    ):
        if reported:
            lease.settle({"tpm": reported})
        raise error
    assert w.balance("tpm") == 1000 - charged


def test_a_refund_lifts_no_balance_past_capacity_but_corrects_usage(w):
    lease = w.limiter.acquire("e", "r", {"tpm": 800})
    w.clock.advance(60)
    w.limiter.acquire("e", "r", {"tpm": 300})
    lease.release()
    assert w.admitted(11, {"tpm": 100}) == 10
    assert w.admin.usage("e")[0].consumed == {"tpm": 1300}


def test_a_refund_does_not_reach_a_later_period(world):
    world.admin.set_limits([Limit.quota("n", 10, reset="hour")])
    lease = world.limiter.acquire("e", "r", {"n": 6})
    world.clock.advance(3600)
    world.limiter.acquire("e", "r", {"n": 10})
    lease.release()
    assert world.balance("n") == 0


def test_a_refill_does_not_stack_on_a_refund_that_it_did_not_see(world):
    world.admin.set_limits([Limit.per_minute("n", 64)])
    lease = world.new_limiter().acquire("e", "r", {"n": 32})
    world.clock.advance(60)
    world.limiter.peek("e", "r")

    def refund_first(call):
        lease.release()
        return call.forward()

    world.wire.on("UpdateItem", refund_first)
    world.limiter.acquire("e", "r", {"n": 40})
    assert world.balance("n") == 24


def test_generous_estimates_cost_no_accrual(w):
    for _ in range(40):
        w.limiter.acquire("e", "r", {"tpm": 600}).settle({"tpm": 100})
        w.clock.advance(6)
    assert w.balance("tpm") >= 1000 - 1000 / 8  # all but one slot of recent use


def test_adjustments_from_several_threads_all_count(racing):
    racing.admin.set_limits([Limit.per_minute("n", 100)])
    lease = racing.limiter.acquire("e", "r", {"n": 50})
    in_threads(lambda amount: lease.adjust({"n": amount}), [3, -1] * 8)
    assert racing.balance("n") == 34


@pytest.fixture
def quota(shardgate_sandbox):
    box = shardgate_sandbox
    box.admin().set_limits([Limit.quota("n", 1000, reset="day")])
    box.left = lambda entity="e": box.admin().status(entity, "r").limits["n"].available
    return box


@pytest.mark.parametrize("mode", ["block", "allow"])
@pytest.mark.parametrize("shard_count", [1, 4])
def test_a_refund_that_was_never_sent_can_be_repeated(quota, mode, shard_count):
    quota.admin().grow_shards("e", "r", shard_count)
    lease = quota.limiter(on_unavailable=mode).acquire("e", "r", {"n": 800})
    with quota.outage(), contextlib.suppress(RateLimiterUnavailable):
        lease.settle({"n": 100})
    assert quota.left() == 200
    for _ in range(2):
        lease.settle({"n": 100})
        assert quota.left() == 900


def test_a_refund_that_may_have_been_applied_is_not_repeated(quota, monkeypatch):
    limiter, perform = quota.limiter(), quota._perform
    lease = limiter.acquire("e", "r", {"n": 500})
    limiter.acquire("e", "r", {"n": 500})
    replies = [Reply(Outcome.UNKNOWN, {})]

    def land_once_and_go_silent(call):
        if replies:
            perform(call)
        return replies.pop() if replies else Reply(Outcome.UNREACHABLE, {})

    with monkeypatch.context() as patch, pytest.raises(RateLimiterUnavailable):
        patch.setattr(quota, "_perform", land_once_and_go_silent)
        lease.release()
    lease.release()
    assert quota.left() == 500


def test_releasing_a_degraded_cascade_returns_the_levels_that_were_debited(quota, monkeypatch):
    quota.admin().create_entity("org")
    quota.admin().create_entity("e", "org", cascade=True)
    perform = quota._perform

    def the_parent_is_down(call):
        return Reply(Outcome.UNREACHABLE, {}) if "BUCKET#org" in str(call) else perform(call)

    with monkeypatch.context() as patch:
        patch.setattr(quota, "_perform", the_parent_is_down)
        lease = quota.limiter(on_unavailable="allow").acquire("e", "r", {"n": 300})
    assert (lease.degraded, quota.left()) == (True, 700)
    lease.release()
    assert (quota.left(), quota.left("org")) == (1000, 1000)
