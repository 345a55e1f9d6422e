"""Usage snapshots: the value of a shard's counters at the end of an hour in which they moved.

A shard's usage hour only goes forward, so each hour closes once and its snapshot never changes:
writing it again is harmless. Use in an hour is the difference from the snapshot before.
"""

from typing import Final, NamedTuple

from .codec import decode_counters, number, string
from .keys import BucketKey, Item, Kind, item_key, parse_partition, partition
from .schema import FORMAT_VERSION
from .state import Amounts, BucketState

DEFAULT_RETENTION_DAYS: Final = 400


class Totals(NamedTuple):
    """A shard's counters as of their last move in `hour`."""

    key: BucketKey
    series: str  # shard and incarnation: counters start from zero in each
    first_hour: int  # of the series
    hour: int
    counters: Amounts
    retention_days: int


def totals_of(state: BucketState, retention_days: int) -> Totals:
    series = f"{state.shard}.{state.incarnation}"
    hours = state.created_hour, state.usage_hour
    return Totals(state.key, series, *hours, state.counters, retention_days)


def hour_key(hour: int) -> str:
    return f"{max(0, hour):08d}"


def snapshot(old: BucketState, new: BucketState | None, retention_days: int) -> Item | None:
    """The item to write when a shard goes from `old` to `new`, if that closes an hour.

    It sorts and expires by the next hour of use, because it is that hour's baseline too.
    """
    if not old.counters or (new is not None and new.usage_hour == old.usage_hour):
        return None
    next_hour = old.usage_hour + 1 if new is None else new.usage_hour
    totals = totals_of(old, retention_days)
    return {
        **item_key(
            partition(old.key.namespace, Kind.USAGE, old.key.entity_id),
            f"{hour_key(next_hour)}#{totals.series}#{old.key.resource}",
        ),
        "GSI2PK": string(old.key.resource_index_key()),
        "v": number(FORMAT_VERSION),
        "first": number(old.created_hour),
        "hr": number(old.usage_hour),
        "days": number(retention_days),
        "ttl": number((next_hour + 24 * (retention_days + 1)) * 3600),
        **{counter: number(total) for counter, total in old.counters.items()},
    }


def decode_snapshot(item: Item) -> Totals:
    namespace, _, (entity_id,) = parse_partition(item["PK"]["S"])
    _, series, resource = item["SK"]["S"].split("#", 2)
    key = BucketKey(namespace, entity_id, resource)
    first_hour, hour, days = (int(item[name]["N"]) for name in ("first", "hr", "days"))
    return Totals(key, series, first_hour, hour, decode_counters(item), days)


def retention_key(namespace: str) -> Item:
    return item_key(partition(namespace, Kind.USAGE), "#RETENTION")


def retention_item(namespace: str, retention_days: int) -> Item:
    """Tells readers how old a live counter may be and still have its baseline."""
    return {**retention_key(namespace), "v": number(FORMAT_VERSION), "days": number(retention_days)}
