"""A table written in format 2 opens whole. The dump is never edited.

In its first hour, KEY made 12 requests of $0.000125 on a plan, had a larger one refused, and had
`upstream` reset; "hot" took 3,000 tokens from four shards, which were then merged. In its second,
KEY began "job-17" for $1.50, and "paused" was paused.
"""

import pytest

from shardgate import Limit, OutOfCredits, ResourceDisabled
from tests.compatibility.dumps import load
from tests.support.world import refusal

KEY, MODEL = "key#1%", "openai/gpt-4o"


@pytest.fixture
def w(stores):
    return load(stores, "format-2.jsonl")


def test_a_plan_and_each_kind_of_limit(w):
    assert w.admin.plan_of(KEY) == "pro"
    assert w.admin.get_plan("pro", MODEL) == [
        Limit.quota("daily", 100, reset="day", measures="requests", alert_at=[0.1]),
        Limit.per_minute("images", 0),
        Limit.concurrent("streams", 2, hold_seconds=7200),
        Limit.quota("trial", 5, reset="day", measures="requests", shadow=True),
        Limit.quota("upstream", 1000, reset="day", private=True),
    ]
    assert w.admin.get_limits("acme", "*") == [Limit.credits("usd", alert_below=5)]
    with pytest.raises(ResourceDisabled):
        w.limiter.acquire(KEY, MODEL, {"images": 1})


def test_balances_are_what_can_be_spent(w):
    found = {name: status.balance for name, status in w.limiter.peek(KEY, MODEL).limits.items()}
    assert found == {
        "daily": 87,
        "images": 0,
        "streams": 1,
        "trial": 0,
        "upstream": 1000,
        "usd": 18.4985,
    }
    w.limiter.acquire(KEY, MODEL, {"requests": 87, "usd": 18.4985})
    assert w.admitted(1, {"requests": 1}, KEY, MODEL) == 0
    with pytest.raises(OutOfCredits):
        w.limiter.acquire(KEY, MODEL, {"usd": 1e-9})


def test_a_stored_lease_gives_back_its_credits_and_its_slot(w):
    w.limiter.lease(KEY, "job-17").release()
    assert (w.balance("usd", "acme", "*"), w.balance("streams", KEY, MODEL)) == (19.9985, 2)


def test_a_merged_bucket_takes_an_earlier_refund_and_grows_over_its_tombstones(w):
    w.limiter.lease("hot", "before-the-merge").settle({"tokens": 500})
    w.admin.grow_shards("hot", "batch", 4)
    assert w.balance("tokens", "hot", "batch") == 7500


def test_a_hold_and_a_pause(w):
    assert w.admin.status("held", "batch").hold_shard_count == 2
    assert refusal(w.limiter, {"tokens": 1}, "paused", "batch").retry_after_seconds == 600


def test_usage_and_refusals(w):
    assert [row.consumed["usd"] for row in w.admin.usage(KEY)] == [0.0015, 1.5]
    exported = {row.entity_id: row.consumed for row in w.admin.usage(window="day", by=["entity"])}
    assert exported == {
        KEY: {"requests": 13, "upstream": 120, "usd": 1.5015},
        "hot": {"tokens": 3000},
    }
    refused = [(row.limit_name, row.shadow, row.count) for row in w.admin.refusals(KEY)]
    assert refused == [("daily", False, 1), ("trial", True, 8)]
