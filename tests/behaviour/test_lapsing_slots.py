"""A slot that may lapse before its caller has the lease, or that no caller ever gets."""

import asyncio
import gc

import pytest

from shardgate import Limit, RateLimiterUnavailable, RateLimitExceeded
from tests.support.delays import THROTTLED, renews_slots, script, takes_slots
from tests.support.world import refusal

SLOT = {"streams": 1}


@pytest.fixture
def box(shardgate_sandbox):
    cap, quota = Limit.concurrent("streams", 1, hold_seconds=5), Limit.quota("n", 9, reset="month")
    shardgate_sandbox.admin().set_limits([cap, Limit.concurrent("other", 5), quota])
    return shardgate_sandbox


def throttle(box, *seconds_by_kind):
    began = box.clock()

    def answer(call):
        elapsed = box.clock() - began
        return any(kind(call) and elapsed < s for kind, s in seconds_by_kind) and THROTTLED

    script(box, answer=answer)


def takes_other(call):
    return takes_slots(call) and "other" in str(call.params["Key"])


def debits(call):
    return call.operation in ("PutItem", "UpdateItem") and "/BUCKET#" in str(call.params)


@pytest.mark.parametrize("throttled_seconds", [1, 3, 4, 6])
def test_a_take_that_lands_late_is_held_from_then_on(box, throttled_seconds):
    throttle(box, (takes_slots, throttled_seconds))
    lease, rival = box.limiter(timeout=10).acquire("e", "r", SLOT), box.limiter()
    for _ in range(30):
        refusal(rival, SLOT)
        box.advance(0.2)
    assert lease.renew()


@pytest.mark.parametrize("slow", [takes_other, debits])
@pytest.mark.parametrize("renewed_after", [6, 8.5], ids=["found lost", "not yet found lost"])
def test_a_request_that_loses_its_slot_while_it_waits_is_refused(box, slow, renewed_after):
    throttle(box, (renews_slots, renewed_after), (slow, 8))

    async def overtake():
        limiter = box.async_limiter(timeout=12)
        first = asyncio.create_task(limiter.acquire("e", "r", SLOT | {"other": 1, "n": 4}))
        await asyncio.sleep(0)
        box.advance(5.5)
        rival = box.limiter().acquire("e", "r", SLOT)
        with pytest.raises(RateLimitExceeded, match="streams"):
            await first
        return rival

    rival = asyncio.run(overtake())
    limits = box.admin().status("e", "r").limits
    assert (rival.renew(), limits["n"].balance, limits["other"].balance) == (True, 9, 5)


def test_one_that_cannot_be_renewed_in_time_does_not_admit(box):
    throttle(box, (takes_slots, 6), (renews_slots, 100))
    with pytest.raises(RateLimiterUnavailable):
        box.limiter(timeout=10).acquire("e", "r", SLOT | {"n": 4})


@pytest.mark.parametrize("is_repeat", [False, True])
def test_a_stored_lease_is_not_renewed_for_a_caller_that_was_cancelled(box, is_repeat):
    box.limiter().acquire("e", "r", SLOT, lease_id="job")
    worker = box.async_limiter()
    script(box, reply_seconds=lambda call: 0.01)

    async def cancel_and_keep_the_task():
        call = (
            worker.acquire("e", "r", SLOT, lease_id="job")
            if is_repeat
            else worker.lease("e", "job")
        )
        task = asyncio.create_task(call)
        await asyncio.sleep(0)
        task.cancel()
        await asyncio.wait([task])
        gc.collect()
        box.advance(6)
        assert box.limiter().acquire("e", "r", SLOT)

    asyncio.run(cancel_and_keep_the_task())
