"""Changing a level's limits, without giving any bucket more than it can hold.

Limits merge by name, so what counts is the names of all the levels that meet in a bucket. The
catalog lags, and lists every entity. So each resource's names are also kept in one small partition,
which tells a change to an entity which resources to read.
"""

import json
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Final

from shardgate_core.codec import number, string
from shardgate_core.effects import Flow
from shardgate_core.errors import ConfigurationError
from shardgate_core.keys import ALL_RESOURCES, Kind, escape, item_key, partition, unescape
from shardgate_core.schema import FORMAT_VERSION

from .._model.limit import MAX_LIMITS_PER_BUCKET, Limit
from .._policy import documents
from .._policy.documents import SYSTEM, Document, Level, Scope, Subject, scopes_of
from . import policies
from .audit import Action
from .context import AdminContext

Edit = Callable[[dict[str, Limit]], Iterable[Limit]]
Names = Mapping[Scope, Collection[str]]

_TURN_SORT_KEY: Final = "#TURN"


def setting(limits: Iterable[Limit], *, merge: bool) -> Edit:
    given = {limit.name: limit for limit in limits}
    return lambda stored: (stored | given if merge else given).values()


def deleting(names: Collection[str] | None) -> Edit:
    """None stands for every name."""
    return lambda stored: [] if names is None else [stored[n] for n in stored if n not in names]


def change(
    context: AdminContext, action: str, scope: Scope, edit: Edit, *, is_planned: bool = False
) -> Flow[None]:
    """`is_planned` says that this is one step to a whole that has been checked already."""

    def edit_level(level: Level) -> Level:
        limits = edit({limit.name: limit for limit in level.limits})
        return level._replace(limits=tuple(sorted(limits, key=lambda limit: limit.name)))

    def along_with(before: Document, after: Document) -> Flow[list[Action]]:
        actions = _record_names(context, after) if scope.subject.kind == "resource" else []
        # A plan cannot know what a rival has merged into this very level.
        if not is_planned or len(after.level(scope.level_key).limits) > MAX_LIMITS_PER_BUCKET:
            actions += yield from _check_room(context, scope, before, after)
        return actions

    yield from policies.change_level(context, action, scope, edit_level, along_with)


def crowded_buckets(names: Names) -> Iterator[tuple[Scope, ...]]:
    """The levels that meet in a bucket and are too many, once for each way that they combine."""
    resources = {
        frozenset(level): scope.resource
        for scope, level in names.items()
        if scope.entity_id is None and scope.resource not in (None, ALL_RESOURCES)
    }
    entities = {
        frozenset(level): scope.entity_id
        for scope, level in names.items()
        if scope.entity_id is not None and scope.resource is None
    }
    pairs = [(e, r) for e in [None, *entities.values()] for r in [None, *resources.values()]]
    for entity_id, resource in [*pairs, *names]:
        scopes = scopes_of(entity_id or "", resource or "")
        if resource == ALL_RESOURCES:
            scopes = scopes[1::2]
        if len(_merged(names, scopes)) > MAX_LIMITS_PER_BUCKET:
            yield scopes


def crowding_message(names: Names, scopes: Iterable[Scope]) -> str:
    levels = "; ".join(
        f"{_level_name(scope)}: {', '.join(sorted(names[scope]))}"
        for scope in scopes
        if names.get(scope)
    )
    return (
        f"at most {MAX_LIMITS_PER_BUCKET} limits apply to one bucket, but over all its levels "
        f"these would ({levels})"
    )


