"""Reading and changing the buckets themselves."""

import json
import logging
from collections.abc import Callable
from typing import Final

from shardgate_core import shards, transitions, writes
from shardgate_core.codec import number, string
from shardgate_core.effects import Flow
from shardgate_core.errors import ConfigurationError, DamagedShard
from shardgate_core.keys import BucketKey, Item, Kind, item_key, partition
from shardgate_core.schema import FORMAT_VERSION
from shardgate_core.shards import Family
from shardgate_core.stamps import stamp_versions, without_digest
from shardgate_core.state import NO_DELTA, Amounts, BucketState, Rule
from shardgate_core.table import Table
from shardgate_core.units import to_json

from .._bucket.inspection import status_of
from .._model.settings import DEFAULT_WCU_PER_SECOND
from .._model.status import Status
from .._model.validation import from_nano, suggestion
from .._policy.chain import Chain
from .._policy.documents import Level, Scope
from .._policy.spec import BucketSpec, read_policy, spec_for
from . import audit, policies, shard_items
from .context import AdminContext, for_each

logger = logging.getLogger("shardgate")

_IDEMPOTENCY_DAYS: Final = 90


def status(context: AdminContext, key: BucketKey) -> Flow[Status]:
    chains = yield from policies.read_chains(context, [key])
    return (yield from _status(context, key, chains[key], {}))


def statuses(context: AdminContext, scope: Scope) -> Flow[list[Status]]:
    """A damaged bucket is left out, with a warning."""
    stored = yield from shard_items.read_all(context, scope)
    known: dict[BucketKey, Family] = {key: {} for key, _ in map(shard_items.place_of, stored.items)}
    for state in stored.states:
        known[state.key][state.shard] = state
    if scope.entity_id is not None and scope.resource is not None:
        known.setdefault(BucketKey(context.namespace, scope.entity_id, scope.resource), {})
    chains = yield from policies.read_chains(context, list(known))

    def status_if_sound(key: BucketKey) -> Flow[Status | None]:
        try:
            return (yield from _status(context, key, chains[key], known[key]))
        except DamagedShard as error:
            logger.warning("left a bucket out: %s", error)
            return None

    return [found for found in (yield from for_each(sorted(known), status_if_sound)) if found]


def _status(context: AdminContext, key: BucketKey, chain: Chain, known: Family) -> Flow[Status]:
    family = yield from shards.read_family(context.table(), key, known=known)
    now_ms = context.env.now_ms()
    return status_of(chain.links[0].spec, family, now_ms, disabled=chain.disabled is not None)


def change_now(
    context: AdminContext, action: str, scope: Scope, edit: Callable[[Level], Level]
) -> Flow[None]:
    """Edit a level, and restamp its buckets so that the next write to each sees the change."""
    version = (yield from policies.change_level(context, action, scope, edit)).version

    def restamp_one(state: BucketState | None) -> Flow[None]:
        table = context.table()
        while state is not None and (versions := stamp_versions(state.stamp))[scope.rank] < version:
            versions[scope.rank] = version
            stamp = without_digest(state.stamp, versions)
            write = writes.restamp(state, stamp, shards.new_write_id(table))
            state = (yield from shards.send(table, write)).state

    yield from for_each((yield from shard_items.read_all(context, scope)).states, restamp_one)


def reset(context: AdminContext, key: BucketKey) -> Flow[None]:
    """A damaged bucket is deleted instead, and starts again with one full shard."""
    scope = Scope(key.entity_id, key.resource)
    yield from change_now(context, "reset", scope, lambda x: x._replace(resets=x.resets + 1))
    items, states = yield from shard_items.read_all(context, scope)
    if len(states) == len(items) and (yield from _has_every_shard(context, key)):
        # This removes only those of a bucket that lost its shard 0, which would never expire.
        items = [item for item in items if shard_items.place_of(item)[1] != 0]
    yield from shard_items.delete(context, items)


def _has_every_shard(context: AdminContext, key: BucketKey) -> Flow[bool]:
    try:
        yield from shards.read_family(context.table(), key)
    except DamagedShard:
        return False
    return True


def top_up(
    context: AdminContext, key: BucketKey, amounts: Amounts, idempotency_key: str
) -> Flow[bool]:
    """Add tokens to shard 0, in one transaction with a record of the key. False if it was used."""
    table, scope = context.table(), Scope(key.entity_id, key.resource)
    added = {name: from_nano(amount) for name, amount in amounts.items()}
    receipt = _top_up_receipt(context, key, amounts, idempotency_key)
    while not (
        earlier := (yield from table.get([item_key(receipt["PK"]["S"], receipt["SK"]["S"])]))
    ):
        found = yield from read_policy(table, key)
        document, actions = found[scope.subject], [audit.put_new(receipt)]
        if not (level := document.level(scope.level_key)).topped_up:
            flagged = level._replace(topped_up=True)
            found[scope.subject] = policies.with_level(document, scope.level_key, flagged)
            actions.append(policies.put(context, document, found[scope.subject]))
        spec = spec_for(key, found)
        stored = yield from shards.read_one(table, key, 0)
        _check_limited(key, amounts, spec.sizing_as_stored(stored).rules_at(table.env.now_ms()))
        root = yield from stored_root(table, spec_for(key, found | {scope.subject: document}))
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
        "amounts": string(
            json.dumps({name: to_json(n) for name, n in amounts.items()}, sort_keys=True)
        ),
        "ttl": number(context.env.now_ms() // 1000 + _IDEMPOTENCY_DAYS * 86_400),
    }


def stored_root(table: Table, spec: BucketSpec) -> Flow[BucketState]:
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
