"""What applying a limits file may do. Each change is atomic."""

from dataclasses import dataclass

from .._admin.entities import Entity
from .reading import Limits


@dataclass(frozen=True)
class EntityChange:
    entity_id: str
    before: Entity | None
    after: Entity | None
    depth: int


@dataclass(frozen=True)
class LimitsChange:
    entity_id: str | None
    resource: str | None
    before: Limits
    after: Limits


@dataclass(frozen=True)
class PlanChange:
    """To one level of a plan, which it creates if need be."""

    plan: str
    resource: str | None
    before: Limits
    after: Limits


@dataclass(frozen=True)
class PlanDeletion:
    plan: str


@dataclass(frozen=True)
class Assignment:
    entity_id: str
    plan_before: str | None
    plan_after: str | None


Change = EntityChange | LimitsChange | PlanChange | PlanDeletion | Assignment
