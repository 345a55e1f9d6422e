"""Blocks of tokens debited ahead, in virtual time."""

import pytest

from shardgate import Limit, RateLimitExceeded, ResourceDisabled
from shardgate_core.replies import Outcome, Reply

ONE = {"n": 1}


@pytest.fixture
def box(shardgate_sandbox):
    box = shardgate_sandbox
    box.admin().set_limits([Limit.quota("n", 10_000, reset="hour")])
    box.routes = []
    box.prepaying = box.limiter(prepay_seconds=1, on_event=lambda e: box.routes.append(e.route))
    return box


def spend(box, count, step=0.001):
    for _ in range(count):
        lease = box.prepaying.acquire("e", "r", ONE)
        box.advance(step)
    return lease


def balance(box):
    return box.admin().status("e", "r").limits["n"].balance


def test_steady_demand_is_served_from_blocks_and_the_rest_goes_back(box):
    spend(box, 2000).settle({"n": 5})
    assert box.routes.count("prepaid") > 1980
    assert 6800 < balance(box) < 7996
    box.advance(1)
    assert balance(box) == 7996
    assert box.admin().usage("e")[0].consumed == {"n": 2004}


def test_sparse_demand_prepays_nothing(box):
    spend(box, 20, step=0.5)
    assert "prepaid" not in box.routes


def test_closing_returns_what_is_left(box):
    spend(box, 100)
    box.prepaying.close()
    assert balance(box) == 9900


def test_closing_also_returns_a_block_that_arrives_while_another_goes_back(box, monkeypatch):
    box.prepaying = box.limiter(prepay_seconds=60)
    spend(box, 100)
    perform, orders, spent, healed = box._perform, [], 100, {"debit": 1, "refund": 1}

    def throttle(call):
        kind = "refund" if "bs = " in call.params.get("ConditionExpression", "") else "debit"
        if box.clock() < started + healed[kind]:
            orders.append(call)
            return Reply(Outcome.BUSY, {})
        return perform(call)

    started = box.clock()
    monkeypatch.setattr(box, "_perform", throttle)
    while not orders:
        spend(box, 1, step=0)
        spent += 1
    healed["debit"] = 0
    box.prepaying.close()
    assert balance(box) == 10_000 - spent


def test_processes_that_prepay_admit_exactly_the_limit(box):
    box.admin().set_limits([Limit.quota("n", 600, reset="hour")])
    limiters, admitted = [box.limiter(prepay_seconds=1) for _ in range(3)], 0
    for _ in range(400):
        for limiter in limiters:
            try:
                limiter.acquire("e", "r", ONE)
                admitted += 1
            except RateLimitExceeded:
                box.advance(0.01)
    assert admitted == 600


def test_a_block_does_not_outlive_its_quota_period(box):
    box.advance(3599.9)
    spend(box, 100)
    box.routes.clear()
    spend(box, 1)
    assert box.routes == ["slow"]


def test_the_kill_switch_holds_within_the_horizon(box):
    spend(box, 100)
    box.admin().disable("e")
    with pytest.raises(ResourceDisabled):
        spend(box, 1001)
