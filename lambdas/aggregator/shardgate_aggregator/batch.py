"""A batch of stream records, reduced to what happened to each bucket."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Final

from shardgate_core import codec, usage
from shardgate_core.demand import WCU_WINDOW_MS
from shardgate_core.keys import BucketKey, Item
from shardgate_core.state import OWN_USE, BucketState

_LOW_WCU_FRACTION: Final = 0.25


@dataclass
class ShardActivity:
    newest: BucketState
    used: Counter[str] = field(default_factory=Counter)  # net, by limit name
    debits: int = 0
    hottest: BucketState | None = None  # the last image that was close to exhausting `wcu`


@dataclass
class BucketActivity:
    first_position: int  # in the batch
    shards: dict[int, ShardActivity] = field(default_factory=dict)
    snapshots: dict[str, Item] = field(default_factory=dict)  # by sort key
    split_to_count: int = 0


class Batch:
    def __init__(self, retention_days: int) -> None:
        self.retention_days = retention_days
        self.buckets: dict[BucketKey, BucketActivity] = {}

    def add(self, position: int, old_item: Item | None, new_item: Item | None) -> None:
        """Take in one record. Raises `ConfigurationError` if an image cannot be read."""
        old = codec.decode(old_item) if old_item else None
        new = codec.decode(new_item) if new_item else None
        state = new or old
        if state is None:
            return
        bucket = self.buckets.setdefault(state.key, BucketActivity(position))
        for snapshot in usage.snapshots_between(old, new, self.retention_days):
            bucket.snapshots[snapshot["SK"]["S"]] = snapshot
        is_same_shard = (
            old and new and (old.family, old.incarnation) == (new.family, new.incarnation)
        )
        if not is_same_shard:
            bucket.shards.pop(state.shard, None)
        if new is None or new.is_tombstone:
            return
        shard = bucket.shards.setdefault(new.shard, ShardActivity(new))
        shard.newest = new
        if old and new.shard == 0 and new.shard_count > old.shard_count:
            bucket.split_to_count = new.shard_count
        if not (old and old.incarnation == new.incarnation and old.family != new.family):
            _note_use(shard, old if is_same_shard else None, new)  # a merge is not use


def _note_use(shard: ShardActivity, old: BucketState | None, new: BucketState) -> None:
    """Only debits and refunds move the counters, so the aggregator's writes prompt nothing."""
    moved = False
    for counter, total in new.counters.items():
        amount = total - (old.counters.get(counter, 0) if old else 0)
        shard.used[counter[len(OWN_USE) :]] += amount
        moved |= amount > 0
    if moved:
        shard.debits += 1
        low = new.wcu <= new.wcu_per_second * _LOW_WCU_FRACTION
        if low and new.used_ms - new.wcu_since_ms < WCU_WINDOW_MS:
            shard.hottest = new
