"""One module-level limiter, through threads, forks, event loops, cancellation and a freeze."""

import asyncio
import contextlib
import gc
import multiprocessing
import warnings

import pytest

from shardgate import AsyncRateLimiter, Limit, RateLimiter, RateLimitExceeded
from tests.support.world import in_threads, wait_until

ONE = {"n": 1}


@pytest.fixture
def w(single):
    single.admin.set_limits([Limit.per_day("n", 1000)])
    return single


def async_limiter(world, **options):
    return AsyncRateLimiter(world.table, **world.options("async", **options))


def in_child(function):
    fork = multiprocessing.get_context("fork")
    results = fork.Queue()
    child = fork.Process(target=lambda: results.put(function()), daemon=True)
    child.start()
    try:
        return results.get(timeout=30)
    finally:
        child.kill()


def test_many_threads_admit_exactly_the_limit(w):
    assert sum(in_threads(lambda _: w.admitted(40, ONE), range(32))) == 1000


def test_a_child_forked_mid_call_works_and_spends_no_prepaid_tokens(w):
    routes = []
    limiter = RateLimiter(
        w.table, **w.options(prepay_seconds=60, on_event=lambda event: routes.append(event.route))
    )
    wait_until(lambda: limiter.acquire("e", "r", ONE) and routes[-1] == "prepaid")
    assert in_child(lambda: limiter.acquire("e", "r", ONE) and routes[-1]) == "fast"
    limiter.close()
    assert w.balance("n") == 1000 - len(routes) - 1


def test_an_asyncio_limiter_and_an_admin_survive_a_fork(w):
    limiter = async_limiter(w)
    asyncio.run(limiter.acquire("e", "r", ONE))
    assert in_child(lambda: asyncio.run(limiter.acquire("e", "r", ONE)) and w.balance("n")) == 998


def test_new_event_loops_share_what_is_known_and_leak_nothing(w):
    limiter = async_limiter(w)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        lease = asyncio.run(limiter.acquire("e", "r", ONE))
        w.wire.take_calls()
        asyncio.run(lease.settle({"n": 5}))
        assert len(w.wire.calls) == 1
        in_threads(lambda _: asyncio.run(limiter.acquire("e", "r", ONE)), range(3))
        gc.collect()
    assert [str(each.message) for each in caught if "aiohttp" in str(each.message)] == []
    assert w.balance("n") == 992


def test_cancellation_at_any_await_charges_all_levels_or_none(w):
    w.admin.create_entity("org")
    w.admin.create_entity("e", "org", cascade=True)

    async def run():
        admitted = turns = 0
        async with async_limiter(w, config_cache_ttl=0) as limiter:
            while not admitted:
                task = asyncio.create_task(limiter.acquire("e", "r", ONE))
                for _ in range(turns):
                    await asyncio.sleep(0)
                task.cancel()
                with contextlib.suppress(asyncio.CancelledError):
                    await task
                    admitted += 1
                turns += 1 + turns // 4
            await limiter.acquire("e", "r", {"n": 0})

    asyncio.run(run())
    assert [w.balance("n", entity) for entity in ("e", "org")] == [999, 999]


def test_cancellation_inside_a_lease_keeps_the_charge(w):
    async def run():
        async with (
            async_limiter(w) as limiter,
            limiter.acquire("e", "r", ONE, refund_on_error=True),
        ):
            raise asyncio.CancelledError

    with pytest.raises(asyncio.CancelledError):
        asyncio.run(run())
    assert w.balance("n") == 999


def test_cached_refusals_let_other_tasks_run(w):
    async def run():
        turns = []
        async with async_limiter(w) as limiter:
            await limiter.acquire("e", "r", {"n": 1000})
            for attempt in range(5):
                asyncio.get_running_loop().call_soon(turns.append, attempt)
                with contextlib.suppress(RateLimitExceeded):
                    await limiter.acquire("e", "r", ONE)
                assert turns[-1:] == [attempt]

    asyncio.run(run())


def test_a_process_that_thaws_spends_no_stale_block(w):
    routes = []
    limiter = w.new_limiter(prepay_seconds=60, on_event=lambda event: routes.append(event.route))
    wait_until(lambda: limiter.acquire("e", "r", ONE) and routes[-1] == "prepaid")
    w.clock.advance(3600)  # a frozen process's timers and monotonic clock stand still
    limiter.acquire("e", "r", ONE)
    assert routes[-1] != "prepaid"
