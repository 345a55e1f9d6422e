"""Policy as it is stored: one item for the system, one per resource and one per entity.

An entity's item holds its place in the hierarchy and all of its levels, so that a client reads one
item for each entity that it meets. Nothing here is ever deleted: an emptied level keeps its
version, so that versions only rise.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Any, Final, Literal, NamedTuple

from shardgate_core.codec import number, string
from shardgate_core.effects import Flow
from shardgate_core.errors import ConfigurationError
from shardgate_core.keys import (
    ALL_RESOURCES,
    POLICY_SORT_KEY,
    Item,
    Kind,
    item_key,
    parse_partition,
    partition,
    spread,
)
from shardgate_core.schema import FORMAT_VERSION
from shardgate_core.table import Table

from .._model.limit import Limit, limit_from_json, limit_to_json

# The key, within a document, of the level that applies to each resource separately.
EVERY_RESOURCE: Final = ""
MAX_DEPTH: Final = 8
_MAX_DOCUMENT_BYTES: Final = 150_000


class Subject(NamedTuple):
    """Whose document it is."""

    kind: Literal["system", "resource", "entity"]
    name: str = ""

    def item_key(self, namespace: str) -> Item:
        return item_key(partition(namespace, Kind.POLICY, *self), POLICY_SORT_KEY)


SYSTEM: Final = Subject("system")


class Level(NamedTuple):
    version: int = 0
    limits: tuple[Limit, ...] = ()
    changed_ms: int = 0  # when its limits last changed
    disabled: bool = False
    bypass: bool = False
    resets: int = 0
    topped_up: bool = False  # so a balance may be above its capacity


class Document(NamedTuple):
    subject: Subject
    revision: int = 0
    levels: Mapping[str, Level] = {}
    is_entity: bool = False  # created, and not deleted since; limits need no such step
    parent_id: str | None = None
    cascade: bool = False
    deletions: int = 0

    def level(self, key: str) -> Level:
        return self.levels.get(key, _EMPTY_LEVEL)


_EMPTY_LEVEL: Final = Level()
Documents = Mapping[Subject, Document]


class Scope(NamedTuple):
    """One level: the system, a resource, an entity, or an entity on a resource."""

    entity_id: str | None = None
    resource: str | None = None

    @property
    def subject(self) -> Subject:
        if self.entity_id is not None:
            return Subject("entity", self.entity_id)
        if self.resource is None or self.resource == ALL_RESOURCES:
            return SYSTEM
        return Subject("resource", self.resource)

    @property
    def level_key(self) -> str:
        return self.resource or EVERY_RESOURCE

    @property
    def rank(self) -> int:
        """Its place in `scopes_of`, and so in a stamp."""
        return 2 * (self.entity_id is not None) + (self.resource is not None)


def scopes_of(entity_id: str, resource: str) -> tuple[Scope, ...]:
    """The levels that bear on a bucket, the most specific last."""
    return Scope(), Scope(None, resource), Scope(entity_id), Scope(entity_id, resource)


def read_documents(
    table: Table, namespace: str, subjects: Sequence[Subject], *, consistent: bool = True
) -> Flow[dict[Subject, Document]]:
    """A document for each subject: an empty one where none is stored."""
    documents = {subject: Document(subject) for subject in subjects}
    keys = [subject.item_key(namespace) for subject in documents]
    for item in (yield from table.get(keys, consistent=consistent)):
        document = decode(item)
        documents[document.subject] = document
    return documents


def encode(namespace: str, document: Document) -> Item:
    def changed_fields(value: Level | Document) -> dict[str, Any]:
        return {name: field for name, field in value._asdict().items() if field}

    levels = {
        key: changed_fields(level) | {"limits": [limit_to_json(limit) for limit in level.limits]}
        for key, level in document.levels.items()
    }
    fields = changed_fields(document._replace(revision=0)) | {"levels": levels}
    del fields["subject"]
    text = json.dumps(fields, separators=(",", ":"))
    if len(text) > _MAX_DOCUMENT_BYTES:
        raise ConfigurationError(
            f"the policy of {document.subject.name!r} would take {len(text):,} bytes, above the "
            f"limit of {_MAX_DOCUMENT_BYTES:,}: move common limits to the resources"
        )
    item = {
        **document.subject.item_key(namespace),
        "GSI2PK": string(partition(namespace, Kind.CATALOG, spread(document.subject.name))),
        "v": number(FORMAT_VERSION),
        "rev": number(document.revision),
        "doc": string(text),
    }
    if document.parent_id is not None:
        item["GSI3PK"] = string(partition(namespace, Kind.ENTITY, document.parent_id))
    return item


def decode(item: Item) -> Document:
    try:
        fields = json.loads(item["doc"]["S"])
        fields["levels"] = {
            key: Level(**level | {"limits": tuple(map(limit_from_json, level["limits"]))})
            for key, level in fields["levels"].items()
        }
        subject = Subject._make(parse_partition(item["PK"]["S"])[2])
        return Document(subject, int(item["rev"]["N"]), **fields)
    except (LookupError, ValueError, TypeError) as error:
        raise ConfigurationError(f"cannot read policy {item['PK']['S']!r}: {error!r}") from error
