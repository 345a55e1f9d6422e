"""What a later release adds is kept, and what it calls essential stops this one."""

import json

import pytest

from shardgate import ConfigurationError, Limit
from tests.simulator.store import item_bytes

ONE = {"n": 1}
RATE, QUOTA = Limit.per_minute("n", 64), Limit.quota("q", 64, reset="day")
LABEL, AMOUNT = {"S": "gold"}, {"N": "7"}
HEADER_CELLS, LIMIT_CELLS, FLAG = [{"merged": 3}, 0], ["nano", None], 64


def put(world, item):
    world.dynamodb.put_item(TableName=world.table, Item=item)


def extend_bucket(world):
    """Add to the one shard, and to its limit `n`, in every way that the format allows."""
    (item,) = world.items()
    header, *rows = json.loads(item["st"]["S"])
    (row,) = (row for row in rows if row[0] == "n")
    row += [0] * (9 - len(row)) + LIMIT_CELLS
    row[5] |= FLAG
    packed = {"S": json.dumps([header + HEADER_CELLS, *rows])}
    put(world, {**item, "st": packed, "label": LABEL, "amount": AMOUNT})


def additions(item):
    header, *rows = json.loads(item["st"]["S"])
    rows = [row + [0] * (9 - len(row)) for row in rows]
    of_limits = {row[0]: (row[5] & FLAG, row[9:]) for row in rows if row[5] & FLAG or row[9:]}
    return header[7:], of_limits, item.get("label"), item.get("amount")


ALL_KEPT = (HEADER_CELLS, {"n": (FLAG, LIMIT_CELLS)}, LABEL, AMOUNT)


@pytest.fixture
def bucket(stores):
    stores.admin.set_limits([RATE, QUOTA])
    stores.limiter.acquire("e", "r", {"n": 64})
    extend_bucket(stores)
    return stores


def refill(world):
    world.limiter.acquire("e", "r", {"n": 32}).settle({"n": 2})


def resize(world):
    world.admin.set_limits([Limit.per_minute("a", 1), Limit.per_minute("n", 20)])
    world.limiter.acquire("e", "r", ONE)


def reset(world):
    world.admin.reset("e", "r")
    world.limiter.acquire("e", "r", ONE)


def top_up(world):
    world.admin.top_up("e", "r", {"n": 100})


def aggregate(world):
    assert world.aggregate() == {"batchItemFailures": []}


@pytest.mark.parametrize(
    ("rewrite", "balance"),
    [(refill, 30), (resize, 19), (reset, 63), (top_up, 132), (aggregate, 32)],
)
def test_a_shard_keeps_them_through_a_rewrite(bucket, rewrite, balance):
    bucket.clock.advance(30)
    rewrite(bucket)
    (item,) = bucket.items()
    assert item["rf"] == {"N": str(round(bucket.clock() * 1000))}  # so `st` was written anew
    assert (additions(item), bucket.balance("n")) == (ALL_KEPT, balance)


def test_children_inherit_them_but_for_attributes_that_may_be_amounts(bucket):
    bucket.admin.grow_shards("e", "r", 4)
    root, *children = sorted(bucket.items(), key=lambda item: item["PK"]["S"])
    assert additions(root) == ALL_KEPT
    assert [additions(child) for child in children] == [(*ALL_KEPT[:3], None)] * 3
    assert bucket.admitted(5, {"q": 16}) == 4


def test_a_limit_s_additions_leave_the_shard_with_it(bucket):
    bucket.admin.set_limits([QUOTA])
    bucket.clock.advance(60)
    bucket.limiter.acquire("e", "r", {"q": 1})
    assert [additions(item) for item in bucket.items()] == [(HEADER_CELLS, {}, LABEL, AMOUNT)]


def test_recent_use_leaves_room_for_them_in_one_write_unit(single):
    single.admin.set_limits([Limit.per_minute("n", 6000)])
    single.limiter.acquire("e", "r", ONE)
    put(single, {**single.items()[0], "label": {"S": "x" * 500}})
    single.admin.top_up("e", "r", ONE)  # a rewrite, which works out the room
    for _ in range(30):
        single.clock.advance(8)
        single.limiter.acquire("e", "r", ONE)
        assert item_bytes(single.items()[0]) <= 1024


SCHEDULED = RATE.during("sat,sun", 5)
# The last two are also the names of a document's fields in memory.
DOCUMENT_FIELDS = {"region": "eu", "grace": 0, "revision": "x", "unknown": [1]}


@pytest.fixture
def policy(stores):
    stores.admin.set_limits([SCHEDULED, QUOTA], "e", "r")
    (item,) = stores.items("POLICY")
    document = json.loads(item["doc"]["S"]) | DOCUMENT_FIELDS
    level = document["levels"]["r"]
    level["note"] = None
    level["limits"][0]["warn_at"] = [0.8]
    level["limits"][0]["schedule"][0].append("weekend")
    put(stores, {**item, "doc": {"S": json.dumps(document)}, "amount": AMOUNT})
    return stores


