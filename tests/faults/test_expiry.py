"""TTL deletes a bucket while a lease on it is still held."""

import pytest

from shardgate import Limit


@pytest.mark.parametrize("is_made_again", [False, True])
def test_a_refund_that_outlives_its_bucket_is_dropped_from_tokens_and_usage(stores, is_made_again):
    w = stores
    w.admin.set_limits([Limit.per_minute("n", 10)])
    lease = w.limiter.acquire("e", "r", {"n": 3})
    w.clock.advance(9 * 86_400)
    (item,) = w.items()
    assert int(item["ttl"]["N"]) < w.clock()
    w.dynamodb.delete_item(TableName=w.table, Key={"PK": item["PK"], "SK": item["SK"]})
    if is_made_again:
        w.new_limiter().acquire("e", "r", {"n": 8})
    lease.release()
    shards = w.admin.status("e", "r").shards
    found = [(shard.balances, shard.consumed) for shard in shards]
    assert found == ([({"n": 2}, {"n": 8})] if is_made_again else [])
