"""A lease with an id that is admitted, and then cannot be stored in time."""

import asyncio
import json

import pytest

from shardgate import ConfigurationError, Limit, RateLimiterUnavailable, RateLimitExceeded
from shardgate_core.replies import Outcome, Reply
from tests.support.delays import THROTTLED, script, stores_lease, takes_slots, writes_lease
from tests.support.world import refusal

QUOTA = Limit.quota("n", 100, reset="month")
SLOT, JOB = {"streams": 1}, {"streams": 1, "n": 40}
MODES = ["block", "allow", "local"]
REJECTED = Reply(Outcome.PERMANENT, {}, "ValidationException")


@pytest.fixture
def box(shardgate_sandbox):
    shardgate_sandbox.admin().set_limits([Limit.concurrent("streams", 1), QUOTA])
    return shardgate_sandbox


def balances(box):
    limits = box.admin().status("e", "r").limits
    return limits["n"].balance, limits["streams"].balance


def throttle(box, *, takes_for, stores_for, then=lambda call: None):
    """Slow admission leaves the store time of its own after its caller's has run out."""
    began = box.clock()

    def answer(call):
        seconds = takes_for if takes_slots(call) else stores_for if stores_lease(call) else 0
        return THROTTLED if box.clock() - began < seconds else then(call)

    script(box, answer=answer)


def claimed_by_a_repeat(call):
    if not stores_lease(call):
        return None
    ours = json.loads(call.params["Item"]["doc"]["S"])
    write_ids = ["repeat", *ours["write_ids"][1:]]
    theirs = ours | {"incarnation": "repeat", "content": None, "write_ids": write_ids}
    item = call.params["Item"] | {"doc": {"S": json.dumps(theirs)}}
    return Reply(Outcome.CONDITION_FAILED, {"Item": item})


def script_outage_after_the_store(box, reply_to_store, spared=lambda call: False):
    stores = []

    def answer(call):
        if stores:
            return not spared(call) and Reply(Outcome.UNREACHABLE, {}, "down")
        if stores_lease(call):
            stores.append(call)
            return reply_to_store(call)
        return None

    script(box, answer=answer)


def cancel_after(box, seconds, mode):
    async def cancelled():
        limiter = box.async_limiter(on_unavailable=mode, local_fraction=1, timeout=20)
        call = asyncio.create_task(limiter.acquire("e", "r", JOB, lease_id="job"))
        await asyncio.sleep(0)
        box.advance(seconds)
        call.cancel()
        with pytest.raises(asyncio.CancelledError):
            await call
        box.advance(35 - seconds)

    asyncio.run(cancelled())


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("seconds", [15, 20], ids=["while it waits", "as its time runs out"])
def test_the_retry_of_a_cancelled_call_has_its_slot_if_the_store_lands_late(box, mode, seconds):
    throttle(box, takes_for=10, stores_for=21)
    cancel_after(box, seconds, mode)
    retry = box.limiter().acquire("e", "r", JOB, lease_id="job")
    assert (retry.has_slots, balances(box)) == (True, (60, 0))
    refusal(box.limiter(), SLOT)


@pytest.mark.parametrize("mode", MODES)
def test_a_cancelled_call_that_is_never_stored_leaves_nothing_charged(box, mode):
    throttle(box, takes_for=10, stores_for=100)
    cancel_after(box, 15, mode)
    assert balances(box) == (100, 1)


def test_one_whose_caller_has_gone_and_whose_claim_has_passed_on_frees_its_slot(box):
    throttle(box, takes_for=10, stores_for=21, then=claimed_by_a_repeat)
    with pytest.raises(RateLimiterUnavailable):
        box.limiter(timeout=20).acquire("e", "r", JOB, lease_id="job")
    box.advance(10)
    assert balances(box) == (100, 1)


def test_one_that_was_admitted_keeps_its_charge_though_its_claim_passes_on(box):
    throttle(box, takes_for=10, stores_for=21, then=claimed_by_a_repeat)
    lease = box.limiter(on_unavailable="allow", timeout=20).acquire("e", "r", JOB, lease_id="job")
    box.advance(20)
    assert (lease.degraded, balances(box)) == (True, (60, 0))


@pytest.mark.parametrize("mode", MODES[1:])
@pytest.mark.parametrize("stores_for", [21, 100], ids=["stored late", "never stored"])
def test_one_that_was_admitted_is_charged_more_and_refunds_only_that(box, mode, stores_for):
    throttle(box, takes_for=10, stores_for=stores_for)
    lease = box.limiter(on_unavailable=mode, timeout=20).acquire("e", "r", JOB, lease_id="job")
    box.advance(15)
    lease.settle({"n": 70})
    assert (lease.degraded, balances(box)) == (True, (30, 0))
    lease.release()
    assert balances(box) == (60, 1)


def test_a_store_that_is_rejected_is_undone_though_the_claim_was_just_prolonged(box):
    box.admin().set_limits([Limit.concurrent("streams", 1), QUOTA, Limit.per("s", 21, 2.1)])
    limiter, began = box.limiter(), box.clock()
    limiter.acquire("e", "r", {"s": 21})
    script(
        box,
        answer=lambda call: stores_lease(call) and REJECTED,
        reply_seconds=lambda call: 0.3 * (writes_lease(call) and 1.9 < box.clock() - began < 2.05),
    )
    with pytest.raises(ConfigurationError):
        limiter.acquire("e", "r", JOB | {"s": 21}, lease_id="job", wait=10)
    assert balances(box) == (100, 1)


@pytest.mark.parametrize("mode", MODES[1:])
def test_unmetered_use_stays_counted_for_the_retry_of_a_call_cancelled_at_its_answer(box, mode):
    limiter = box.async_limiter(on_unavailable=mode, local_fraction=1)

    async def cancel_retry_and_ask_again():
        await limiter.acquire("e", "r", {"n": 1})
        script(
            box,
            answer=lambda call: call.operation == "UpdateItem" and THROTTLED,
            reply_seconds=lambda call: 0.005,
        )
        call = asyncio.create_task(limiter.acquire("e", "r", {"n": 60}, lease_id="job"))
        await asyncio.sleep(0)
        box.advance(2.1)
        call.cancel()
        await asyncio.gather(call, return_exceptions=True)
        box.advance(1)
        assert (await limiter.acquire("e", "r", {"n": 60}, lease_id="job")).degraded
        with pytest.raises(RateLimitExceeded):
            await limiter.acquire("e", "r", {"n": 60})

    asyncio.run(cancel_retry_and_ask_again())


@pytest.mark.parametrize("mode", MODES[1:])
@pytest.mark.parametrize("consume", [JOB, SLOT, {"n": 40}], ids=["both", "slot", "tokens"])
def test_on_unavailable_decides_if_a_claim_that_passed_on_cannot_be_undone(box, mode, consume):
    box.admin().set_limits([Limit.concurrent("streams", 2), QUOTA])  # its first slot still counts
    script_outage_after_the_store(box, claimed_by_a_repeat)
    limiter = box.limiter(on_unavailable=mode, local_fraction=1)
    assert limiter.acquire("e", "r", consume, lease_id="job").degraded


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("spared", [lambda call: False, writes_lease], ids=["claim", "refund"])
def test_a_rejected_store_is_the_error_though_it_cannot_be_undone(box, mode, spared):
    script_outage_after_the_store(box, lambda call: REJECTED, spared)
    with pytest.raises(ConfigurationError):
        box.limiter(on_unavailable=mode, local_fraction=1).acquire("e", "r", JOB, lease_id="job")
