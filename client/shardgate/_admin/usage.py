"""Usage: the aggregator's hourly snapshots, and the live counters that have moved since."""

import logging
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping
from datetime import datetime
from typing import NamedTuple
from zoneinfo import ZoneInfo

from shardgate_core.effects import Flow
from shardgate_core.keys import ALL_RESOURCES, Kind, partition
from shardgate_core.schema import BY_RESOURCE_INDEX
from shardgate_core.state import HOUR_MS, NEVER_MS, OWN_USE
from shardgate_core.usage import Totals, decode_snapshot, hour_key, totals_in

from .._model.usage import Dimension, UsageRow, UsageWindow
from .._model.validation import from_nano
from .._policy.documents import Scope
from . import shard_items
from .context import AdminContext, for_each

logger = logging.getLogger("shardgate")

_Series = dict[tuple[str, str, str], dict[int, Totals]]


class UsageQuery(NamedTuple):
    scope: Scope
    window: UsageWindow = "hour"
    first_hour: int = 0
    end_hour: int | None = None
    tz: str = "UTC"
    by: Collection[Dimension] = ()


def read_usage(context: AdminContext, query: UsageQuery) -> Flow[list[UsageRow]]:
    scope = query.scope
    sums: dict[tuple[float, str | None, str | None], Counter[str]] = defaultdict(Counter)
    now_hour = context.env.now_ms() // HOUR_MS
    for totals, used in _differences((yield from _read_series(context, query))):
        key, hour = totals.key, totals.hour
        if hour < max(query.first_hour, now_hour - 24 * totals.retention_days):
            continue
        if query.end_hour is not None and hour >= query.end_hour:
            continue
        entity_id = key.entity_id if "entity" in query.by else scope.entity_id
        resource = key.resource if "resource" in query.by else scope.resource
        for counter, amount in used.items():
            # Across entities, a request that cascaded counts once: for the entity that made it.
            if amount and (scope.entity_id is not None or counter.startswith(OWN_USE)):
                sums[_window_start(hour, query), entity_id, resource][counter[len(OWN_USE) :]] += (
                    amount
                )
    return [
        UsageRow(
            datetime.fromtimestamp(start, ZoneInfo(query.tz)),
            {name: from_nano(amount) for name, amount in sorted(consumed.items()) if amount},
            entity_id,
            resource,
        )
        for (start, entity_id, resource), consumed in sorted(sums.items())
        if any(consumed.values())  # what a merge moves comes to nothing
    ]


def _read_series(context: AdminContext, query: UsageQuery) -> Flow[_Series]:
    """As of the reading of the live counters: snapshots only say what came before those."""
    scope, series = query.scope, _Series()
    live_hours: dict[tuple[str, str, str], int] = {}

    def add(all_totals: list[Totals]) -> None:
        for totals in all_totals:
            key = totals.key
            # What the spanning bucket counts, the resources' buckets count too.
            if key.resource == scope.resource or (
                not scope.resource and key.resource != ALL_RESOURCES
            ):
                name = key.entity_id, key.resource, totals.series
                if totals.hour < live_hours.get(name, NEVER_MS):
                    series.setdefault(name, {})[totals.hour] = totals

    retention_days = yield from shard_items.read_retention_days(context)
    for item in (yield from shard_items.read_totals(context, scope)):
        if totals := totals_in(item, retention_days):
            add([totals])
        else:
            logger.warning(
                "left out the latest usage of item %r, which is damaged", item["PK"]["S"]
            )
    live_hours.update((name, max(hours)) for name, hours in series.items())
    add((yield from _snapshots(context, scope, query.first_hour)))
    # If the stream is behind, the last snapshot before the range may sort outside it.
    lacking = {
        entity_id
        for (entity_id, _, _), hours in series.items()
        if hours[min(hours)].first_hour < query.first_hour <= min(hours)
    }
    for all_totals in (
        yield from for_each(sorted(lacking), lambda e: _snapshots(context, Scope(e), 0))
    ):
        add(all_totals)
    return series


def _snapshots(context: AdminContext, scope: Scope, first_hour: int) -> Flow[list[Totals]]:
    sort = (">=", hour_key(first_hour))
    if scope.entity_id is not None:
        key = partition(context.namespace, Kind.USAGE, scope.entity_id)
        items = yield from context.query(key, sort=sort)
    else:
        index_keys = context.spread_keys(Kind.RESOURCE, scope.resource or "")
        items = yield from context.get(
            (yield from context.index_keys(BY_RESOURCE_INDEX, index_keys, sort))
        )
    return [decode_snapshot(item) for item in items]


def _differences(series: _Series) -> Iterator[tuple[Totals, dict[str, int]]]:
    for hours in series.values():
        previous: Mapping[str, int] = {}
        for _, totals in sorted(hours.items()):
            yield totals, {name: n - previous.get(name, 0) for name, n in totals.counters.items()}
            previous = totals.counters


def _window_start(hour: int, query: UsageQuery) -> float:
    start = datetime.fromtimestamp(hour * 3600, ZoneInfo(query.tz))
    if query.window != "hour":
        start = start.replace(hour=0, minute=0, fold=0)
    return (start.replace(day=1) if query.window == "month" else start).timestamp()
