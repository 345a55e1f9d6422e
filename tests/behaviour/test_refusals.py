"""Limiters record who was refused, cheaply and never at a request's expense."""

import logging
from contextlib import suppress
from datetime import timedelta

import pytest

from shardgate import Limit, ShardgateError
from tests.support.wire import error, lose_reply, throttle
from tests.support.world import START, wait_until

ONE = {"n": 1}
NONE_LEFT = [Limit.quota("n", 1, reset="month")]


def is_record(call):
    return call.operation == "PutItem" and "/REFUSALS#" in call.key


def attempt(limiter, entity="e", resource="r", amounts=ONE, times=1, **options):
    for _ in range(times):
        with suppress(ShardgateError):
            limiter.acquire(entity, resource, amounts, **options)


def recorded(admin, *scope, **options):
    return [
        (row.entity_id, row.resource, row.limited_entity_id, row.limit_name, row.shadow, row.count)
        for row in admin.refusals(*scope, **options)
    ]


@pytest.fixture
def box(shardgate_sandbox):
    shardgate_sandbox.admin().set_limits(NONE_LEFT)
    return shardgate_sandbox


def test_close_records_who_was_refused_by_whose_limit_and_when(everywhere):
    w = everywhere
    w.admin.create_entity("org")
    w.admin.create_entity("key", parent_id="org", cascade=True)
    w.admin.set_limits([Limit.quota("n", 9, reset="month")], "key")
    w.admin.set_limits(NONE_LEFT, "org")
    assert w.admitted(3, ONE, "key") == 1
    w.clock.advance(30)
    assert w.admitted(1, ONE, "key") + w.admitted(1, ONE, "org") == 0
    assert w.admin.refusals() == []
    w.limiter.close()
    assert recorded(w.admin) == [
        ("key", "r", "org", "n", False, 3),
        ("org", "r", "org", "n", False, 1),
    ]
    [row] = w.admin.refusals("key")
    assert (row.first, row.last) == (START, START + timedelta(seconds=30))


def test_rows_add_up_over_processes_and_are_found_by_entity_resource_and_time(box):
    admin = box.admin()
    for entity, resource, times in [("a", "x", 3), ("a", "y", 2), ("b", "x", 6), ("a", "x", 2)]:
        box.advance(3600)
        with box.limiter() as limiter:
            attempt(limiter, entity, resource, times=times)

    def counts(*scope, **options):
        return [(row[0], row[1], row[5]) for row in recorded(admin, *scope, **options)]

    assert counts() == counts(None, "*") == [("b", "x", 5), ("a", "x", 4), ("a", "y", 1)]
    assert counts("a") == [("a", "x", 4), ("a", "y", 1)]
    assert counts(None, "x") == [("b", "x", 5), ("a", "x", 4)]
    assert counts(since=admin.refusals("b")[0].last) == [("b", "x", 5), ("a", "x", 2)]
    assert counts("nobody") == []
    box.advance(7 * 86_400 - 1)
    assert counts() == [("a", "x", 2)]


def test_each_kind_of_refusal_names_its_limit_and_shadow_ones_come_last(box):
    admin, limiter = box.admin(), box.limiter()
    admin.set_limits([Limit.per_day("none", 0), Limit.credits("usd")])
    admin.set_limits([Limit.per_day("all", 5)], "e", "*")
    admin.set_limits([Limit.per_day("trial", 1, shadow=True)], "e", "s")
    attempt(limiter, resource="s", amounts={"trial": 1}, times=9)
    attempt(limiter, amounts={"none": 1}, times=3)
    attempt(limiter, amounts={"usd": 1}, times=2)
    attempt(limiter, amounts={"all": 6})
    attempt(limiter, amounts={"typo": 1})
    with box.outage():
        attempt(limiter, amounts={"all": 1})
    limiter.close()
    assert recorded(admin) == [
        ("e", "r", "e", "none", False, 3),
        ("e", "r", "e", "usd", False, 2),
        ("e", "r", "e", "all", False, 1),
        ("e", "s", "e", "trial", True, 8),
    ]


