"""The audit trail. Each entry is written in one transaction with the change that it describes."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, NamedTuple

from shardgate_core.codec import number, string
from shardgate_core.effects import Flow, run_all
from shardgate_core.keys import Item, Kind, item_key, partition, spread
from shardgate_core.replies import Outcome
from shardgate_core.schema import FORMAT_VERSION
from shardgate_core.table import Table

from .._policy.documents import Scope
from .context import AdminContext

Action = tuple[str, Item]


@dataclass(frozen=True)
class AuditEntry:
    at: datetime
    actor: str
    action: str  # the name of the `Admin` method
    entity_id: str | None
    resource: str | None
    before: Any  # as JSON values
    after: Any


class Audited(NamedTuple):
    action: str
    scope: Scope
    before: Any
    after: Any


def put_new(item: Item) -> Action:
    return "Put", {"Item": item, "ConditionExpression": "attribute_not_exists(PK)"}


def commit(
    context: AdminContext, table: Table, change: Audited, actions: Sequence[Action]
) -> Flow[bool]:
    """Apply `actions` with their audit entry. False if one of their conditions failed."""
    entry_id, now_ms = context.env.new_id(), context.env.now_ms()
    fields = {"actor": context.actor, "action": change.action, **change.scope._asdict()}
    fields |= {"before": change.before, "after": change.after}
    key = item_key(
        partition(context.namespace, Kind.AUDIT, spread(entry_id)),
        f"{_time_key(now_ms)}#{next(context.changes):09d}#{entry_id}",
    )
    entry = {**key, "v": number(FORMAT_VERSION), "entry": string(json.dumps(fields))}
    reply = yield from table.transact([put_new(entry), *actions])
    if reply.outcome is Outcome.OK:
        return True
    if (yield from table.get([key])):
        return True  # an attempt whose reply was lost
    yield from table.back_off()
    return False


def list_entries(
    context: AdminContext, scope: Scope, since_ms: int, limit: int | None
) -> Flow[list[AuditEntry]]:
    def matching(items: list[Item]) -> list[tuple[str, AuditEntry]]:
        return [
            (item["SK"]["S"], entry)
            for item in items
            if scope.entity_id in (None, (entry := _decode(item)).entity_id)
            and scope.resource in (None, entry.resource)
        ]

    def enough(items: list[Item]) -> bool:
        return limit is not None and len(matching(items)) >= limit

    sort = (">=", _time_key(since_ms))
    keys = context.spread_keys(Kind.AUDIT)
    pages = yield from run_all(
        [context.query(key, sort=sort, newest_first=True, enough=enough) for key in keys]
    )
    found = sorted((pair for page in pages for pair in matching(page)), key=lambda pair: pair[0])
    return [entry for _, entry in reversed(found)][:limit]


def _time_key(time_ms: int) -> str:
    return f"{max(0, time_ms):015d}"


def _decode(item: Item) -> AuditEntry:
    at = datetime.fromtimestamp(int(item["SK"]["S"].partition("#")[0]) / 1000, UTC)
    return AuditEntry(at, **json.loads(item["entry"]["S"]))
