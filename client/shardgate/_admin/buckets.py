"""Finding, reading and changing the buckets themselves."""

import json
from collections.abc import Callable
from typing import Final

from shardgate_core import codec, shards, transitions, usage, writes
from shardgate_core.codec import number, string
from shardgate_core.effects import Flow
from shardgate_core.errors import ConfigurationError
from shardgate_core.keys import (
    BUCKET_SORT_KEY,
    BucketKey,
    Item,
    Kind,
    item_key,
    parse_bucket_key,
    partition,
)
from shardgate_core.schema import BY_ENTITY_INDEX, BY_RESOURCE_INDEX, FORMAT_VERSION
from shardgate_core.state import (
    NO_DELTA,
    Amounts,
    BucketState,
    Rule,
    make_stamp,
    stamp_versions,
)
from shardgate_core.table import Table

from .._bucket.inspection import status_of
from .._model.settings import DEFAULT_WCU_PER_SECOND
from .._model.status import Status
from .._model.validation import from_milli, suggestion
from .._policy.documents import Level, Scope, read_documents
from .._policy.spec import BucketSpec, spec_for, subjects_of
from . import audit, policies
from .context import AdminContext, for_each

_IDEMPOTENCY_DAYS: Final = 90


def find(context: AdminContext, scope: Scope) -> Flow[dict[BucketKey, set[int]]]:
    """The stored shards of an entity (GSI3) or a resource (GSI2). An index may lag a moment."""
    if scope.entity_id is not None:
        index, index_keys = (
            BY_ENTITY_INDEX,
            [partition(context.namespace, Kind.ENTITY, scope.entity_id)],
        )
    else:
        index, index_keys = (
            BY_RESOURCE_INDEX,
            context.spread_keys(Kind.RESOURCE, scope.resource or ""),
        )
    found: dict[BucketKey, set[int]] = {}
    if scope.entity_id is not None and scope.resource is not None:
        found[BucketKey(context.namespace, scope.entity_id, scope.resource)] = {0}
    for item in (yield from context.index_keys(index, index_keys, ("=", BUCKET_SORT_KEY))):
        key, shard = parse_bucket_key(item["PK"]["S"])
        if scope.resource in (None, key.resource):
            found.setdefault(key, {0}).add(shard)
    return found


def read_all(context: AdminContext, scope: Scope) -> Flow[list[BucketState]]:
    """Every stored shard in `scope`, including those of a known bucket that the index lacks yet."""

    def read(wanted: dict[BucketKey, set[int]]) -> Flow[list[BucketState]]:
        keys = [key.item_key(shard) for key, numbers in wanted.items() for shard in numbers]
        return [codec.decode(item) for item in (yield from context.get(keys))]

    indexed = yield from find(context, scope)
    states = yield from read(indexed)
    rest = {s.key: set(range(s.shard_count)) - indexed[s.key] for s in states if s.shard == 0}
    return states + (yield from read(rest))


def statuses(context: AdminContext, scope: Scope) -> Flow[list[Status]]:
    stored: dict[BucketKey, dict[int, BucketState]] = {}
    for state in (yield from read_all(context, scope)):
        stored.setdefault(state.key, {})[state.shard] = state
    if scope.entity_id is not None and scope.resource is not None:
        stored.setdefault(BucketKey(context.namespace, scope.entity_id, scope.resource), {})

    chains = yield from policies.read_chains(context, list(stored))

    def status(key: BucketKey) -> Flow[Status]:
        chain = chains[key]
        family = yield from shards.read_family(context.table(), key, known=stored[key])
        now_ms = context.env.now_ms()
        return status_of(chain.links[0].spec, family, now_ms, disabled=chain.disabled is not None)

    return (yield from for_each(sorted(stored), status))


def change_now(
    context: AdminContext, action: str, scope: Scope, edit: Callable[[Level], Level]
) -> Flow[None]:
    """Edit a level, and restamp its buckets so that the next write to each sees the change."""
    version = (yield from policies.change_level(context, action, scope, edit)).version

    def restamp_one(state: BucketState | None) -> Flow[None]:
        table = context.table()
        while state is not None and (versions := stamp_versions(state.stamp))[scope.rank] < version:
            versions[scope.rank] = version
            write = writes.restamp(state, make_stamp(versions), shards.new_write_id(table))
            state = (yield from shards.send(table, write)).state

    yield from for_each((yield from read_all(context, scope)), restamp_one)


