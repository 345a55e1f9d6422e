"""A table written in format 1 opens whole. The dump is never edited."""

import pytest

from shardgate import Entity, Limit, ResourceDisabled
from tests.compatibility.dumps import load

KEY, MODEL = "key#1%", "openai/gpt-4o"


@pytest.fixture
def w(stores):
    return load(stores, "format-1.jsonl")


def test_policy_entities_and_audit(w):
    assert w.admin.list_entities() == [Entity("acme"), Entity(KEY, "acme", True)]
    assert w.admin.get_limits(resource=MODEL) == [
        Limit.per_minute("rpm", 60, burst=30).during("sat,sun", 10, tz="Europe/Paris"),
        Limit.per_day("tpd", 86_400),
    ]
    assert w.admin.list_limits("monitor")[0].bypass
    with pytest.raises(ResourceDisabled):
        w.limiter.acquire("banned", MODEL, {"rpm": 1})
    entry = w.admin.audit("acme", "*")[0]
    assert (entry.actor, entry.action, entry.after) == (
        "fixture",
        "top_up",
        {"added": {"tokens": 500}},
    )
    assert not w.admin.top_up("acme", "*", {"tokens": 500}, idempotency_key="order-1")


def test_balances_are_what_can_be_spent(w):
    found = {name: status.balance for name, status in w.limiter.peek(KEY, MODEL).limits.items()}
    assert found == {"dollars": -0.5, "rpm": 29, "runs": 98, "tokens": 9300, "tpd": 83_000}
    assert w.admitted(2, {"tokens": 9300, "runs": 98}, KEY, MODEL) == 1
    assert w.admin.status("acme", MODEL).shard_count == 2


def test_a_recorded_split_is_finished(w):
    w.limiter.acquire("hot", MODEL, {"tpd": 86_000})
    assert w.admitted(1, {"tpd": 1}, "hot", MODEL) == 0


def test_usage(w):
    assert [row.consumed["tpd"] for row in w.admin.usage("acme")] == [5000, 2000]
    assert [row.consumed["tpd"] for row in w.admin.usage(resource=MODEL, window="day")] == [7407]
