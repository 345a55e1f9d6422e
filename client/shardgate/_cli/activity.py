"""What buckets did between two of `top`'s readings."""

from dataclasses import dataclass
from typing import NamedTuple

from .. import Status


class Sample(NamedTuple):
    at_seconds: float
    buckets: dict[tuple[str, str], Status]


@dataclass(frozen=True)
class Activity:
    entity_id: str
    resource: str
    name: str
    per_second: float
    available: int | None  # None for a name that is counted here, but limited elsewhere
    per_second_by_shard: list[float]
    shard_count: int
    previous_shard_count: int | None  # None if the earlier reading lacked the bucket

    @property
    def has_resharded(self) -> bool:
        return self.previous_shard_count not in (None, self.shard_count)

    @property
    def is_idle(self) -> bool:
        return not (self.per_second or self.has_resharded)


def activity_between(before: Sample, after: Sample) -> list[Activity]:
    """Busiest first. Among equals, those that grew or merged come first."""
    seconds, found = after.at_seconds - before.at_seconds, []
    for key, bucket in after.buckets.items():
        earlier = before.buckets.get(key)
        counts = bucket.shard_count, earlier.shard_count if earlier else None
        for name in sorted({name for shard in bucket.shards for name in shard.consumed}):
            total, by_shard = _used(name, earlier, bucket)
            rates = [used / seconds for used in by_shard]
            limits = [x for x in bucket.statuses if x.measures == name]
            available = min(
                (x.available for x in limits if x.can_refuse or len(limits) == 1), default=None
            )
            found.append(Activity(*key, name, total / seconds, available, rates, *counts))
    return sorted(found, key=lambda x: (-x.per_second, not x.has_resharded))


def _used(name: str, earlier: Status | None, later: Status) -> tuple[float, list[float]]:
    """In all, and by shard. A merge moves counters between shards, but keeps their sum."""
    moved = [0.0] * max(later.shard_count, later.shards[-1].shard + 1)
    for shard in later.shards:
        moved[shard.shard] += shard.consumed.get(name, 0)
    for shard in earlier.shards if earlier else ():
        moved[shard.shard % len(moved)] -= shard.consumed.get(name, 0)  # its heir, if it merged
    total = max(0.0, round(sum(moved), 9))
    # A counter falls with a refund, or when its shard is merged away and then made again.
    gains = [max(0.0, amount) for amount in moved]
    return total, [gain * total / (sum(gains) or 1) for gain in gains]
