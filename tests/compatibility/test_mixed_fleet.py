"""The release and today's code share a table, as during a deploy, and admit exactly the limit.

Each test of a `fleet` runs twice, so that each of the two plays `first` once and `second` once.
"""

import json
import subprocess
import sys
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import pytest

from shardgate import ConfigurationError, Limit
from tests.compatibility.release import TODAY, environment_of
from tests.support.wire import error
from tests.support.world import in_threads

RATE = "Limit.per_minute('n', 24)"
QUOTA = "Limit.quota('n', 24, reset='day')"
either_kind = pytest.mark.parametrize("limit", [RATE, QUOTA], ids=["rate", "quota"])


class Raised(Exception):
    """One of shardgate's errors, in another process."""


class Remote:
    """A `member.Member` in a process of its own."""

    def __init__(self, process, clock):
        self._process, self._clock = process, clock

    def __getattr__(self, method):
        return partial(self._order, method)

    def _order(self, name, /, *arguments, **options):
        order = json.dumps([self._clock(), name, arguments, options], default=str)
        print(order, file=self._process.stdin, flush=True)
        line = self._process.stdout.readline()
        assert line, "the process ended: see its standard error"
        answer = json.loads(line)
        if "error" in answer:
            raise Raised(answer["error"])
        return answer["result"]


@pytest.fixture(scope="module")
def processes(release):
    command = [sys.executable, Path(__file__).with_name("member.py")]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    trees = {"release": release, "today": TODAY}
    with ExitStack() as stack:  # each ends when its input closes
        started = {
            name: stack.enter_context(subprocess.Popen(command, env=environment_of(tree), **pipes))
            for name, tree in trees.items()
        }
        for name, process in started.items():
            files = Remote(process, lambda: 0).source()
            assert all(Path(file).is_relative_to(trees[name]) for file in files), files
        yield started


@pytest.fixture(params=["release-today", "today-release"])
def fleet(request, processes, single):
    members = [Remote(processes[name], single.clock) for name in request.param.split("-")]
    for member in members:
        member.join(single.table, single.wire.url)
    return members


def drain(fleet, entity="e"):
    """How many requests of 1 pass, taking turns until both are refused."""
    total = 0
    for _ in range(100):
        admitted = sum(member.admitted(1, entity=entity) for member in fleet)
        if not admitted:
            return total
        total += admitted
    pytest.fail("nothing was refused")


def aggregate(member, world):
    assert member.aggregate(world.stream.read()) == []


def creators(world):
    return [shard.created_by for shard in world.admin.status("e", "r").shards]


@pytest.mark.parametrize(
    "limit",
    [
        RATE,
        QUOTA,
        "Limit.per_hour('n', 5, burst=24)",
        "Limit.per_minute('n', 5).during('mon 09:00-17:00', 24, tz='Europe/Paris')",
        "Limit.quota('n', 24, reset='5h')",
    ],
    ids=["rate", "quota", "burst", "schedule", "first-use"],
)
def test_taking_turns_costs_one_write_each_and_admits_the_limit(single, fleet, limit):
    fleet[0].set_limits(limit, "Limit.quota('spend', 2.5, reset='month:15', soft=True)")
    assert [member.admitted(1) for member in fleet] == [1, 1]
    single.wire.take_calls()
    assert [member.admitted(1) for member in fleet * 2] == [1] * 4
    # Were their stamps to differ, each would resize the bucket after the other.
    assert [call.operation for call in single.wire.take_calls()] == ["UpdateItem"] * 4
    assert drain(fleet) == 18


@either_kind
def test_racing_admits_the_limit(fleet, limit):
    fleet[0].set_limits(limit)
    assert sum(in_threads(lambda member: member.admitted(20), fleet)) == 24


def test_a_rate_accrues_once_and_idling_does_not_double_it(single, fleet):
    first, second = fleet
    first.set_limits(RATE)
    assert first.admitted(1) == 1
    single.clock.advance(600)
    assert first.admitted(1, 23) == 1  # from the stored balance, so only recent use records it
    assert drain([second, first]) == 1
    single.clock.advance(600)
    assert second.admitted(1, 24) == 1
    for order in (fleet, fleet[::-1]):
        single.clock.advance(10)
        assert drain(order) == 4


def test_a_quota_returns_once(single, fleet):
    first, second = fleet
    first.set_limits(QUOTA)
    assert first.admitted(1, 20) == 1
    single.clock.advance(86_400)
    assert drain([second, first]) == 24


@either_kind
def test_refunds_and_debts_are_the_other_s_too(single, fleet, limit):
    first, second = fleet
    first.set_limits(limit)
    assert [first.admitted(1, 10), second.admitted(1, 14)] == [1, 1]
    first.lease("release")
    assert second.admitted(11) == 10
    second.lease("settle", {"n": 4})
    assert (drain(fleet), single.balance("n")) == (0, -3)


@either_kind
def test_a_refund_lands_after_the_other_has_split_the_bucket(fleet, limit):
    first, second = fleet
    first.set_limits(limit)
    assert first.admitted(1, 20) == 1
    second.admin("grow_shards", "e", "r", 2)
    first.lease("settle", {"n": 14})
    assert drain([second, first]) == 10