def delete_all(context: AdminContext, entity_id: str) -> Flow[None]:
    """Shard 0 goes first: without it, no other shard can be created again from its record."""
    retention_days = yield from read_retention_days(context)

    def delete(state: BucketState) -> Flow[None]:
        table = context.table()
        item = (yield from table.request("DeleteItem", writes.delete(state))).body.get("Attributes")
        # The aggregator writes the same snapshot, but usage must not dip until it does.
        if item and (snapshot := usage.snapshot(codec.decode(item), None, retention_days)):
            yield from table.request("PutItem", {"Item": snapshot})

    states = yield from read_all(context, Scope(entity_id))
    yield from for_each([state for state in states if state.shard == 0], delete)
    yield from for_each([state for state in states if state.shard != 0], delete)


def read_retention_days(context: AdminContext) -> Flow[int]:
    items = yield from context.get([usage.retention_key(context.namespace)])
    return int(items[0]["days"]["N"]) if items else usage.DEFAULT_RETENTION_DAYS


def grow(context: AdminContext, key: BucketKey, count: int) -> Flow[None]:
    table = context.table()
    spec = spec_for(key, (yield from read_documents(table, context.namespace, subjects_of(key))))
    while (root := (yield from _root(table, spec))).shard_count < count:
        write = writes.rewrite(
            root, transitions.split(root, table.env.now_ms()), NO_DELTA, shards.new_write_id(table)
        )
        counts = {"shard_count": root.shard_count}, {"shard_count": 2 * root.shard_count}
        change = audit.Audited("grow_shards", Scope(key.entity_id, key.resource), *counts)
        yield from audit.commit(context, table, change, [("Update", write.params)])
    yield from shards.create_missing(context.table(), key)


def top_up(
    context: AdminContext, key: BucketKey, amounts: Amounts, idempotency_key: str
) -> Flow[bool]:
    """Add tokens to shard 0, in one transaction with a record of the key. False if it was used."""
    table, scope = context.table(), Scope(key.entity_id, key.resource)
    added = {name: from_milli(amount) for name, amount in amounts.items()}
    receipt = _top_up_receipt(context, key, amounts, idempotency_key)
    while not (
        earlier := (yield from table.get([item_key(receipt["PK"]["S"], receipt["SK"]["S"])]))
    ):
        found = yield from read_documents(table, context.namespace, subjects_of(key))
        document, actions = found[scope.subject], [audit.put_new(receipt)]
        if not (level := document.level(scope.level_key)).topped_up:
            flagged = level._replace(topped_up=True)
            found[scope.subject] = policies.with_level(document, scope.level_key, flagged)
            actions.append(policies.put(context, document, found[scope.subject]))
        spec = spec_for(key, found)
        stored = yield from shards.read_one(table, key, 0)
        _check_limited(key, amounts, spec.sizing_as_stored(stored).rules_at(table.env.now_ms()))
        root = yield from _root(table, spec_for(key, found | {scope.subject: document}))
        if spec.is_older_than(root):
            continue
        current = transitions.advance(root, spec.sizing_as_stored(root), table.env.now_ms())
        after = transitions.top_up(current, amounts)
        write = writes.rewrite(root, after, NO_DELTA, shards.new_write_id(table))
        change = audit.Audited("top_up", scope, None, {"added": added})
        if (yield from audit.commit(context, table, change, [*actions, ("Update", write.params)])):
            return True
    if earlier[0]["amounts"] != receipt["amounts"]:
        raise ConfigurationError(f"idempotency key {idempotency_key!r} was used with other amounts")
    return False


def _check_limited(key: BucketKey, amounts: Amounts, rules: tuple[Rule, ...]) -> None:
    names = {rule.name for rule in rules}
    for name in amounts.keys() - names:
        raise ConfigurationError(
            f"{key.entity_id!r} has no limit named {name!r} on {key.resource!r} to top up."
            + suggestion(name, names)
        )


def _top_up_receipt(
    context: AdminContext, key: BucketKey, amounts: Amounts, receipt_id: str
) -> Item:
    return {
        **item_key(
            partition(context.namespace, Kind.TOP_UP, key.entity_id, key.resource), receipt_id
        ),
        "v": number(FORMAT_VERSION),
        "amounts": string(json.dumps(amounts, sort_keys=True)),
        "ttl": number(context.env.now_ms() // 1000 + _IDEMPOTENCY_DAYS * 86_400),
    }


def _root(table: Table, spec: BucketSpec) -> Flow[BucketState]:
    """Shard 0, stored and ready for a new generation."""
    root = yield from shards.read_one(table, spec.key, 0)
    while root is None:
        now_ms = table.env.now_ms()
        unused = transitions.first_shard(
            spec.key, spec.policy.sizing, now_ms, DEFAULT_WCU_PER_SECOND
        )
        root = (yield from shards.store(table, unused, unused)).state
    yield from shards.create_child(table, root)
    return root
