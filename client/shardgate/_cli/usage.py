"""`usage`: what was consumed, as a table or as an export."""

import re
from collections.abc import Iterable
from datetime import datetime
from typing import Annotated, Final, cast
from zoneinfo import ZoneInfo

import typer

from .. import ALL_RESOURCES, UsageRow
from .._model.periods import check_zone
from .._model.usage import Dimension, UsageWindow
from . import output
from .options import Moment, OnlyEntity, OnlyResource, moment, options_of

_TIME_FORMS: Final = {"hour": "%Y-%m-%d %H:%M", "day": "%Y-%m-%d", "month": "%Y-%m"}


def usage(
    context: typer.Context,
    entity: OnlyEntity = None,
    resource: OnlyResource = None,
    window: Annotated[
        str | None, typer.Option(help="hour (the default), day or month (with --month, that).")
    ] = None,
    since: Moment = None,
    until: Annotated[
        str | None, typer.Option(help="As --since, but exclusive: 2030-02-01 ends with January.")
    ] = None,
    month: Annotated[
        str | None, typer.Option(help="2030-01, in place of --since and --until.")
    ] = None,
    tz: Annotated[str, typer.Option(help="For windows, --since, --until and --month.")] = "UTC",
    by: Annotated[list[str] | None, typer.Option(help="Split by entity or resource.")] = None,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV.")] = False,
) -> None:
    """Show what an entity, a resource or the whole namespace consumed."""
    options = options_of(context)
    if as_csv and options.as_json:
        raise ValueError("give either --csv or --json")
    start, end = _range(since, until, month, tz)
    window = window or ("month" if month else "hour")
    is_whole = entity is None and resource in (None, ALL_RESOURCES)
    is_streamed = is_whole and (as_csv or options.as_json)
    read = options.admin.iter_usage if is_streamed else options.admin.usage
    found = read(  # which checks the two that are cast
        entity,
        resource,
        cast(UsageWindow, window),
        start=start,
        end=end,
        tz=tz,
        by=cast(list[Dimension], by or []),
    )
    if options.as_json:
        output.print_json_list(found)
    elif as_csv:
        _print_csv(found, with_parents=is_whole)
    else:
        _print_table(found, _TIME_FORMS[window], tz)


def _range(
    since: str | None, until: str | None, month: str | None, tz: str
) -> tuple[datetime | None, datetime | None]:
    if month is None:
        start, end = moment("--since", since, tz), moment("--until", until, tz)
        if start and end and start >= end:
            raise ValueError("--since must come before --until, which is exclusive")
        return start, end
    if since or until:
        raise ValueError("give either --month, or --since and --until")
    if not (match := re.fullmatch(r"([1-9][0-9]{3})-(0?[1-9]|1[0-2])", month)):
        raise ValueError(f"--month takes a month such as 2030-01, not {month!r}")
    start = datetime(int(match[1]), int(match[2]), 1, tzinfo=ZoneInfo(check_zone(tz)))
    return start, start.replace(year=start.year + start.month // 12, month=start.month % 12 + 1)


def _print_csv(found: Iterable[UsageRow], *, with_parents: bool) -> None:
    headings = ["start", "entity_id", "resource", "name", "consumed", "parent_id"]
    columns = len(headings) - (not with_parents)
    rows = (
        (row.start.isoformat(), row.entity_id, row.resource, name, amount, row.parent_id)[:columns]
        for row in found
        for name, amount in row.consumed.items()
    )
    output.print_csv(headings[:columns], rows)


def _print_table(found: Iterable[UsageRow], time_form: str, tz: str) -> None:
    cells = [(row, name, amount) for row in found for name, amount in row.consumed.items()]
    largest = {name: amount for _, name, amount in sorted(cells, key=lambda cell: cell[2])}
    rows = (
        (
            row.start.strftime(time_form),
            row.entity_id,
            row.resource,
            name,
            n,
            output.bar(n, largest[name]),
        )
        for row, name, n in sorted(cells, key=lambda cell: cell[1])
    )
    output.print_table([f"Start ({tz})", "Entity", "Resource", "Name", "Consumed", ""], rows)
