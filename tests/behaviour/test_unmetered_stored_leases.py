"""A lease with an id that overload admits: only its process counts what it uses."""

import pytest

from shardgate import Limit
from shardgate._model import lru
from shardgate_core.replies import Outcome, Reply
from tests.support.delays import THROTTLED, answer_debits, script
from tests.support.world import refusal


def throttled_limiter(box, **settings):
    """It has seen 99 left, and its debits are throttled from now on."""
    box.admin().set_limits([Limit.quota("n", 100, reset="month")])
    limiter = box.limiter(**settings)
    limiter.acquire("e", "r", {"n": 1})
    answer_debits(box, THROTTLED)
    return limiter


@pytest.fixture(params=["allow", "local"])
def limiter(request, shardgate_sandbox):
    return throttled_limiter(shardgate_sandbox, on_unavailable=request.param, local_fraction=1)


@pytest.fixture(params=["unstored", "stored", "repeat", "found"])
def lease(request, limiter, shardgate_sandbox):
    """Each copy of a lease of 10. With time to wait, the first learns that it is stored."""
    is_stored = request.param == "stored"
    first = limiter.acquire("e", "r", {"n": 10}, lease_id="job", wait=5 * is_stored)
    assert (first.degraded, bool(first._ledger.stored)) == (True, is_stored)
    shardgate_sandbox.advance(1)
    if request.param == "repeat":
        return limiter.acquire("e", "r", {"n": 10}, lease_id="job")
    return limiter.lease("e", "job") if request.param == "found" else first


def assert_has_left(limiter, amount):
    refusal(limiter, {"n": amount + 1})
    assert limiter.acquire("e", "r", {"n": amount}).degraded


def test_settling_upwards_holds_back_later_calls(limiter, lease):
    lease.settle({"n": 95})
    lease.settle({"n": 95})
    assert_has_left(limiter, 4)


def test_a_release_refunds_only_what_was_added_as_a_repeat_may_use_the_rest(limiter, lease):
    lease.settle({"n": 95})
    lease.release()
    assert_has_left(limiter, 89)


@pytest.mark.parametrize("lease", ["stored", "repeat", "found"], indirect=True)
def test_two_copies_in_one_process_count_one_total(limiter, lease):
    limiter.lease("e", "job").settle({"n": 50})
    lease.settle({"n": 50})
    lease.adjust({"n": -1})
    assert_has_left(limiter, 50)


def test_a_copy_that_was_found_at_a_higher_total_counts_its_return_to_that(limiter, lease):
    lease.settle({"n": 90})
    other = limiter.lease("e", "job")
    lease.settle({"n": 10})
    other.settle({"n": 90})
    assert_has_left(limiter, 9)


@pytest.mark.parametrize("order", ["found", "found first", "first found"])
def test_what_any_copy_adds_counts_against_the_local_fraction(shardgate_sandbox, order):
    box = shardgate_sandbox
    limiter = throttled_limiter(box, on_unavailable="local", local_fraction=0.5)
    copies = {"first": limiter.acquire("e", "r", {"n": 10}, lease_id="job", wait=5)}
    copies["found"] = limiter.lease("e", "job")
    for name in order.split():
        copies[name].adjust({"n": 30 / len(order.split())})
    with box.outage():
        script(box, reply_seconds=lambda call: 0.005)
        assert_has_left(limiter, 10)


def test_what_is_added_to_a_lease_from_an_outage_counts_under_overload(shardgate_sandbox):
    box = shardgate_sandbox
    limiter = throttled_limiter(box, on_unavailable="allow")
    answer_debits(box, Reply(Outcome.UNREACHABLE, {}, "down"))
    first = limiter.acquire("e", "r", {"n": 10}, lease_id="job", wait=5)
    answer_debits(box, THROTTLED)
    first.settle({"n": 10})
    limiter.lease("e", "job").settle({"n": 100})
    assert_has_left(limiter, 9)


@pytest.mark.parametrize("lease", ["stored", "found"], indirect=True)
def test_a_total_that_the_process_has_forgotten_is_not_refunded_twice(limiter, lease, monkeypatch):
    monkeypatch.setattr(lru, "CACHE_ENTRIES", 8)
    lease.settle({"n": 60})
    limiter.lease("e", "job").settle({"n": 10})
    limiter.acquire("e", "r", {"n": 50})
    for number in range(9):
        limiter.acquire("other", "r", {"n": 1}, lease_id=f"{number}", wait=5).adjust({"n": 1})
    lease.settle({"n": 10})
    assert_has_left(limiter, 39)
