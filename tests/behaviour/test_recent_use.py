"""Recent use is dated by slot, which may cost a rate a thirty-second of its capacity."""

import pytest

from shardgate import Limit


@pytest.mark.parametrize("idle_seconds", [2, 4, 8, 13, 29.5])
@pytest.mark.parametrize("burst", [[49], [1] * 49], ids=["at once", "one by one"])
def test_a_balance_falls_by_about_what_was_spent(shardgate_sandbox, burst, idle_seconds):
    shardgate_sandbox.admin().set_limits([Limit.per_minute("rpm", 60)])
    limiter = shardgate_sandbox.limiter()
    for amount in [1, *burst]:
        limiter.acquire("e", "r", {"rpm": amount})
    shardgate_sandbox.advance(idle_seconds)
    assert limiter.peek("e", "r").limits["rpm"].balance == 10 + idle_seconds
    limiter.acquire("e", "r", {"rpm": 1})
    shortfall = 9 + idle_seconds - limiter.peek("e", "r").limits["rpm"].balance
    assert 0 <= shortfall <= 60 / 32


@pytest.mark.parametrize("gap_seconds", [0.5, 2, 10])
def test_a_steady_request_costs_about_one_write(shardgate_sandbox, gap_seconds):
    limits = [Limit.per_minute("rpm", 600), Limit.per_minute("tpm", 600_000)]
    shardgate_sandbox.admin().set_limits(limits)
    events = []
    limiter = shardgate_sandbox.limiter(config_cache_ttl=3600, on_event=events.append)
    for _ in range(201):
        limiter.acquire("e", "r", {"rpm": 1, "tpm": 900})
        shardgate_sandbox.advance(gap_seconds)
    reads = sum(event.calls - 1 for event in events[1:])  # before a refill; each costs 0.2
    assert 1 + 0.2 * reads / 200 <= 1.03