@either_kind
def test_each_grows_the_other_s_shards(single, fleet, limit):
    first, second = fleet
    first.set_limits(limit)
    assert second.admitted(3) == 3
    first.admin("grow_shards", "e", "r", 2)
    assert second.admitted(3) == 3
    second.admin("grow_shards", "e", "r", 4)
    assert first.admitted(1, 10) == 1  # from several shards
    assert (drain(fleet), len(creators(single))) == (8, 4)


def test_the_other_s_aggregator_finishes_a_client_s_split(single, fleet):
    first, second = fleet
    first.set_limits(QUOTA)
    first.admin("grow_shards", "e", "r", 2)
    single.clock.advance(3)
    first.join(single.table, single.wire.url, wcu_per_second=2)
    spent = 0
    while spent < 12 and single.admin.status("e", "r").shard_count == 2:
        assert first.admitted(1) == 1
        spent += 1
    assert creators(single) == ["client"] * 3
    aggregate(second, single)
    assert creators(single) == ["client"] * 3 + ["aggregator"]
    assert drain(fleet) == 24 - spent


def test_the_other_s_aggregator_doubles_early(single, fleet):
    first, second = fleet
    first.set_limits(QUOTA)
    first.join(single.table, single.wire.url, wcu_per_second=8)
    assert first.admitted(7) == 7
    aggregate(second, single)
    assert (creators(single), drain(fleet)) == (["client", "aggregator"], 17)


def test_both_aggregators_refill_a_bucket_once(single, fleet):
    first, second = fleet
    first.set_limits(RATE)
    assert first.admitted(1, 24) == 1
    single.clock.advance(30)
    records = single.stream.read()
    assert second.aggregate(records) == []
    assert single.admin.status("e", "r").shards[0].last_writer == "aggregator"
    assert first.aggregate(records) == []
    assert drain(fleet) == 12


def test_usage_is_exact_whoever_closes_an_hour(single, fleet):
    first, second = fleet
    first.set_limits(QUOTA)
    first.admin("grow_shards", "e", "r", 2)
    for hour, closer in enumerate([first, second, first]):
        assert [first.admitted(1, 3), second.admitted(hour + 1)] == [1, hour + 1]
        first.lease("settle", {"n": 2})
        aggregate(closer, single)
        single.clock.advance(3600)
    assert first.usage() == second.usage() == [3, 4, 5]
    second.admin("delete_entity", "e")
    aggregate(first, single)
    assert first.usage() == second.usage() == [3, 4, 5]


def test_each_obeys_and_reads_back_the_other_s_administration(single, fleet):
    first, second = fleet
    first.set_limits(QUOTA, entity_id="org", resource="r")
    second.set_limits("Limit.per_minute('n', 100)")
    first.admin("create_entity", "org")
    first.admin("create_entity", "other")
    second.admin("create_entity", "e", "other", True)
    first.admin("move_entity", "e", "org")
    second.admin("delete_entity", "other")
    assert second.admitted(2, 20) == 1

    assert first.admin("top_up", "org", "r", {"n": 2}, idempotency_key="order") == "True"
    assert second.admin("top_up", "org", "r", {"n": 2}, idempotency_key="order") == "False"
    assert drain(fleet) == 6
    first.admin("reset", "org", "r")
    assert second.admitted(2, 24) == 1
    first.admin("disable", "org")
    with pytest.raises(Raised, match="ResourceDisabled"):
        second.admitted(1)
    second.admin("enable", "org")
    first.admin("set_bypass", "org")
    single.clock.advance(60)
    assert second.admitted(2, 100) == 1

    for listing in ("list_entities", "list_limits", "audit"):
        assert first.admin(listing) == second.admin(listing) != "[]"


@pytest.mark.parametrize("kind", ["BUCKET", "POLICY"])
def test_both_leave_an_item_with_an_essential_field_alone(single, fleet, kind):
    fleet[0].set_limits(QUOTA)
    assert fleet[0].admitted(1) == 1
    (item,) = single.items(kind)
    marked = {**item, "v": {"N": "2"}, "essential": {"SS": ["region"]}}
    single.dynamodb.put_item(TableName=single.table, Item=marked)
    single.clock.advance(60)
    for member in fleet:
        with pytest.raises(Raised, match="upgrade shardgate"):
            member.admitted(1)
    assert single.items(kind) == [marked]
    assert single.items()[0]["tc:n"] == {"N": "1000"}  # an early debit has been given back


@pytest.fixture
def old(processes, single):
    """The release, beside today's code in this process."""
    member = Remote(processes["release"], single.clock)
    member.join(single.table, single.wire.url)
    return member


def usage_of(world):
    return [row.consumed["n"] for row in world.admin.usage("e")]


