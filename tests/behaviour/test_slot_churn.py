"""Jobs come, go, are cancelled and are retried in one process, while throttles come and go."""

import asyncio
import random
from contextlib import suppress

import pytest

from shardgate import Limit, RateLimiterUnavailable, RateLimitExceeded
from shardgate.testing import Sandbox
from tests.support.delays import THROTTLED, script, stores_lease, takes_slots
from tests.support.thorough import thorough


class Churn:
    def __init__(self, box, limiter, rng):
        self.most_holders = self.unmetered_count = 0
        self._box, self._limiter, self._rng = box, limiter, rng
        self._is_throttled = False
        self._working, self._ids_to_retry = [], []

    async def run(self):
        rng, starts, finishes = self._rng, [], []
        await self._limiter.peek("e", "r")
        script(self._box, answer=self._answer, reply_seconds=self._reply_seconds)
        for step in range(300):
            self._is_throttled ^= rng.random() < 0.05
            if rng.random() < 0.4:
                starts.append(asyncio.create_task(self._start(step)))
            if starts and rng.random() < 0.05:
                rng.choice(starts[-5:]).cancel()
            if self._working and rng.random() < 0.1:
                lease = self._working.pop(rng.randrange(len(self._working)))
                finishes.append(asyncio.create_task(lease.finish()))
            await asyncio.sleep(0)
            self._box.advance(0.1)
        for task in starts + finishes:
            with suppress(asyncio.CancelledError, RateLimitExceeded, RateLimiterUnavailable):
                await task

    async def _start(self, step):
        retries = self._ids_to_retry
        lease_id = retries.pop() if retries else self._rng.choice([None, f"job-{step}"])
        try:
            lease = await self._limiter.acquire("e", "r", {"streams": 1}, lease_id=lease_id)
        except asyncio.CancelledError:
            retries.append(lease_id)
            raise
        self._working.append(lease)
        self.unmetered_count += lease.degraded
        self.most_holders = max(self.most_holders, sum(each.has_slots for each in self._working))

    def _answer(self, call):
        return self._is_throttled and (takes_slots(call) or stores_lease(call)) and THROTTLED

    def _reply_seconds(self, call):
        return self._rng.choice([0.002, 0.002, 0.05, 0.3])


def churn(box, seed):
    rng = random.Random(seed)
    cap, mode = rng.choice([1, 2, 3, 5]), rng.choice(["allow", "local"])
    box.admin().set_limits([Limit.concurrent("streams", cap, hold_seconds=9)])
    jobs = Churn(box, box.async_limiter(on_unavailable=mode, local_fraction=1), rng)
    asyncio.run(jobs.run())
    return cap, jobs


@pytest.mark.parametrize("seeds", [range(12), thorough(range(12, 300))], ids=str)
def test_one_process_never_has_more_holders_than_the_cap(seeds):
    unmetered_count = 0
    for seed in seeds:
        with Sandbox() as box:
            cap, jobs = churn(box, seed)
        assert jobs.most_holders <= cap, f"seed {seed}"
        unmetered_count += jobs.unmetered_count
    assert unmetered_count > len(seeds)
