import asyncio
import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import UTC, datetime

import pytest

from shardgate import (
    AsyncRateLimiter,
    ConfigurationError,
    Limit,
    RateLimiter,
    RateLimiterUnavailable,
    RateLimitExceeded,
)
from shardgate.testing import Sandbox

ONE = {"rpm": 1}


@pytest.fixture
def sandbox(shardgate_sandbox, monkeypatch):
    """With 60 a minute, and no way to connect."""
    monkeypatch.setattr(socket.socket, "connect", lambda *a: pytest.fail("it connected"))
    shardgate_sandbox.admin().set_limits([Limit.per_minute("rpm", 60)])
    return shardgate_sandbox


def admitted(limiter, tries):
    count = 0
    for _ in range(tries):
        try:
            limiter.acquire("e", "r", ONE)
            count += 1
        except RateLimitExceeded:
            pass
    return count


def test_tokens_return_only_as_the_clock_is_advanced(sandbox):
    limiter = sandbox.limiter()
    assert isinstance(limiter, RateLimiter)
    assert admitted(limiter, 70) == 60
    sandbox.advance(2.999)
    assert admitted(limiter, 5) == 2
    sandbox.advance(0.001)
    assert admitted(limiter, 5) == 1


def test_limiters_share_a_table_and_sandboxes_do_not(sandbox):
    sandbox.limiter().acquire("e", "r", {"rpm": 58})
    assert admitted(sandbox.limiter(), 5) == 2
    with Sandbox() as other, pytest.raises(ConfigurationError, match="no limit named"):
        other.limiter().acquire("e", "r", ONE)


def test_threads_may_share_a_limiter(sandbox):
    limiter = sandbox.limiter()
    with ThreadPoolExecutor(4) as pool:
        assert sum(pool.map(admitted, [limiter] * 4, [20] * 4)) == 60


def test_a_wait_of_hours_moves_the_clock_by_exactly_that(sandbox):
    limiter, start = sandbox.limiter(), sandbox.clock()
    for _ in range(2):
        limiter.acquire("e", "r", {"n": 1}, limits=[Limit.per("n", 1, 36_000)], wait=40_000)
    assert sandbox.clock() - start == 36_000


def test_tasks_that_wait_are_served_in_turn_and_each_sees_its_own_time(sandbox):
    limiter, start = sandbox.async_limiter(), sandbox.clock()
    assert isinstance(limiter, AsyncRateLimiter)

    async def served_at(amount):
        await limiter.acquire("e", "r", {"rpm": amount}, wait=3600)
        return sandbox.clock() - start

    async def main():
        async with limiter:
            return await asyncio.gather(*map(served_at, [60, 30, 1, 1, 5]))

    assert asyncio.run(main()) == [0, 30, 31, 32, 37]


def test_a_cancelled_waiter_is_charged_nothing(sandbox):
    limiter = sandbox.async_limiter()

    async def main():
        await limiter.acquire("e", "r", {"rpm": 60})
        waiter = asyncio.create_task(limiter.acquire("e", "r", {"rpm": 30}, wait=60))
        await asyncio.sleep(0)
        waiter.cancel()
        await asyncio.wait([waiter])
        sandbox.advance(40)
        return (await limiter.peek("e", "r")).limits["rpm"].balance

    assert asyncio.run(main()) == 40


def test_an_outage_times_out_on_the_virtual_clock_and_ends_at_once(sandbox):
    limiter, start = sandbox.limiter(timeout=600), sandbox.clock()
    with sandbox.outage():
        for _ in range(5):  # enough to open the breaker
            with pytest.raises(RateLimiterUnavailable):
                limiter.acquire("e", "r", ONE)
        with pytest.raises(RateLimiterUnavailable):
            sandbox.admin().list_limits()
    assert sandbox.clock() - start == pytest.approx(3 * 600 + 10, abs=1)
    assert not limiter.acquire("e", "r", ONE).degraded


def test_an_asyncio_limiter_fails_open_in_an_outage(sandbox):
    limiter = sandbox.async_limiter(on_unavailable="allow")
    with sandbox.outage():
        assert asyncio.run(limiter.acquire("e", "r", ONE)).degraded
    assert not asyncio.run(limiter.acquire("e", "r", ONE)).degraded


def test_advancing_runs_background_work(sandbox):
    admin = sandbox.admin()
    admin.set_limits([Limit.quota("rpm", 10_000, reset="day")])
    assert admitted(sandbox.limiter(prepay_seconds=5), 30) == 30
    assert admin.status("e", "r").limits["rpm"].balance < 9_970
    sandbox.advance(5)
    assert admin.status("e", "r").limits["rpm"].balance == 9_970


def test_the_clock_may_start_in_the_past():
    with Sandbox(start=datetime(2024, 2, 29, 23, 59, tzinfo=UTC)) as sandbox:
        sandbox.admin().set_limits([Limit.quota("rpm", 3, reset="month")])
        limiter = sandbox.limiter()
        assert admitted(limiter, 5) == 3
        sandbox.advance(60)
        assert admitted(limiter, 5) == 3


def test_bad_times_are_refused(sandbox):
    with pytest.raises(ValueError, match="seconds"):
        sandbox.advance(-1)
    with pytest.raises(ValueError, match="time zone"):
        Sandbox(start=datetime(2030, 1, 1))


THEIR_TESTS = """
import sys

def test_nothing_heavy_is_loaded():
    assert not {"boto3", "botocore", "aiobotocore", "ministack"} & sys.modules.keys()

def test_the_fixture(shardgate_sandbox):
    from shardgate import Limit
    shardgate_sandbox.limiter().acquire("e", "r", {"n": 1}, limits=[Limit.per_day("n", 1)])
"""


@pytest.mark.parametrize(
    ("conftest", "expected"),
    [
        ("", ["2 passed"]),
        (
            "from shardgate_core import extras; extras.find_spec = lambda name: None",
            ["1 passed, 1 error", "pip install '.[local]'"],
        ),
    ],
    ids=["with the extra", "without it"],
)
def test_the_plugin_in_another_project_with_no_credentials(tmp_path, conftest, expected):
    (tmp_path / "test_theirs.py").write_text(THEIR_TESTS)
    (tmp_path / "conftest.py").write_text(conftest)
    environment = {"PATH": os.environ["PATH"], "AWS_EC2_METADATA_DISABLED": "true"}
    command = [sys.executable, "-m", "pytest", "-q"]
    done = subprocess.run(
        command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=120
    )
    assert all(text in done.stdout for text in expected), done.stdout


@pytest.mark.parametrize(
    ("limit", "most"),
    [(Limit.per_minute("rpm", 60), 120), (Limit.per_minute("rpm", 50, burst=10), 60)],
)
def test_a_minute_admits_the_burst_and_a_minute_s_refill(shardgate_sandbox, limit, most):
    limiter, admitted = shardgate_sandbox.limiter(), 0
    for _second in range(61):
        with suppress(RateLimitExceeded):
            while limiter.acquire("e", "r", {"rpm": 1}, limits=[limit]):
                admitted += 1
        shardgate_sandbox.advance(1)
    assert admitted == most
