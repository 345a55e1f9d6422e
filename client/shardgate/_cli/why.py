"""`why`: all that bears on one entity's refusals, on one screen."""

from dataclasses import dataclass
from datetime import datetime
from typing import Annotated, Final

import typer
from rich.text import Text

from .. import ALL_RESOURCES, Admin, AuditEntry, ExplainedLimit, LimitStatus, RefusalRow
from . import history, output, refusals
from .limits import source_of
from .options import EntityId, Moment, moment, options_of

_MOST_RESOURCES: Final = 5
_MOST_ROWS: Final = 5
_CHANGES_SEARCHED: Final = 10_000


@dataclass(frozen=True)
class Balance:
    entity_id: str
    resource: str
    name: str
    limit: str
    source: str
    balance: float | None  # None under a bypass
    refuses: bool  # it is too low for any request now
    refused: int  # of the entity's requests, lately
    shadow: bool
    reset_after_seconds: float


@dataclass(frozen=True)
class Answer:
    entity_id: str
    seen: bool
    plan: str | None
    disabled: list[str]  # resources
    balances: list[Balance]
    refusals: list[RefusalRow]
    changes: list[AuditEntry]
    other_resources: list[str]  # that were left out


def why(
    context: typer.Context,
    entity_id: EntityId,
    resource: Annotated[str | None, typer.Argument(help="By default, those in use.")] = None,
    since: Moment = "24h",
) -> None:
    """Show why an entity is refused: each level's balance, its refusals, and recent changes."""
    options = options_of(context)
    answer = _find(options.admin, entity_id, resource, moment("--since", since))
    if options.as_json:
        output.print_json(answer)
    else:
        _print(answer)


def _find(admin: Admin, entity_id: str, resource: str | None, since: datetime | None) -> Answer:
    every_refusal, buckets = admin.refusals(entity_id, since=since), admin.list_buckets(entity_id)
    refused = [row for row in every_refusal if resource in (None, ALL_RESOURCES, row.resource)]
    in_use = [row.resource for row in refused if row.resource] + [b.resource for b in buckets]
    resources = [resource] if resource else list(dict.fromkeys(in_use)) or [ALL_RESOURCES]
    explained = {each: admin.explain(entity_id, each) for each in resources[:_MOST_RESOURCES]}
    limits = {
        (x.entity_id, x.resource, x.limit.name): x for e in explained.values() for x in e.limits
    }
    statuses = {
        bucket: admin.status(*bucket).limits for bucket in dict.fromkeys(key[:2] for key in limits)
    }
    line, plan = _line_of(admin, entity_id), admin.plan_of(entity_id)
    plans = {plan, *(limit.plan for limit in limits.values())} - {None}
    changes = [
        entry
        for entry in admin.audit(limit=_CHANGES_SEARCHED)
        if entry.entity_id in (None, *line)
        and entry.resource in (None, ALL_RESOURCES, *explained)
        and (entry.action not in ("set_plan", "delete_plan") or _plan_in(entry) in plans)
    ]
    is_seen = bool(every_refusal or buckets or plan) or any(
        ask(entity_id) for ask in (admin.get_entity, admin.list_limits, admin.usage)
    )
    return Answer(
        entity_id,
        is_seen,
        plan,
        [each for each, explanation in explained.items() if explanation.disabled],
        [_balance(x, statuses[key[:2]].get(key[2]), refused) for key, x in limits.items()],
        refused,
        changes[:_MOST_ROWS],
        resources[_MOST_RESOURCES:],
    )


def _line_of(admin: Admin, entity_id: str) -> list[str]:
    """With the ancestors that it does not cascade to, as their kill switch reaches it."""
    line = [entity_id]
    while (entity := admin.get_entity(line[-1])) and entity.parent_id not in (None, *line):
        line.append(entity.parent_id or "")
    return line


def _plan_in(entry: AuditEntry) -> object:
    return (entry.after or entry.before).get("plan")


def _balance(found: ExplainedLimit, status: LimitStatus | None, rows: list[RefusalRow]) -> Balance:
    limit = found.limit
    refused = sum(
        row.count
        for row in rows
        if (row.limited_entity_id, row.limit_name) == (found.entity_id, limit.name)
        and found.resource in (ALL_RESOURCES, row.resource)
        and row.shadow == limit.shadow
    )
    return Balance(
        found.entity_id,
        found.resource,
        limit.name,
        str(limit),
        source_of(found),
        None if status is None else status.balance,
        status is not None and status.can_refuse and _is_empty(status),
        refused,
        limit.shadow,
        status.reset_after_seconds if status else 0,
    )


def _is_empty(status: LimitStatus) -> bool:
    """A spent rate always holds some fraction of a token."""
    is_rate_of_whole_tokens = status.period_seconds is not None and status.capacity >= 1
    return status.balance < 1 if is_rate_of_whole_tokens else status.balance <= 0


def _print(answer: Answer) -> None:
    output.say_all(_verdicts(answer))
    if answer.balances:
        output.say("")
        headings = ["", "Entity", "Resource", "Name", "Limit", "From", "Balance"]
        output.print_table(headings, map(_balance_cells, answer.balances))
    if answer.other_resources:
        output.note(f"Name a resource to see others, such as {answer.other_resources[0]!r}.")
    output.say("")
    output.say("Recent refusals", "bold")
    refusals.print_rows(answer.refusals, _MOST_ROWS)
    output.say("")
    output.say("Latest changes", "bold")
    output.print_table(history.AUDIT_HEADINGS, map(history.audit_cells, answer.changes))


def _verdicts(answer: Answer) -> list[tuple[str, str]]:
    who, lines = repr(answer.entity_id), []
    if not answer.seen:
        lines.append((f"Never seen {who}: check the id, the namespace and the table.", "yellow"))
    if answer.plan is not None:
        lines.append((f"{who} is on plan {answer.plan!r}.", ""))
    for resource in answer.disabled:
        where = "" if resource == ALL_RESOURCES else f" on {resource!r}"
        lines.append((f"A kill switch refuses {who}{where}: see `shardgate limits list`.", "red"))
    for x in answer.balances:
        limit = f"{x.name!r} of {x.entity_id!r} on {x.resource!r}"
        if x.refuses:
            full = f", and is full in {output.duration(x.reset_after_seconds)}"
            lines.append(
                (f"Refused now: {limit} is empty{full * (x.reset_after_seconds > 0)}.", "red")
            )
        elif x.refused and not x.shadow:
            times = output.count(x.refused, "time")
            lines.append((f"Refused lately: {limit} had too little, {times}.", "yellow"))
    if answer.seen and not any(style for _, style in lines):
        lines.append((f"No stored limit is refusing {who}.", "green"))
    return lines


def _balance_cells(x: Balance) -> output.Row:
    mark = Text("")
    if x.refuses or (x.refused and not x.shadow):
        mark = Text("refuses", "bold red") if x.refuses else Text("refused", "yellow")
    balance = "bypassed" if x.balance is None else x.balance
    return mark, x.entity_id, x.resource, x.name, x.limit, x.source, balance
