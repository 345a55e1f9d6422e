"""Quota periods and schedules."""

from datetime import datetime, timedelta

import pytest

from shardgate import Limit, RequestTooLarge
from tests.support.crowd import python_calls
from tests.support.world import refusal, steer

ONE = {"n": 1}


@pytest.mark.parametrize(
    ("reset", "tz", "now", "expected"),
    [
        ("hour", "Asia/Kolkata", "2035-01-08T12:10Z", "2035-01-08T12:30Z"),
        ("hour", "America/New_York", "2035-11-04T05:30Z", "2035-11-04T06:00Z"),
        ("day", "America/New_York", "2035-03-11T05:00Z", "2035-03-12T04:00Z"),
        ("day", "America/Havana", "2035-03-10T12:00Z", "2035-03-11T05:00Z"),
        ("week", "UTC", "2035-01-08T00:00Z", "2035-01-15T00:00Z"),
        ("month", "Asia/Tokyo", "2035-12-31T14:59Z", "2035-12-31T15:00Z"),
        ("month:15", "UTC", "2035-01-15T00:00Z", "2035-02-15T00:00Z"),
        ("month:31", "UTC", "2036-02-01T00:00Z", "2036-02-29T00:00Z"),
        ("30 9 * * mon-fri", "Europe/Paris", "2035-01-12T09:00Z", "2035-01-15T08:30Z"),
        (timedelta(hours=5), "UTC", "2035-01-08T12:34Z", "2035-01-08T17:34Z"),
    ],
)
def test_a_quota_returns_whole_exactly_at_its_reset(single, reset, tz, now, expected):
    single.admin.set_limits([Limit.quota("n", 2, reset=reset, tz=tz)])
    single.clock.set(now)
    lease = single.limiter.acquire("e", "r", {"n": 2})
    seconds = (datetime.fromisoformat(expected) - datetime.fromisoformat(now)).total_seconds()
    assert refusal(single.limiter, ONE).retry_after_seconds == seconds
    assert lease.limits["n"].reset_after_seconds == seconds
    single.clock.advance(seconds - 0.001)
    assert single.admitted(1, ONE) == 0
    single.clock.advance(0.001)
    assert single.admitted(3, ONE) == 2


def test_a_sharded_quota_rolls_over_once(world):
    world.admin.set_limits([Limit.quota("n", 8, reset="day")])
    world.admin.grow_shards("e", "r", 4)
    for _ in range(2):
        assert world.admitted(10, ONE) == 8
        world.clock.advance(86_400)


def test_shards_share_one_period_from_first_use(world, monkeypatch):
    world.admin.set_limits([Limit.quota("n", 4, reset="1h")])
    world.admin.grow_shards("e", "r", 2)
    for _ in range(2):
        world.clock.advance(7777)
        world.limiter.peek("e", "r")
        steer(monkeypatch, 1)
        world.limiter.acquire("e", "r", ONE)
        world.clock.advance(600)
        assert world.admitted(5, ONE) == 3
        assert refusal(world.limiter, {"n": 4}).retry_after_seconds == 3000


def office_hours():
    return Limit.per_minute("n", 2).during("mon-fri 09:00-17:00", 6, tz="America/New_York")


@pytest.mark.parametrize(
    ("now", "expected"),
    [
        ("2035-01-08T14:00Z", 6),
        ("2035-01-08T13:59Z", 2),
        ("2035-01-13T15:00Z", 2),
        ("2035-07-09T13:00Z", 6),
    ],
)
def test_a_schedule_follows_the_local_week(single, now, expected):
    single.admin.set_limits([office_hours()])
    single.clock.set(now)
    assert single.admitted(8, ONE) == expected


def test_a_schedule_change_clamps_down_and_accrues_up(world):
    world.admin.set_limits([office_hours()])
    world.clock.set("2035-01-08T21:59:59Z")
    world.limiter.acquire("e", "r", ONE)
    world.clock.advance(1)
    assert world.admitted(5, ONE) == 2
    with pytest.raises(RequestTooLarge):
        world.limiter.acquire("e", "r", {"n": 7})
    wait = refusal(world.limiter, {"n": 5}).retry_after_seconds
    assert wait == 16 * 3600 + 30
    world.clock.advance(wait)
    assert world.admitted(2, {"n": 5}) == 1


