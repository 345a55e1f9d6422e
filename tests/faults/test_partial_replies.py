"""A batch or a page is not the whole answer, and contention is not a refusal."""

import itertools
import json

import pytest

from shardgate import Limit
from shardgate._local import in_process
from tests.support.thorough import thorough
from tests.support.wire import error
from tests.support.world import in_threads

ONE = {"n": 1}


def test_an_unprocessed_key_is_read_again(world):
    world.admin.set_limits([Limit.per_day("n", 100)])
    world.admin.set_limits([Limit.per_day("n", 5)], "e")

    def withhold_the_entity(call):
        body = json.loads(call.forward()[1])
        items = body["Responses"][world.table]
        (held,) = [item for item in items if "entity" in item["PK"]["S"]]
        items.remove(held)
        body["UnprocessedKeys"] = {world.table: {"Keys": [{k: held[k] for k in ("PK", "SK")}]}}
        return 200, json.dumps(body).encode()

    world.wire.on("BatchGetItem", withhold_the_entity)
    assert world.admitted(10, ONE) == 5


def test_every_listing_follows_its_pages(single):
    admin, keys = single.admin, [f"key-{number:02}" for number in range(20)]
    admin.create_entity("org")
    for key in keys:
        admin.create_entity(key, "org", cascade=True)
        admin.set_limits([Limit.per_day("n", 100)], key)
        single.limiter.acquire(key, "r", ONE)
        single.clock.advance(3600)
    admin.grow_shards("org", "r", 4)
    single.aggregate()

    def one_item_a_page(call):
        params = json.dumps({**call.params, "Limit": 1}).encode()
        return in_process.handle("DynamoDB_20120810.Query", params)

    single.wire.on("Query", one_item_a_page, times=None)
    assert [entity.entity_id for entity in admin.list_children("org")] == keys
    counts = [
        admin.list_entities(),
        admin.list_limits(),
        admin.list_buckets(resource="r"),
        admin.audit(),
    ]
    assert list(map(len, counts)) == [21, 20, 21, 43]
    assert len(admin.usage("org")) == len(admin.usage(resource="r")) == 20


def test_a_cancelled_transaction_is_tried_again(single):
    reasons = [{"Code": "None"}, {"Code": "TransactionConflict"}]
    cancelled = error("TransactionCanceledException", CancellationReasons=reasons)
    single.wire.on("TransactWriteItems", cancelled, times=2)
    single.admin.set_limits([Limit.per_day("n", 5)])
    assert len(single.admin.get_limits()) == len(single.admin.audit()) == 1


@pytest.mark.parametrize("count", [100, thorough(400)])
def test_contention_is_not_a_refusal(single, count):
    w, keys = single, [f"key-{number}" for number in range(count)]
    w.admin.set_limits([Limit.per_day("n", 1000)])
    w.admin.create_entity("org")
    for key in keys:
        w.admin.create_entity(key, "org", cascade=True)
    turns, limiters = itertools.count(), [w.new_limiter(timeout=120) for _ in range(4)]
    conflict = error("TransactionConflictException")
    w.wire.on(lambda call: call.is_write and next(turns) % 4 == 0, conflict, times=None)
    callers = list(zip(keys, itertools.cycle(limiters)))
    assert sum(in_threads(lambda c: w.admitted(1, ONE, c[0], limiter=c[1]), callers)) == count
    assert w.balance("n", "org") == 1000 - count


def test_eight_clients_at_twice_the_limit_use_the_allowance(single):
    single.admin.set_limits([Limit.per_second("n", 20)])
    limiters, admitted = [single.new_limiter() for _ in range(8)], 0
    for _ in range(25):
        admitted += sum(in_threads(lambda each: single.admitted(1, ONE, limiter=each), limiters))
        single.clock.advance(0.2)
    allowed = 20 + 20 * 4.8
    assert 0.93 * allowed <= admitted <= allowed