def test_a_request_that_waits_and_is_admitted_was_not_refused(box):
    box.admin().set_limits([Limit.per_second("n", 1)])
    with box.limiter() as limiter:
        for _ in range(3):
            limiter.acquire("e", "r", ONE, wait=5)
    assert box.admin().refusals() == []


def test_a_process_that_falls_silent_records_within_a_minute(box):
    attempt(box.limiter(), times=5)
    box.advance(59)
    assert recorded(box.admin()) == []
    box.advance(1)
    assert recorded(box.admin()) == [("e", "r", "e", "n", False, 4)]


def test_a_flood_is_one_write_a_minute_and_none_when_nobody_is_refused(racing):
    w = racing
    w.admin.set_limits(NONE_LEFT)
    attempt(w.limiter)
    for minute in range(1, 4):
        attempt(w.limiter, times=1000)
        w.limiter.peek("e", "r")  # by which time the writer is waiting
        w.clock.advance(60)
        attempt(w.limiter, f"new-{minute}")
        wait_until(lambda minute=minute: len(w.items("REFUSALS")) == minute)
    w.limiter.close()
    assert sum(map(is_record, w.wire.calls)) == 3
    assert recorded(w.admin) == [("e", "r", "e", "n", False, 3000)]
    expiry = int(w.items("REFUSALS")[0]["ttl"]["N"]) - START.timestamp()
    assert 7 * 86_400 < expiry <= 7 * 86_400 + 180


def test_it_can_be_turned_off(box):
    with box.limiter(record_refusals=False) as limiter:
        attempt(limiter, times=3)
    assert box.admin().refusals() == []


def test_a_crowd_of_long_ids_fits_one_item_that_keeps_the_worst_and_the_sum(single):
    w = single
    w.admin.set_limits([Limit.per_day("n", 0)], resource="r")
    crowd = [f'{number}"#é' + "😀" * 40 for number in range(400)]
    attempt(w.limiter, "worst", times=7)
    for entity in crowd:
        attempt(w.limiter, entity)
    w.limiter.close()
    [item] = w.items("REFUSALS")
    assert len(item["rows"]["S"].encode()) <= 32_000
    others, worst, *rest = recorded(w.admin)
    assert (others[:4], worst[0], worst[5]) == ((None, "r", None, "n"), "worst", 7)
    assert others[5] + len(rest) == len(crowd)
    assert rest and {row[0] for row in rest} < set(crowd)


def test_against_an_older_stack_it_says_so_once_and_limits_as_before(racing, caplog):
    w = racing
    w.admin.set_limits(NONE_LEFT)
    w.wire.on(is_record, error("AccessDeniedException"), times=None)
    for minutes in (1, 1, 60, 1):
        attempt(w.limiter, times=2)
        w.limiter.close()
        w.clock.advance(60 * minutes)
    assert [record.levelno for record in caplog.records] == [logging.WARNING]
    assert "refusals are not being recorded" in caplog.text
    assert sum(map(is_record, w.wire.calls)) == 1
    assert w.admitted(2, ONE, "other") == 1


@pytest.mark.parametrize("fault", [throttle(), lose_reply], ids=["throttled", "reply lost"])
def test_a_failed_write_counts_each_refusal_once(single, fault):
    w = single
    w.admin.set_limits(NONE_LEFT)
    w.wire.on(is_record, fault)
    for _ in range(2):
        attempt(w.limiter, times=3)
        w.limiter.close()
    assert recorded(w.admin) == [("e", "r", "e", "n", False, 5)]


def test_failed_writes_do_not_open_the_breaker(single):
    w = single
    w.admin.set_limits([Limit.per_day("n", 0), Limit.per_day("m", 9)])
    w.wire.on(is_record, error("InternalServerError", 500), times=None)
    for _ in range(20):
        attempt(w.limiter)
        w.limiter.close()
    assert sum(map(is_record, w.wire.calls)) == 20
    assert w.admitted(1, {"m": 1}) == 1
