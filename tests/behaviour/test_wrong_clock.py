"""One call from a clock that is a day ahead."""

import pytest

from shardgate import Limit
from tests.support.thorough import thorough

ONE = {"n": 1}
DAY_SECONDS = 86_400


@pytest.mark.parametrize("shard_count", [thorough(1), 4])
@pytest.mark.parametrize(
    "limit", [Limit.per_minute("n", 60), Limit.quota("n", 60, reset="* * * * *")], ids=str
)
def test_a_reset_mends_the_bucket(single, limit, shard_count):
    w = single
    w.admin.set_limits([limit])
    w.admin.grow_shards("e", "r", shard_count)
    w.admitted(60, ONE, limiter=w.new_limiter(clock=lambda: w.clock() + DAY_SECONDS))
    w.admin.reset("e", "r")
    for _ in range(100):
        w.limiter.acquire("e", "r", ONE)
        w.clock.advance(2)
    assert w.admitted(100, ONE) <= 60


def test_without_a_reset_clocks_that_alternate_make_no_tokens(single):
    w = single
    w.admin.set_limits([Limit.per_minute("n", 60)])
    ahead = w.new_limiter(clock=lambda: w.clock() + DAY_SECONDS)
    assert sum(w.admitted(40, ONE, limiter=each) for each in [ahead, w.limiter] * 3) == 60
