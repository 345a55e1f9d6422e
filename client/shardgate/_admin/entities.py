"""The hierarchy of entities.

A change of parent commits only if every new ancestor is still as it was read, so two changes that
race cannot close a loop between them.
"""

from dataclasses import asdict, dataclass

from shardgate_core.effects import Flow
from shardgate_core.errors import ConfigurationError
from shardgate_core.keys import POLICY_SORT_KEY, Kind, partition
from shardgate_core.schema import BY_ENTITY_INDEX

from .._policy import documents
from .._policy.documents import EVERY_RESOURCE, MAX_DEPTH, Document, Level, Scope, Subject
from . import audit, buckets, policies
from .context import AdminContext, for_each


@dataclass(frozen=True)
class Entity:
    entity_id: str
    parent_id: str | None = None
    cascade: bool = False  # whether its requests debit its parent too


def entity_of(document: Document) -> Entity | None:
    if not document.is_entity:
        return None
    return Entity(document.subject.name, document.parent_id, document.cascade)


def get(context: AdminContext, entity_id: str) -> Flow[Entity | None]:
    return entity_of((yield from context.document(Subject("entity", entity_id))))


def list_all(context: AdminContext) -> Flow[list[Entity]]:
    return [
        e for document in (yield from policies.all_documents(context)) if (e := entity_of(document))
    ]


def children(context: AdminContext, parent_id: str) -> Flow[list[Entity]]:
    index_key = partition(context.namespace, Kind.ENTITY, parent_id)
    keys = yield from context.index_keys(BY_ENTITY_INDEX, [index_key], ("=", POLICY_SORT_KEY))
    found = [entity_of(documents.decode(item)) for item in (yield from context.get(keys))]
    current = [entity for entity in found if entity and entity.parent_id == parent_id]
    return sorted(current, key=lambda entity: entity.entity_id)


def create(context: AdminContext, entity: Entity) -> Flow[Entity]:
    table = context.table()
    while True:
        document = yield from context.document(Subject("entity", entity.entity_id))
        existing = entity_of(document)
        if existing == entity:
            return entity
        if existing:
            raise ConfigurationError(
                f"entity {entity.entity_id!r} already exists, with parent {existing.parent_id!r} "
                f"and cascade={existing.cascade}: use move_entity() to change those"
            )
        change, actions = yield from _placement(context, "create_entity", document, entity, 1)
        if (yield from audit.commit(context, table, change, actions)):
            return entity


def move(
    context: AdminContext, entity_id: str, parent_id: str | None, cascade: bool | None
) -> Flow[Entity]:
    height = yield from _height(context, entity_id)
    table = context.table()
    while True:
        document = yield from _existing(context, entity_id, "entity")
        entity = Entity(entity_id, parent_id, document.cascade if cascade is None else cascade)
        if entity == entity_of(document):
            return entity
        change, actions = yield from _placement(context, "move_entity", document, entity, height)
        if (yield from audit.commit(context, table, change, actions)):
            return entity


def delete(context: AdminContext, entity_id: str) -> Flow[None]:
    """Safe to repeat, which finishes a deletion that was cut short."""
    if found := (yield from children(context, entity_id)):
        raise ConfigurationError(
            f"entity {entity_id!r} has {len(found)} children, such as {found[0].entity_id!r}: "
            "move or delete them first"
        )
    table = context.table()
    while True:
        document = yield from context.document(Subject("entity", entity_id))
        emptied = Document(
            document.subject, deletions=document.deletions + 1, levels=document.levels
        )
        for key in sorted({EVERY_RESOURCE, *document.levels}):
            emptied = policies.with_level(emptied, key, Level(resets=document.level(key).resets))
        entity = entity_of(document)
        levels = {key: policies.describe(level) for key, level in document.levels.items()}
        before = {**(asdict(entity) if entity else {}), "levels": levels}
        change = audit.Audited("delete_entity", Scope(entity_id), before, None)
        if (
            yield from audit.commit(
                context, table, change, [policies.put(context, document, emptied)]
            )
        ):
            break
    yield from buckets.delete_all(context, entity_id)


def _existing(context: AdminContext, entity_id: str, role: str) -> Flow[Document]:
    document = yield from context.document(Subject("entity", entity_id))
    if not document.is_entity:
        raise ConfigurationError(f"unknown {role} {entity_id!r}: create that entity first")
    return document


def _height(context: AdminContext, entity_id: str) -> Flow[int]:
    height, generation = 0, [entity_id]
    while generation and height <= MAX_DEPTH:
        families = yield from for_each(generation, lambda parent_id: children(context, parent_id))
        height, generation = (
            height + 1,
            [child.entity_id for family in families for child in family],
        )
    return height


def _placement(
    context: AdminContext, action: str, document: Document, entity: Entity, height: int
) -> Flow[tuple[audit.Audited, list[audit.Action]]]:
    placed = document._replace(is_entity=True, parent_id=entity.parent_id, cascade=entity.cascade)
    actions = [policies.put(context, document, placed)]
    ancestor_id = entity.parent_id
    while ancestor_id is not None and len(actions) <= MAX_DEPTH:
        if ancestor_id == entity.entity_id:
            raise ConfigurationError(
                f"{entity.entity_id!r} cannot be its own ancestor: that is a cycle"
            )
        ancestor = yield from _existing(context, ancestor_id, "parent")
        key = ancestor.subject.item_key(context.namespace)
        actions.append(("ConditionCheck", {"Key": key, **policies.unchanged(ancestor)}))
        ancestor_id = ancestor.parent_id
    if len(actions) - 1 + height > MAX_DEPTH:
        raise ConfigurationError(
            f"under {entity.parent_id!r}, the hierarchy would be more than {MAX_DEPTH} deep"
        )
    before = entity_of(document)
    change = audit.Audited(
        action, Scope(entity.entity_id), before and asdict(before), asdict(entity)
    )
    return change, actions
