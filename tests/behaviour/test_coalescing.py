"""What follows a write in flight leaves as one write."""

import asyncio
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from benchmarks import virtual
from shardgate import AsyncRateLimiter, Limit, RateLimiterUnavailable, RateLimitExceeded
from tests.support.world import wait_until

ONE = {"n": 1}


def queued(limiter):
    """How many withdrawals wait behind a write."""
    target = getattr(limiter, "target", limiter)
    lanes = target._in_process.get().engine.context.buckets._withdrawal_lanes
    return sum(map(len, list(lanes.values())))


def behind_a_write(world, actions, entity="e"):
    """Run `actions`, queued in order behind a debit of 1 whose write is held up."""
    gate = threading.Event()
    world.wire.take_calls()
    world.wire.on("UpdateItem", lambda call: gate.wait(30) and call.forward())
    with ThreadPoolExecutor(len(actions) + 1) as pool:
        first = pool.submit(world.limiter.acquire, entity, "r", ONE)
        wait_until(lambda: world.wire.calls)
        futures = []
        for action in actions:
            futures.append(pool.submit(action))
            wait_until(lambda: queued(world.limiter) == len(futures))
        gate.set()
        first.result()
        return [future.result() for future in futures]


def debit(world, amount, entity="e"):
    return lambda: world.admitted(1, {"n": amount}, entity)


def test_queued_debits_leave_as_one_write(racing):
    racing.admin.set_limits([Limit.per_day("n", 100)])
    racing.limiter.acquire("e", "r", ONE)
    assert behind_a_write(racing, [debit(racing, 2)] * 20) == [1] * 20
    assert len(racing.wire.calls) == 2
    assert racing.balance("n") == 58


def test_a_batch_that_does_not_fit_admits_in_arrival_order_and_keeps_adjustments(racing):
    racing.admin.set_limits([Limit.per_day("n", 12)])
    lease = racing.limiter.acquire("e", "r", ONE)
    actions = [*(debit(racing, amount) for amount in (6, 5, 3, 2)), lambda: lease.adjust({"n": 4})]
    assert behind_a_write(racing, actions) == [1, 0, 1, 0, None]
    assert racing.balance("n") == -3


def test_children_share_their_parent_s_writes(racing):
    racing.admin.set_limits([Limit.per_day("n", 100)])
    racing.admin.create_entity("org")
    for key in "abcd":
        racing.admin.create_entity(key, "org", cascade=True)
        racing.limiter.acquire(key, "r", ONE)
    gate = threading.Event()
    racing.wire.take_calls()
    racing.wire.on(lambda call: "#org#" in call.key, lambda call: gate.wait(30) and call.forward())
    with ThreadPoolExecutor(4) as pool:
        done = pool.map(lambda key: racing.admitted(1, ONE, key), "abcd")
        wait_until(lambda: len(racing.wire.calls) == 5)
        gate.set()
        assert list(done) == [1] * 4
    assert sum("#org#" in call.key for call in racing.wire.calls) <= 2
    assert racing.balance("n", "org") == 92


def test_a_stalled_write_does_not_hold_the_queue(racing):
    racing.admin.set_limits([Limit.per_day("n", 100)])
    racing.limiter.acquire("e", "r", ONE)
    limiter = racing.new_limiter(timeout=0.5)
    racing.wire.on("UpdateItem", racing.wire.hang, times=None)
    with ThreadPoolExecutor(8) as pool:
        for future in [pool.submit(limiter.acquire, "e", "r", ONE) for _ in range(8)]:
            with pytest.raises(RateLimiterUnavailable):
                future.result()


def test_cancelling_the_first_caller_strands_nobody_and_costs_nothing(single):
    single.admin.set_limits([Limit.per_day("n", 100)])
    gate = threading.Event()

    async def run():
        async with AsyncRateLimiter(single.table, **single.options("async")) as limiter:
            await limiter.acquire("e", "r", ONE)
            single.wire.on("UpdateItem", lambda call: gate.wait(30) and call.forward())
            tasks = [asyncio.create_task(limiter.acquire("e", "r", {"n": n})) for n in (50, 2, 3)]
            await asyncio.sleep(0)
            tasks[0].cancel()
            gate.set()
            await asyncio.gather(*tasks[1:])

    asyncio.run(run())
    assert single.balance("n") == 94


def test_a_backlog_on_a_fast_rate_is_refused_rather_than_left_to_time_out():
    world, outcomes = virtual.World([Limit.per_second("n", 200, burst=5)]), Counter()
    client = virtual.Client(world)
    for count in (1, 600):
        for _ in range(count):
            client.request("e", {"n": 1}, lambda request, error: outcomes.update([type(error)]))
        world.finish()
    assert outcomes.keys() == {type(None), RateLimitExceeded}
