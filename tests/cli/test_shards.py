"""Growing, holding and merging shards, as an operator sees them."""

from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import pytest

from shardgate import Limit
from tests.support.world import steer


@pytest.fixture
def admin(single, shardgate, monkeypatch):
    """The commands share its clock."""
    single.clock.set("2035-01-08T12:00:00+00:00")
    single.admin.set_limits([Limit.quota("calls", 8000, reset="month")], resource="r")
    monkeypatch.setattr("shardgate._cli.options.Admin", lambda *a, **k: single.admin)
    return single.admin


def test_shrinking_keeps_the_balance_and_ends_the_hold(shardgate, admin, single):
    single.admitted(1, {"calls": 5})
    shardgate("grow-shards e r 8 -y")
    assert shardgate("shrink-shards e r 2 -y --json").json == {"shard_count": 2}
    assert shardgate("shrink-shards e r 4 -y").out == "Now entity 'e' on 'r' has 2 shards.\n"
    assert shardgate("shrink-shards e r -y").out == "Now entity 'e' on 'r' has 1 shard.\n"
    assert single.balance("calls") == 7995
    assert "is that the right name?" in shardgate("shrink-shards typo r -y").err


@pytest.mark.parametrize(("option", "hours"), [("", 24), ("--hold-seconds 3600", 1)])
def test_a_hold_is_shown_for_as_long_as_it_lasts(shardgate, admin, single, option, hours):
    until = datetime.fromtimestamp(single.clock(), UTC) + timedelta(hours=hours)
    words = f"4 shards until {until:%Y-%m-%d %H}:00:00 UTC"
    for line in (f"grow-shards e r 4 -y {option}", "status e", "status e r"):
        assert words in shardgate(line).out, line
    [status] = shardgate("status e r --json").json
    assert (status["hold_shard_count"], status["hold_until"]) == (4, until.isoformat())
    single.clock.advance(hours * 3600)
    assert "hold" not in shardgate("status e r").out
    assert admin.status("e", "r").hold_until is None


def test_a_hold_of_no_time_ends_the_one_before(shardgate, admin):
    shardgate("grow-shards e r 4 -y")
    assert "hold them for 86,400 seconds" in shardgate("grow-shards e r 4").err
    assert "with no hold" in shardgate("grow-shards e r 4 --hold-seconds 0").err
    assert shardgate("grow-shards e r 4 --hold-seconds 0 -y").out.endswith("has 4 shards.\n")


def test_the_audit_spells_out_counts_and_holds(shardgate, admin):
    shardgate("grow-shards e r 2 --hold-seconds 60 -y")
    shardgate("shrink-shards e r -y")
    shrunk, grown = shardgate("audit -e e").out.splitlines()[2:]
    hold = "2 shards until 2035-01-08 12:01:00 UTC"
    assert "grow_shards" in grown
    assert f"shard_count: 1 -> 2; hold: none -> {hold}" in grown
    assert "shrink_shards" in shrunk
    assert f"shard_count: 2 -> 1; hold: {hold} -> none" in shrunk


@pytest.fixture
def top(shardgate, admin, single, monkeypatch):
    """Of four shards with 100 spent on each, and a second in which `meanwhile` happens."""

    def spend(amount, *shards):
        limiter = single.new_limiter()
        limiter.peek("e", "r")
        steer(monkeypatch, *shards)
        for _ in shards:
            limiter.acquire("e", "r", {"calls": amount})

    def run(meanwhile, options="--json"):
        def sleep(seconds):
            single.clock.advance(seconds)
            meanwhile()

        monkeypatch.setattr(
            "shardgate._cli.top.time", SimpleNamespace(monotonic=single.clock, sleep=sleep)
        )
        return shardgate(f"top --interval 1 {options}")

    admin.grow_shards("e", "r", 4)
    spend(100, 0, 1, 2, 3)
    run.spend = spend
    return run


def test_top_shows_a_count_that_rose_or_fell(top, admin):
    assert "4 -> 8" in top(lambda: admin.grow_shards("e", "r", 8), "").out
    assert "8 -> 2" in top(lambda: admin.shrink_shards("e", "r", 2), "").out
    assert "->" not in top(lambda: None, "").out


def test_top_takes_no_moved_counter_for_use(top, admin):
    def meanwhile():
        top.spend(3, 3)
        admin.shrink_shards("e", "r", 2)
        top.spend(5, 0)

    [row] = top(meanwhile).json
    assert (row["per_second"], row["per_second_by_shard"]) == (8, [5, 3])
    assert (row["previous_shard_count"], row["shard_count"]) == (4, 2)


def test_top_counts_only_use_when_shards_are_replaced(top, admin):
    def meanwhile():
        admin.shrink_shards("e", "r")
        admin.grow_shards("e", "r", 4)
        top.spend(7, 2)

    [row] = top(meanwhile).json
    assert row["per_second"] == sum(row["per_second_by_shard"]) == 7