def _check_room(
    context: AdminContext, scope: Scope, before: Document, after: Document
) -> Flow[list[Action]]:
    """Refuse to make a crowded bucket, or to crowd one further. Mending one is always allowed."""
    old, new = _names_in([before]), _names_in([after])
    if new[scope] <= old.get(scope, set()):
        return []
    if scope.entity_id is None:
        actions = [(yield from _take_turn(context))]
        others = yield from _meeting_shared_level(context, scope)
    else:
        actions = []
        others = yield from _meeting_entity_level(context, scope, new)
    names = {
        other: level
        for other, level in (_names_in(others) | new).items()
        if _can_meet(scope, other)
    }
    names_before = names | {scope: old.get(scope, set())}
    for scopes in crowded_buckets(names):
        if len(_merged(names, scopes)) > len(_merged(names_before, scopes)):
            raise ConfigurationError(crowding_message(names, scopes))
    return actions


def _take_turn(context: AdminContext) -> Flow[Action]:
    """A write that fails if another name is added to the defaults or a resource from now on."""
    key = item_key(_names_partition(context), _TURN_SORT_KEY)
    items = yield from context.get([key])
    revision = int(items[0]["rev"]["N"]) if items else 0
    item = {**key, "v": number(FORMAT_VERSION), "rev": number(revision + 1)}
    return "Put", {"Item": item, **policies.at_revision(revision)}


def _meeting_shared_level(context: AdminContext, scope: Scope) -> Flow[list[Document]]:
    """Any entity may meet it, so this reads all policy."""
    recorded = (yield from _recorded_names(context)) if scope == Scope() else {}
    subjects = [SYSTEM, *(Subject("resource", resource) for resource in recorded)]
    listed = yield from policies.all_documents(context)
    unlisted = set(subjects) - {document.subject for document in listed}
    return listed + (yield from _read(context, unlisted))


def _meeting_entity_level(context: AdminContext, scope: Scope, own: Names) -> Flow[list[Document]]:
    if scope.resource is not None:
        return (yield from _read(context, {SYSTEM, Scope(None, scope.resource).subject}))
    found = yield from _read(context, {SYSTEM, *(Scope(None, s.resource).subject for s in own)})
    everywhere = _merged({**_names_in(found), **own}, [Scope(), scope])
    suspects = {
        Subject("resource", resource)
        for resource, names in (yield from _recorded_names(context)).items()
        if len(everywhere.union(names)) > MAX_LIMITS_PER_BUCKET
    }
    # A release that keeps no record may have changed them since.
    return found + (yield from _read(context, suspects))


def _read(context: AdminContext, subjects: set[Subject]) -> Flow[list[Document]]:
    keys = [subject.item_key(context.namespace) for subject in sorted(subjects)]
    return [documents.decode(item) for item in (yield from context.get(keys))]


def _record_names(context: AdminContext, document: Document) -> list[Action]:
    resource = document.subject.name
    key = item_key(_names_partition(context), escape(resource))
    names = [limit.name for limit in document.level(resource).limits]
    if not names:
        return [("Delete", {"Key": key})]
    item = {**key, "v": number(FORMAT_VERSION), "names": string(json.dumps(names))}
    return [("Put", {"Item": item})]


def _recorded_names(context: AdminContext) -> Flow[dict[str, list[str]]]:
    return {
        unescape(item["SK"]["S"]): json.loads(item["names"]["S"])
        for item in (yield from context.query(_names_partition(context)))
        if "names" in item
    }


def _names_partition(context: AdminContext) -> str:
    return partition(context.namespace, Kind.CATALOG, "names")


def _names_in(found: Iterable[Document]) -> dict[Scope, set[str]]:
    return {
        scope: {limit.name for limit in level.limits}
        for document in found
        for scope, level in policies.levels_of(document).items()
    }


def _can_meet(one: Scope, other: Scope) -> bool:
    return all(a is None or b is None or a == b for a, b in zip(one, other, strict=True))


def _merged(names: Names, scopes: Iterable[Scope]) -> set[str]:
    return {name for scope in scopes for name in names.get(scope, ())}


def _level_name(scope: Scope) -> str:
    parts = zip(("entity", "resource"), scope, strict=True)
    return " on ".join(f"{kind} {name!r}" for kind, name in parts if name) or "the defaults"