def stored_policy(world):
    """The entity's document, and its level on `r`, which must both have kept their additions."""
    (item,) = (item for item in world.items("POLICY") if item["PK"]["S"].endswith("#e"))
    document = json.loads(item["doc"]["S"])
    assert item["amount"] == AMOUNT
    assert document.items() >= DOCUMENT_FIELDS.items()
    assert document["levels"]["r"]["note"] is None
    return document, document["levels"]["r"]


def test_a_policy_with_them_is_read_and_enforced(policy):
    assert policy.admin.get_limits("e", "r") == [SCHEDULED, QUOTA]
    assert policy.admitted(3, {"n": 32}) == 2


def test_a_policy_keeps_them_through_every_edit(policy):
    admin = policy.admin
    admin.create_entity("org")
    admin.create_entity("e")
    admin.move_entity("e", "org")
    admin.set_limits([RATE], "e", "other")
    admin.disable("e", "r")
    admin.enable("e", "r")
    admin.set_bypass("e")
    admin.set_bypass("e", bypass=False)
    admin.reset("e", "r")
    admin.top_up("e", "r", ONE)
    admin.set_limits(
        [Limit.per_hour("a", 1), Limit.per_hour("n", 9).during("sat,sun", 2)], "e", "r"
    )
    document, level = stored_policy(policy)
    added = {"warn_at": [0.8], "schedule": [["sat,sun", 2, None, "weekend"]]}
    assert level["limits"] == [
        {"name": "a", "amount": 1, "period_seconds": 3600},
        {"name": "n", "amount": 9, "period_seconds": 3600, **added},
    ]
    other = document["levels"]["other"]
    assert "note" not in other
    assert other["limits"] == [{"name": "n", "amount": 64, "period_seconds": 60}]


def test_a_limit_s_additions_leave_the_policy_with_it(policy):
    policy.admin.delete_limits("e", "r")
    policy.admin.set_limits([SCHEDULED], "e", "r")
    (limit,) = stored_policy(policy)[1]["limits"]
    assert ("warn_at" in limit, limit["schedule"]) == (False, [["sat,sun", 5, None]])


def test_setting_the_same_limits_again_writes_nothing(policy):
    before = policy.items("POLICY")
    policy.admin.set_limits([SCHEDULED, QUOTA], "e", "r")
    assert policy.items("POLICY") == before


UPGRADE = r"essential fields .*\('credits', 'region'\): upgrade shardgate"


def mark_essential(world, kind, version):
    (item,) = (item for item in world.items(kind) if item["PK"]["S"] != "default/USAGE#")
    put(world, {**item, "v": {"N": str(version)}, "essential": {"SS": ["region", "credits"]}})


def all_but_buckets(world):
    return world.items("POLICY"), world.items("AUDIT"), world.items("USAGE")


@pytest.mark.parametrize(
    ("kind", "version"), [("BUCKET", 1), ("BUCKET", 2), ("POLICY", 1), ("POLICY", 2)]
)
def test_an_essential_field_stops_every_writer(stores, kind, version):
    stores.admin.set_limits([RATE], "e", "r")
    stores.limiter.acquire("e", "r", ONE)
    mark_essential(stores, kind, version)
    stores.clock.advance(10)
    marked, others, admin = stores.items(kind), all_but_buckets(stores), stores.admin
    attempts = [
        lambda: stores.limiter.acquire("e", "r", ONE),
        lambda: stores.new_limiter(on_unavailable="allow").acquire("e", "r", ONE),
        lambda: stores.new_limiter(speculative_writes=False).acquire("e", "r", ONE),
        lambda: admin.top_up("e", "r", ONE),
        lambda: admin.grow_shards("e", "r", 2),
    ]
    if kind == "POLICY":
        attempts += [lambda: admin.set_limits([QUOTA], "e"), lambda: admin.delete_entity("e")]
    for attempt in attempts:
        with pytest.raises(ConfigurationError, match=UPGRADE):
            attempt()
    assert (stores.items(kind), all_but_buckets(stores)) == (marked, others)
    # A debit that was made while the policy was being read has been given back.
    assert [item["tk:n"] for item in stores.items()] == [{"N": "63000"}]


def test_the_aggregator_keeps_a_record_with_an_essential_field_for_replay(single):
    single.admin.set_limits([RATE])
    single.limiter.acquire("e", "r", {"n": 64})
    single.stream.read()
    mark_essential(single, "BUCKET", 1)
    (record,) = single.stream.read()
    single.wire.take_calls()
    failure = {"itemIdentifier": record["dynamodb"]["SequenceNumber"]}
    assert (single.aggregate([record]), single.wire.calls) == ({"batchItemFailures": [failure]}, [])


def test_usage_reads_past_an_unknown_field_but_not_an_essential_one(single):
    single.admin.set_limits([RATE])
    for amount in (3, 4):
        single.limiter.acquire("e", "r", {"n": amount})
        single.clock.advance(3600)
    single.aggregate()
    for item in single.items("USAGE"):
        put(single, {**item, "amount": AMOUNT})
    assert [row.consumed for row in single.admin.usage("e")] == [{"n": 3}, {"n": 4}]
    mark_essential(single, "USAGE", 1)
    with pytest.raises(ConfigurationError, match=UPGRADE):
        single.admin.usage("e")
