"""How many of a bucket's slots are in use."""

from dataclasses import replace

from shardgate_core.effects import Flow, run_all
from shardgate_core.table import Table

from .._model.status import Status
from .._policy.spec import BucketSpec
from . import items
from .holding import status_of
from .items import SlotKey


def with_slots(table: Table, spec: BucketSpec, status: Status) -> Flow[Status]:
    caps = {SlotKey(spec.key, limit.name): limit for limit in spec.policy.caps}
    found = yield from run_all([items.read(table, key) for key in caps])
    statuses = (
        status_of(key, caps[key], items.count(holders, live_at_ms=table.env.now_ms()))
        for key, holders in zip(caps, found, strict=True)
    )
    return replace(status, statuses=(*status.statuses, *statuses))
