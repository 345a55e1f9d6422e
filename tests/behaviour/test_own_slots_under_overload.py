"""What `on_unavailable` makes of the slots that its own process has lost or given up."""

import asyncio

import pytest

from shardgate import AsyncRateLimiter, Limit, RateLimitExceeded
from tests.support.delays import (
    THROTTLED,
    debits,
    lose_renewal_replies_and_throttle_debits,
    renews_slots,
    script,
)

SLOT = {"streams": 1}
WITH_TOKENS = SLOT | {"n": 1}


@pytest.fixture
def box(shardgate_sandbox):
    cap, quota = Limit.concurrent("streams", 1, hold_seconds=5), Limit.quota("n", 9, reset="month")
    shardgate_sandbox.admin().set_limits([cap, quota])
    return shardgate_sandbox


@pytest.fixture(params=["allow", "local"])
def settings(request):
    return {"on_unavailable": request.param, "local_fraction": 1}


def answer_with(box, answer):
    script(box, answer=answer, reply_seconds=lambda call: 0.002)


async def lease_or_none(limiter, consume, entity_id="e"):
    try:
        return await limiter.acquire(entity_id, "r", consume)
    except RateLimitExceeded:
        return None


async def begun(acquiring):
    task = asyncio.create_task(acquiring)
    await asyncio.sleep(0)
    return task


@pytest.mark.parametrize("holder", ["own", "rival"])
def test_one_that_a_faster_clock_evicted_makes_no_room(box, settings, holder):
    script(box, answer=lambda call: (debits(call) or renews_slots(call)) and THROTTLED)
    limiter = box.async_limiter(timeout=6, **settings)
    rival = AsyncRateLimiter(
        box._table_name, clock=lambda: box.clock() + 0.05, transport=box._backend
    )

    async def race():
        evicted = await begun(lease_or_none(limiter, WITH_TOKENS))
        box.advance(4.975)
        theirs = await rival.acquire("e", "r", SLOT)
        if holder == "own":
            await theirs.finish()
        own = await lease_or_none(limiter, SLOT)
        assert (own is not None) == (holder == "own")
        script(box, answer=lambda call: THROTTLED)
        assert await evicted is None

    asyncio.run(race())


def test_a_request_is_not_refused_for_its_own_whose_renewals_went_unanswered(box, settings):
    lose_renewal_replies_and_throttle_debits(box)
    limiter = box.async_limiter(timeout=8, **settings)

    async def race():
        first = await begun(limiter.acquire("e", "r", WITH_TOKENS))
        box.advance(5.5)
        assert await lease_or_none(limiter, SLOT) is None
        assert (await first).degraded

    asyncio.run(race())


@pytest.mark.parametrize("is_cancelled", [False, True])
def test_one_whose_free_is_throttled_is_room_all_the_same(box, settings, is_cancelled):
    answer_with(box, lambda call: debits(call) and THROTTLED)
    limiter = box.async_limiter(timeout=8, **settings)

    async def race():
        first = await begun(limiter.acquire("e", "r", WITH_TOKENS if is_cancelled else SLOT))
        box.advance(1)
        answer_with(box, lambda call: THROTTLED)
        if is_cancelled:
            first.cancel()
            await asyncio.wait([first])
        else:
            await (await first).finish()
        box.advance(600)
        second = await limiter.acquire("e", "r", SLOT)
        assert second.degraded
        assert await lease_or_none(limiter, SLOT) is None

    asyncio.run(race())


@pytest.mark.parametrize("debit_lands", [True, False])
def test_one_that_is_renewed_after_its_room_was_granted_admits_nobody(box, settings, debit_lands):
    """The request that is granted it waits for its policy, so it asks last and times out first."""
    admin = box.admin()
    admin.create_entity("org")
    for child in ("granted", "lapsing"):
        admin.create_entity(child, parent_id="org", cascade=True)
    limiter = box.async_limiter(timeout=12, config_cache_ttl=600, **settings)
    asyncio.run(limiter.peek("lapsing", "r"))
    began = box.clock()

    def is_throttled(call):
        seconds = box.clock() - began
        if call.operation in ("GetItem", "BatchGetItem"):
            return seconds < 8.5 and not any(x in str(call.params) for x in ("SLOTS#", "BUCKET#"))
        return (seconds < 12.5 or not debit_lands) if debits(call) else 3.1 < seconds < 12.5

    answer_with(box, lambda call: is_throttled(call) and THROTTLED)

    async def race():
        granted = await begun(limiter.acquire("granted", "r", SLOT))
        box.advance(3)
        lapsing = await begun(lease_or_none(limiter, WITH_TOKENS, "lapsing"))
        assert (await granted).degraded
        assert await lapsing is None
        box.advance(0.1)
        assert admin.status("org", "r").limits["streams"].balance == 1

    asyncio.run(race())


def test_a_take_that_overtakes_a_renewal_is_known_as_its_own(box, settings):
    box.admin().set_limits(
        [Limit.concurrent("streams", 2, hold_seconds=6), Limit.quota("n", 9, reset="month")]
    )
    began = box.clock()

    def answer(call):
        return (debits(call) or (renews_slots(call) and box.clock() - began > 2.5)) and THROTTLED

    script(box, answer=answer, reply_seconds=lambda call: 0.1 if renews_slots(call) else 0.002)
    limiter = box.limiter(timeout=7, **settings)
    with limiter.acquire("e", "r", SLOT):
        box.advance(began + 2.05 - box.clock())
        assert limiter.acquire("e", "r", WITH_TOKENS).degraded


def test_a_read_that_a_renewal_overtook_does_not_hide_its_holder(box, settings):
    began = box.clock()

    def answer(call):
        seconds = box.clock() - began
        is_late_write = call.operation == "UpdateItem" and seconds > 1
        return (not 4.86 < seconds < 5 if renews_slots(call) else is_late_write) and THROTTLED

    def reply_seconds(call):
        return 0.3 if "GetItem" in call.operation and "SLOTS#" in str(call.params) else 0.002

    script(box, answer=answer, reply_seconds=reply_seconds)
    limiter = box.async_limiter(timeout=1, **settings)

    async def race():
        first = await limiter.acquire("e", "r", SLOT)
        box.advance(began + 4.85 - box.clock())
        second = await begun(lease_or_none(limiter, SLOT))
        box.advance(0.05)
        assert await first.renew()
        assert await second is None

    asyncio.run(race())


def test_a_late_reply_to_a_renewal_does_not_bring_back_one_that_was_freed(box, settings):
    box.admin().set_limits([Limit.concurrent("streams", 2, hold_seconds=60)])
    script(box, reply_seconds=lambda call: 0.1 if renews_slots(call) else 0.002)
    limiter = box.limiter(**settings)
    with limiter.acquire("e", "r", SLOT):
        box.advance(20.02)
    with limiter.acquire("e", "r", SLOT):
        box.advance(0.2)
        answer_with(box, lambda call: THROTTLED)
        assert limiter.acquire("e", "r", SLOT).degraded
