"""A limit that changes between rate and quota, or soft and hard, keeps what was used."""

from itertools import product

import pytest

from shardgate import ConfigurationError, Limit, RateLimiter, RateLimitExceeded
from tests.support.thorough import thorough
from tests.support.wire import error
from tests.support.world import refusal, steer

DAY = 86_400
KINDS = {
    "rate": lambda **options: Limit.per_day("n", 1600, **options),
    "calendar quota": lambda **options: Limit.quota("n", 1600, reset="day", **options),
    "first-use quota": lambda **options: Limit.quota("n", 1600, reset="24h", **options),
}
CHANGES = [
    (old, is_soft, new)
    for old, is_soft, new in product(KINDS, [True, False], KINDS)
    if is_soft or old != new
]


@pytest.fixture
def box(shardgate_sandbox):
    return shardgate_sandbox


def begin(box, limit, shards):
    box.admin().set_limits([limit])
    box.admin().grow_shards("e", "r", shards)


def admitted(box):
    """Tokens, in lots of 100, to a new process."""
    limiter, total = box.limiter(), 0
    for _ in range(20):
        try:
            limiter.acquire("e", "r", {"n": 100})
        except RateLimitExceeded:
            continue
        total += 100
    return total


def spend_on(box, monkeypatch, shard, amount):
    steer(monkeypatch, shard)
    box.limiter().acquire("e", "r", {"n": amount})


def balance(box):
    return box.admin().status("e", "r").limits["n"].balance


@pytest.mark.parametrize("shards", [thorough(1), 4])
@pytest.mark.parametrize("spent", [1000, 1600, 2400])
@pytest.mark.parametrize(("old", "is_soft", "new"), CHANGES)
def test_what_was_used_stays_used(box, old, is_soft, new, spent, shards):
    begin(box, KINDS[old](soft=is_soft), shards)
    if is_soft:
        box.limiter().acquire("e", "r", {"n": spent})
    else:
        box.limiter().acquire("e", "r", {"n": 1}).settle({"n": spent})
    assert balance(box) == 1600 - spent
    box.admin().set_limits([KINDS[new]()])
    assert admitted(box) == max(0, 1600 - spent)
    assert balance(box) == min(0, 1600 - spent)
    box.advance(2 * DAY)
    assert admitted(box) == 1600


@pytest.mark.parametrize("shards", [1, 4])
@pytest.mark.parametrize(("old", "new"), list(product(KINDS, KINDS)))
def test_a_spell_as_a_soft_limit_gives_nothing_back(box, old, new, shards):
    begin(box, KINDS[old](), shards)
    box.limiter().acquire("e", "r", {"n": 1000})
    box.admin().set_limits([KINDS[new](soft=True)])
    box.limiter().acquire("e", "r", {"n": 500})
    assert balance(box) == 100
    box.admin().set_limits([KINDS[old]()])
    assert admitted(box) == 100


@pytest.mark.parametrize("shards", [1, 4])
def test_a_spent_rate_that_becomes_a_quota_from_first_use_says_when_it_resets(box, shards):
    begin(box, KINDS["rate"](), shards)
    box.limiter().acquire("e", "r", {"n": 1600})
    box.admin().set_limits([KINDS["first-use quota"]()])
    with pytest.raises(RateLimitExceeded) as refused:
        box.limiter().acquire("e", "r", {"n": 100})
    assert refused.value.retry_after_seconds == DAY


def test_soft_use_that_keeps_landing_on_one_shard_is_all_counted(box, monkeypatch):
    begin(box, KINDS["rate"](soft=True), 4)
    for _ in range(16):
        steer(monkeypatch, 0)
        box.limiter().acquire("e", "r", {"n": 100})
    assert balance(box) == 0


def test_a_sharded_soft_limit_that_is_overdrawn_costs_one_write(box):
    begin(box, Limit.per_day("n", 16, soft=True), 4)
    events = []
    limiter = box.limiter(on_event=events.append)
    for _ in range(40):
        limiter.acquire("e", "r", {"n": 20})
    assert {event.calls for event in events[1:]} == {1}


def test_one_shard_s_debt_is_paid_by_the_others_when_the_limit_turns_hard(single):
    """As an earlier release leaves a soft rate."""
    single.admin.set_limits([KINDS["rate"](soft=True)])
    single.admin.grow_shards("e", "r", 4)
    root = next(item for item in single.items() if item["PK"]["S"].endswith("#0"))
    single.dynamodb.put_item(TableName=single.table, Item=root | {"tk:n": {"N": "-300000"}})
    single.admin.set_limits([KINDS["rate"]()])
    assert single.admitted(20, {"n": 100}) == 9


def test_debts_are_pooled_once_while_the_shards_go_on_accruing(single):
    single.admin.set_limits([Limit.per_minute("n", 10_007, soft=True)])
    single.admin.grow_shards("e", "r", 8)
    for amount in [150] * 8 + [12_000]:
        single.limiter.acquire("e", "r", {"n": amount})
        single.clock.advance(0.013)
    single.admin.set_limits([Limit.per_minute("n", 10_007)])

    def slowly(call):
        single.clock.advance(0.005)
        return call.forward()

    single.wire.take_calls()
    single.wire.on(lambda call: True, slowly, times=None)
    assert single.admitted(1, {"n": 1}, limiter=single.new_limiter(timeout=5)) == 0
    assert [call.operation for call in single.wire.calls].count("TransactWriteItems") == 1