@either_kind
@pytest.mark.parametrize("count", [1, 2])
def test_the_release_follows_a_merge_and_is_soon_back_to_one_write(single, old, limit, count):
    old.set_limits(limit)
    single.admin.grow_shards("e", "r", 8)
    assert old.admitted(10) == 10
    single.admin.shrink_shards("e", "r", count)
    assert old.admitted(1) == 1
    single.wire.take_calls()
    assert old.admitted(1) == 1
    assert [call.operation for call in single.wire.take_calls()] == ["UpdateItem"]
    assert (drain([old]), old.usage(), usage_of(single)) == (12, [24], [24])


@pytest.mark.parametrize("grower", ["release", "today"])
@pytest.mark.parametrize("aggregator", ["release", "today", None])
def test_usage_is_exact_through_a_merge_and_new_growth(single, old, aggregator, grower):
    def run_aggregator():
        if aggregator:
            aggregate(old, single) if aggregator == "release" else single.aggregate()

    old.set_limits(QUOTA)
    single.admin.grow_shards("e", "r", 4)
    assert old.admitted(1, 20) == 1
    single.clock.advance(3600)
    assert old.admitted(1) == 1
    single.admin.shrink_shards("e", "r")
    run_aggregator()
    assert old.usage() == usage_of(single) == ([20, 1] if aggregator else [21])
    grow = partial(old.admin, "grow_shards") if grower == "release" else single.admin.grow_shards
    grow("e", "r", 4)
    assert drain([old]) == 3
    run_aggregator()
    assert old.usage() == usage_of(single) == ([20, 4] if aggregator else [24])


def test_the_release_s_refund_from_before_a_merge_corrects_usage_but_returns_no_token(single, old):
    old.set_limits(QUOTA)
    single.admin.grow_shards("e", "r", 4)
    assert old.admitted(1, 20) == 1  # which takes from every shard
    single.admin.shrink_shards("e", "r")
    old.lease("settle", {"n": 2})
    single.aggregate()
    assert (usage_of(single), drain([old])) == ([2], 4)


def test_the_release_opens_the_shards_of_a_merge_that_stopped_halfway(single, old):
    old.set_limits(RATE)
    single.admin.grow_shards("e", "r", 4)
    single.wire.on("TransactWriteItems", error("AccessDeniedException"))
    with pytest.raises(ConfigurationError):
        single.admin.shrink_shards("e", "r")
    assert drain([old]) == 24


def test_the_release_s_writes_keep_a_hold(single, old):
    old.set_limits(RATE)
    single.admin.grow_shards("e", "r", 2)
    single.clock.advance(3600)
    assert drain([old]) == 24
    single.clock.advance(3600)
    assert (single.admitted(1, {"n": 1}), single.admin.status("e", "r").shard_count) == (1, 2)


def test_the_release_says_to_upgrade_only_for_an_entity_that_is_on_a_plan(single, old):
    old.set_limits(QUOTA)
    single.admin.set_plan("free", [Limit.quota("n", 3, reset="day")])
    assert "StoredLimits" in old.admin("list_limits")
    single.admin.assign_plan("e", "free")
    assert single.admitted(5, {"n": 1}) == 3
    aggregate(old, single)
    assert old.admitted(1, entity="other") == 1
    with pytest.raises(Raised, match="upgrade shardgate"):
        old.admitted(1)
    single.admin.assign_plan("e", None)
    assert drain([old]) == 21


@pytest.mark.parametrize(
    "limit",
    [
        Limit.quota("daily", 3, reset="day", measures="n"),
        Limit.quota("n", 3, reset="day", shadow=True),
        Limit.quota("n", 3, reset="day", private=True),
        Limit.quota("n", 3, reset="day", alert_at=[0.5]),
        Limit.quota("n", 3.0001, reset="day"),
        Limit.quota("n", 0, reset="day"),
        Limit.credits("n"),
        Limit.concurrent("n", 3),
    ],
    ids=["measures", "shadow", "private", "alerts", "fine", "zero", "credits", "cap"],
)
def test_the_release_says_to_upgrade_only_where_a_new_kind_of_limit_applies(single, old, limit):
    old.set_limits(QUOTA)
    single.admin.set_limits([limit], "e")
    assert old.admitted(1, entity="other") == 1
    with pytest.raises(Raised, match="upgrade shardgate"):
        old.admitted(1)


def test_recorded_refusals_and_resources_do_not_trouble_the_release(single, old):
    old.set_limits(QUOTA)
    assert single.admitted(25, {"n": 1}) == 24
    single.limiter.close()
    single.clock.advance(3600)
    single.limiter.acquire("other", "r", {"n": 1})
    records = single.stream.read()
    single.aggregate(records)
    assert single.items("REFUSALS") and single.items("USAGE")
    aggregate(old, single)
    assert old.usage() == [24]
    assert old.admitted(1) == 0


def test_the_release_cannot_pass_a_pause_and_shares_a_bucket_with_stored_leases(single, old):
    old.set_limits(QUOTA)
    single.limiter.acquire("e", "r", {"n": 20}, lease_id="job")
    assert old.admitted(9) == 4
    single.new_limiter().lease("e", "job").settle({"n": 10})
    assert old.admitted(5) == 5
    single.limiter.pause("e", "r", 60)
    with pytest.raises(Raised, match="upgrade shardgate"):
        old.admitted(1)
