"""`refusals`: who was refused, and by which limit."""

from collections.abc import Sequence
from typing import Annotated, Final

import typer

from .. import RefusalRow
from . import output
from .options import Moment, OnlyEntity, OnlyResource, moment, options_of

HEADINGS: Final = ["Entity", "Resource", "Limit", "Of", "Refused", "First (UTC)", "Last (UTC)"]
SHADOW_TITLE: Final = "Admitted, though a shadow limit would have refused them:"
LAG_NOTE: Final = "Limiters record refusals once a minute, so the latest may not show yet."


def refusals(
    context: typer.Context,
    entity: OnlyEntity = None,
    resource: OnlyResource = None,
    since: Moment = "24h",
    limit: Annotated[int, typer.Option(min=1, help="The most to show of each kind.")] = 50,
) -> None:
    """Rank entities by how often they were refused, and by which limit. A week is kept."""
    options = options_of(context)
    found = options.admin.refusals(entity, resource, moment("--since", since))
    real, shadow = apart(found)
    if options.as_json:
        output.print_json([*real[:limit], *shadow[:limit]])
    else:
        print_rows(found, limit)
    if max(len(real), len(shadow)) > limit:
        output.note("There are more: raise --limit.")


def apart(rows: Sequence[RefusalRow]) -> tuple[list[RefusalRow], list[RefusalRow]]:
    """The real refusals, and the shadow ones."""
    return [row for row in rows if not row.shadow], [row for row in rows if row.shadow]


def print_rows(rows: Sequence[RefusalRow], most: int) -> None:
    real, shadow = apart(rows)
    if real:
        output.print_table(HEADINGS, map(cells, real[:most]))
    else:
        output.note(f"No refusals are recorded. {LAG_NOTE}")
    if shadow:
        output.say("")
        output.say(SHADOW_TITLE, "bold")
        output.print_table(HEADINGS, map(cells, shadow[:most]))


def cells(row: RefusalRow) -> output.Row:
    return (
        output.OTHERS if row.entity_id is None else row.entity_id,
        row.resource,
        row.limit_name,
        row.limited_entity_id,
        row.count,
        *(f"{at:%m-%d %H:%M}" for at in (row.first, row.last)),
    )