def test_a_window_may_cross_midnight_and_the_first_one_wins(single):
    single.admin.set_limits([Limit.per_day("n", 1).during("sun 22:00-06:00", 3).during("mon", 5)])
    for entity, now, expected in [("a", "2035-01-08T05:59Z", 3), ("b", "2035-01-08T06:00Z", 5)]:
        single.clock.set(now)
        assert single.admitted(6, ONE, entity) == expected


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: Limit.quota("n", 1, reset="monthly"), "Did you mean 'month'"),
        (lambda: Limit.quota("n", 1, reset="0 0 31 2 *"), "cron"),
        (lambda: Limit.quota("n", 1, reset="month:32"), "billing day"),
        (lambda: Limit.quota("n", 1, reset="day", tz="Mars/Olympus"), "time zone"),
        (lambda: Limit.quota("n", 1, reset="day").during("mon", 2), "quota"),
        (lambda: Limit.per_day("n", 1).during("9-5", 2), "a window is"),
        (lambda: Limit.per_day("n", -1), "amount"),
        (lambda: Limit.per("n", 1, 0), "period"),
        (lambda: Limit.per_day("wcu", 1), "reserved"),
    ],
)
def test_a_bad_limit_says_why(make, words):
    with pytest.raises(ValueError, match=words):
        make()


def test_a_shard_opens_no_period_of_its_own_under_an_older_policy(world, monkeypatch):
    world.admin.set_limits([Limit.quota("n", 4, reset="1h")])
    world.admin.grow_shards("e", "r", 2)
    world.limiter.peek("e", "r")
    child = max(world.items(), key=lambda item: item["PK"]["S"])
    world.admin.reset("e", "r")
    world.dynamodb.put_item(TableName=world.table, Item=child)  # the reset has yet to reach it
    steer(monkeypatch, 1)
    world.limiter.acquire("e", "r", ONE)
    world.clock.advance(600)
    assert world.admitted(5, ONE) == 3
    world.clock.advance(3000)
    assert world.admitted(5, ONE) == 4


@pytest.mark.parametrize("policy_has_changed", [False, True])
def test_a_retry_time_far_ahead_takes_little_work(shardgate_sandbox, policy_has_changed):
    box, admin, both = shardgate_sandbox, shardgate_sandbox.admin(), {"a": 1, "b": 1}
    limits = [
        Limit.per_day("a", 32_000).during("mon-fri 09:00-17:00", 64_000),
        Limit.per_day("b", 32_000).during("22:00-06:00", 48_000),
    ]
    admin.set_limits(limits)
    admin.grow_shards("e", "r", 32)
    box.limiter().acquire("e", "r", both).settle(dict.fromkeys(both, 41 * 32_000))
    box.advance(40_000)
    if policy_has_changed:
        admin.set_limits([Limit.per_day("c", 1)], "e")
    refusals = []
    # Looking at every shard in each of the 130 stretches takes over five million.
    assert python_calls(lambda: refusals.append(refusal(box.limiter(), both))) < 250_000
    assert python_calls(refusals[0].headers) < 150_000
    assert 38 < refusals[0].retry_after_seconds / 86_400 < 40
    box.advance(refusals[0].retry_after_seconds)
    box.limiter().acquire("e", "r", both)


@pytest.mark.parametrize("shards", [1, 4])
def test_a_spent_monthly_quota_beside_one_by_the_minute_gives_a_retry_time(
    shardgate_sandbox, shards
):
    box = shardgate_sandbox
    box.admin().set_limits(
        [Limit.quota("a", 10, reset="minute"), Limit.quota("b", 5, reset="month")]
    )
    box.admin().grow_shards("e", "r", shards)
    box.limiter().acquire("e", "r", {"a": 5, "b": 5})
    assert refusal(box.limiter(), {"a": 1, "b": 1}).retry_after_seconds == 31 * 86_400
