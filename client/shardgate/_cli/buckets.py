"""`status` and `top`: buckets as they are now."""

import math
import sys
import time
from collections.abc import Sequence
from datetime import datetime, timedelta
from typing import Annotated, Final

import typer
from rich.live import Live
from rich.text import Text

from shardgate_core.errors import RateLimiterUnavailable

from .. import Admin, LimitStatus
from . import output
from .activity import Activity, Sample, activity_between
from .options import EntityId, OnlyEntity, OnlyResource, options_of

_TOP_HEADINGS: Final = ["Entity", "Resource", "Name", "Per second", "Available", "Shards", "Spread"]


def status(
    context: typer.Context,
    entity_id: EntityId,
    resource: Annotated[str | None, typer.Argument(help="With one, its shards too.")] = None,
) -> None:
    """Show an entity's balances. Spends nothing."""
    options, admin = options_of(context), options_of(context).admin
    found = (
        admin.list_buckets(entity_id) if resource is None else [admin.status(entity_id, resource)]
    )
    rows = (
        (bucket.resource, *_limit_cells(limit), bucket.shard_count, bucket.disabled)
        for bucket in found
        for limit in bucket.statuses or [None]
    )
    headings = ["Resource", "Name", "Available", "Capacity", "Resets in", "Shards", "Disabled"]
    options.show(found, headings, rows)
    if options.as_json:
        return
    for bucket in found:
        if bucket.hold_shard_count and bucket.hold_until:
            hold = output.hold(bucket.hold_shard_count, bucket.hold_until)
            output.say(f"A hold keeps {bucket.resource!r} on at least {hold}.")
    if resource is not None and found[0].shards:
        names = sorted(found[0].limits)
        print()
        output.print_table(
            ["Shard", "Created by", "Last writer", *names],
            [
                (s.shard, s.created_by, s.last_writer, *map(s.balances.get, names))
                for s in found[0].shards
            ],
        )


def _limit_cells(limit: LimitStatus | None) -> output.Row:
    if limit is None:
        return [None] * 4
    if limit.is_credits:
        return limit.name, limit.balance, None, None
    resets_in = timedelta(seconds=math.ceil(limit.reset_after_seconds))
    return limit.name, output.balance(limit), limit.capacity, resets_in


def top(
    context: typer.Context,
    entity: OnlyEntity = None,
    resource: OnlyResource = None,
    interval: Annotated[float, typer.Option(min=0.1, max=3600, help="Seconds between reads.")] = 2,
) -> None:
    """Watch the busiest buckets and their shards. Into a pipe, print one reading."""
    options, admin = options_of(context), options_of(context).admin
    resources: Sequence[str | None] = [resource]
    if entity is None and resource is None:
        resources = known_resources(admin)
        if not resources:
            raise ValueError("no stored limit names a resource: give --entity or --resource")

    def sample() -> Sample:
        buckets = [bucket for each in resources for bucket in admin.list_buckets(entity, each)]
        return Sample(time.monotonic(), {(b.entity_id, b.resource): b for b in buckets})

    before = sample()
    if options.as_json or not sys.stdout.isatty():
        time.sleep(interval)
        activity = activity_between(before, sample())
        options.show(activity, _TOP_HEADINGS, map(_top_row, activity))
        return
    terminal = output.console()
    with Live(Text("Measuring..."), console=terminal, screen=True, auto_refresh=False) as live:
        live.refresh()
        while True:
            time.sleep(interval)
            try:
                after = sample()
            except RateLimiterUnavailable as error:  # an outage is when it is wanted most
                live.update(Text(output.plain(f"{error}. Trying again."), "red"), refresh=True)
                continue
            rows = map(_top_row, activity_between(before, after)[: terminal.height])
            grid = output.table(_TOP_HEADINGS, rows)
            watched = output.count(len(after.buckets), "bucket")
            grid.title = f"{options.table_name}, {datetime.now():%X}: {watched}. Ctrl-C quits."
            live.update(grid, refresh=True)
            before = after


def known_resources(admin: Admin) -> list[str]:
    """The stack's policies allow no scan, so buckets are found by the resources of limits."""
    named = [level.resource for level in admin.list_limits()]
    named += [resource for plan in admin.list_plans().values() for resource in plan]
    return sorted({resource for resource in named if resource})


def _top_row(x: Activity) -> output.Row:
    has_changed = x.previous_shard_count not in (None, x.shard_count)
    shards = f"{x.previous_shard_count} -> {x.shard_count}" if has_changed else x.shard_count
    return (
        x.entity_id,
        x.resource,
        x.name,
        round(x.per_second, 1),
        x.available,
        Text(str(shards), "bold yellow" if has_changed else "", justify="right"),
        output.sparkline(x.per_second_by_shard),
    )
