"""`usage` and `audit`: what has happened."""

import json
from datetime import UTC, datetime, timedelta
from typing import Annotated, Any, cast
from zoneinfo import ZoneInfo

import typer

from .. import AuditEntry, Limit
from .._model.limit import limit_from_json
from .._model.periods import check_zone, first_use_seconds
from .._model.usage import Dimension, UsageWindow
from . import output
from .options import OnlyEntity, OnlyResource, need_scope, options_of

Moment = Annotated[str | None, typer.Option(help="2030-01-31, 2030-01-31T09:00, or 12h or 7d ago.")]


def usage(
    context: typer.Context,
    entity: OnlyEntity = None,
    resource: OnlyResource = None,
    window: Annotated[str, typer.Option(help="hour, day or month.")] = "hour",
    since: Moment = None,
    until: Moment = None,
    tz: Annotated[str, typer.Option(help="For windows, --since and --until.")] = "UTC",
    by: Annotated[list[str] | None, typer.Option(help="Split by entity or resource.")] = None,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV.")] = False,
) -> None:
    """Show what an entity or a resource consumed."""
    options = options_of(context)
    need_scope(entity, resource)
    if as_csv and options.as_json:
        raise ValueError("give either --csv or --json")
    start, end = _moment("--since", since, tz), _moment("--until", until, tz)
    if start and end and start >= end:
        raise ValueError("--since must come before --until")
    found = options.admin.usage(  # which checks the two that are cast
        entity,
        resource,
        cast(UsageWindow, window),
        start=start,
        end=end,
        tz=tz,
        by=cast(list[Dimension], by or []),
    )
    cells = [(row, name, amount) for row in found for name, amount in row.consumed.items()]
    if as_csv:
        output.print_csv(
            ["start", "entity_id", "resource", "name", "consumed"],
            [(r.start.isoformat(), r.entity_id, r.resource, name, n) for r, name, n in cells],
        )
        return
    largest = {name: amount for _, name, amount in sorted(cells, key=lambda cell: cell[2])}
    form = {"hour": "%Y-%m-%d %H:%M", "day": "%Y-%m-%d", "month": "%Y-%m"}[window]
    rows = (
        (
            row.start.strftime(form),
            row.entity_id,
            row.resource,
            name,
            amount,
            output.bar(amount, largest[name]),
        )
        for row, name, amount in sorted(cells, key=lambda cell: cell[1])
    )
    options.show(found, [f"Start ({tz})", "Entity", "Resource", "Name", "Consumed", ""], rows)


def audit(
    context: typer.Context,
    entity: OnlyEntity = None,
    resource: OnlyResource = None,
    since: Moment = None,
    limit: Annotated[int, typer.Option(min=1, help="The most to show.")] = 50,
) -> None:
    """Show who changed what, newest first."""
    options, start = options_of(context), _moment("--since", since, "UTC")
    found = options.admin.audit(entity, resource, since=start, limit=limit + 1)
    rows = (
        (f"{x.at:%Y-%m-%d %H:%M:%S}", x.actor, x.action, x.entity_id, x.resource, _summary(x))
        for x in found[:limit]
    )
    options.show(
        found[:limit], ["At (UTC)", "Actor", "Action", "Entity", "Resource", "Change"], rows
    )
    if len(found) > limit:
        output.note("There are older entries: raise --limit.")


def _moment(option: str, text: str | None, tz: str) -> datetime | None:
    if text is None:
        return None
    zone = ZoneInfo(check_zone(tz))
    try:
        if seconds := first_use_seconds(text):
            return datetime.now(UTC) - timedelta(seconds=seconds)
        moment = datetime.fromisoformat(text)
    except (ValueError, OverflowError):
        raise ValueError(
            f"{option} takes a time such as 2030-01-31 or 2030-01-31T09:00, or an age such as "
            f"30min, 12h or 7d, not {text!r}"
        ) from None
    return moment if moment.tzinfo else moment.replace(tzinfo=zone)


def _limit_or_json(fields: dict[str, Any]) -> Limit | str:
    try:
        return limit_from_json(fields)
    except (TypeError, ValueError):  # a later release wrote it
        return json.dumps(fields)


def _summary(entry: AuditEntry) -> str:
    def flattened(side: dict[str, Any] | None) -> dict[str, object]:
        fields = {k: v for k, v in (side or {}).items() if k not in ("entity_id", "levels")}
        if isinstance(fields.get("limits"), list):
            fields |= {f"limit {x['name']}": _limit_or_json(x) for x in fields.pop("limits")}
        if {"hold_count", "hold_until_ms"} <= fields.keys():
            shard_count, until_ms = fields.pop("hold_count"), fields.pop("hold_until_ms")
            until = datetime.fromtimestamp(until_ms / 1000, UTC)
            fields["hold"] = output.hold(shard_count, until) if until_ms else "none"
        return fields

    before, after = flattened(entry.before), flattened(entry.after)
    subject = f"plan {after['plan']!r}: " if entry.action == "set_plan" and before else ""
    return subject + "; ".join(
        f"{key}: {before.get(key, '-')} -> {after.get(key, '-')}"
        for key in before | after
        if before.get(key) != after.get(key)
    )