@pytest.mark.parametrize(
    ("quota", "used", "rate", "left"), [(1000, 900, 50, 50), (100, 1, 900, 99)]
)
def test_a_quota_that_becomes_a_rate_keeps_what_was_left(box, quota, used, rate, left):
    begin(box, Limit.quota("n", quota, reset="month"), 1)
    box.limiter().acquire("e", "r", {"n": used})
    box.admin().set_limits([Limit.per_day("n", rate)])
    assert balance(box) == left


def test_a_refund_that_overtakes_the_change_to_a_quota_does_not_stack_on_accrual(single):
    single.admin.set_limits([Limit.per_second("n", 1600)])
    lease = single.new_limiter().acquire("e", "r", {"n": 1000})
    single.clock.advance(1)
    single.admin.set_limits([KINDS["calendar quota"]()])

    def after_the_refund(call):
        lease.release()
        return call.forward()

    single.wire.on(
        lambda call: "gen = " in call.params.get("ConditionExpression", ""), after_the_refund
    )
    assert single.admitted(30, {"n": 100}) == 16


@pytest.mark.parametrize(("shards", "shards_afterwards"), [(1, 1), (4, 4), (4, 1)])
def test_a_quota_takes_no_refund_from_before_a_spell_as_a_rate(box, shards, shards_afterwards):
    begin(box, KINDS["calendar quota"](), shards)
    lease = box.limiter().acquire("e", "r", {"n": 1000})
    box.admin().set_limits([Limit.per_second("n", 1600)])
    box.advance(1)
    box.limiter().acquire("e", "r", {"n": 1600})
    box.advance(1)
    box.admin().set_limits([KINDS["calendar quota"]()])
    box.limiter().acquire("e", "r", {"n": 100})
    box.admin().shrink_shards("e", "r", shards_afterwards)
    lease.release()
    assert admitted(box) == 1500


@pytest.fixture
def closed_in_debt(single):
    """A spent rate has become a quota from first use, and whoever closed its shards has died."""
    single.admin.set_limits([KINDS["rate"]()])
    single.admin.grow_shards("e", "r", 2)
    single.limiter.acquire("e", "r", {"n": 1}).settle({"n": 8000})
    single.admin.set_limits([KINDS["first-use quota"]()])
    single.wire.on("TransactWriteItems", error("AccessDeniedException"))
    with pytest.raises(ConfigurationError):
        single.new_limiter().acquire("e", "r", {"n": 1})
    return single


def test_shards_that_await_pooling_give_a_true_retry_time(closed_in_debt):
    w = closed_in_debt
    w.admin.set_limits([Limit.per_minute("n", 1)], "child")
    w.admin.create_entity("e")
    w.admin.create_entity("child", "e", cascade=True)
    limiter = w.new_limiter()
    w.admin.move_entity("child", None)
    limiter.acquire("child", "r", {"n": 1})
    w.admin.move_entity("child", "e")
    w.clock.advance(10)  # the child refuses, so its parent is only looked at
    assert refusal(limiter, {"n": 1}, "child").retry_after_seconds == DAY - 10


def test_a_debt_that_is_pooled_after_its_period_begins_the_next(closed_in_debt):
    w = closed_in_debt
    w.clock.advance(DAY)
    assert refusal(w.new_limiter(), {"n": 1}).retry_after_seconds == DAY
    w.clock.advance(DAY)
    assert w.admitted(1, {"n": 1600}, limiter=w.new_limiter()) == 1


def test_a_shard_that_changes_before_shard_0_shares_its_period(box, monkeypatch):
    """With a period of its own, it would pay none of the others' debt."""
    begin(box, KINDS["rate"](), 4)
    box.admin().set_limits([KINDS["first-use quota"](soft=True)])
    for shard, amount in [(2, 1), (0, 400), (1, 400), (3, 400)]:
        spend_on(box, monkeypatch, shard, amount)
        box.advance(1)
    box.admin().set_limits([Limit.quota("n", 1300, reset="24h")])
    spend_on(box, monkeypatch, 2, 90)
    steer(monkeypatch, 2)
    assert refusal(box.limiter(), {"n": 90}).retry_after_seconds == DAY - 4


@pytest.mark.parametrize("old_period", ["calendar quota", "first-use quota"])
def test_a_shard_that_kept_an_older_period_ends_it_with_the_others(box, monkeypatch, old_period):
    begin(box, KINDS["rate"](), 4)
    box.admin().set_limits([KINDS[old_period](soft=True)])
    spend_on(box, monkeypatch, 2, 1)
    box.advance(DAY - 3600)
    box.admin().set_limits([KINDS["rate"](soft=True)])
    spend_on(box, monkeypatch, 0, 1)
    box.admin().set_limits([KINDS["first-use quota"]()])
    for shard in range(4):
        spend_on(box, monkeypatch, shard, 390)
    box.advance(7200)
    assert admitted(box) == 0
    box.advance(DAY - 7200)
    assert admitted(box) == 1600


def test_a_period_that_a_slower_clock_has_yet_to_end_is_no_older_kind_s(box, monkeypatch):
    begin(box, Limit.quota("n", 1600, reset="1h"), 4)
    box.limiter().acquire("e", "r", {"n": 1600})
    box.advance(3599.5)
    ahead = RateLimiter(box._table_name, clock=lambda: box.clock() + 1, transport=box._backend)
    steer(monkeypatch, 0, 0)
    ahead.acquire("e", "r", {"n": 100})
    box.admin().set_limits([Limit.quota("n", 1600, reset="2h")])
    box.limiter().acquire("e", "r", {"n": 100})
    box.advance(120)
    assert admitted(box) == 1400
