"""Which buckets an acquire debits."""

from collections.abc import Mapping
from typing import NamedTuple

from shardgate_core.errors import ConfigurationError
from shardgate_core.keys import ALL_RESOURCES, BucketKey
from shardgate_core.state import DESCENDANTS_USE, OWN_USE, Amounts

from .._model.errors import ResourceDisabled
from .._model.limit import Limit
from .._model.validation import suggestion
from .documents import MAX_DEPTH, SYSTEM, Document, Documents, Scope, Subject
from .plan import Plan, plan_for

# Amounts by resource.
Demand = Mapping[str, Amounts]


class Ask(NamedTuple):
    """Who asks for which resources. `inline` is for the entity itself, on the first of them."""

    entity_id: str
    resources: tuple[str, ...]
    inline: tuple[Limit, ...] = ()

    def shared_subjects(self) -> list[Subject]:
        return [SYSTEM, *(Scope(None, resource).subject for resource in self.resources)]


class Link(NamedTuple):
    """One bucket of a chain."""

    plan: Plan
    resources: tuple[str, ...]  # whose amounts it takes
    counter_prefix: str

    def amounts(self, demand: Demand) -> Amounts:
        """A resource's bucket counts every name, limited there or not, so that usage is whole."""
        if self.plan.key.resource != ALL_RESOURCES:
            return demand[self.plan.key.resource]
        total: dict[str, int] = {}
        for resource in self.resources:
            for name, amount in demand[resource].items():
                if name in self.plan.policy.limits:
                    total[name] = total.get(name, 0) + amount
        return total


class Chain:
    """The entity's buckets, then those of each ancestor that cascade reaches."""

    def __init__(self, namespace: str, ask: Ask, documents: Documents) -> None:
        self.ask = ask
        self.links: list[Link] = []
        self.names: dict[str, set[str]] = {resource: set() for resource in ask.resources}
        self.disabled: BucketKey | None = None
        reached = True
        for entity in lineage(ask.entity_id, documents):
            own = entity.subject.name == ask.entity_id
            plans: dict[str, Plan] = {}
            for resource in (*ask.resources, ALL_RESOURCES):
                key = BucketKey(namespace, entity.subject.name, resource)
                inline = ask.inline if own and resource == ask.resources[0] else ()
                plan = plans[resource] = plan_for(key, documents, inline)
                if plan.policy.disabled:
                    self.disabled = self.disabled or key
            if reached:
                self._add_links(plans, OWN_USE if own else DESCENDANTS_USE)
            reached = reached and entity.cascade

    def _add_links(self, plans: dict[str, Plan], counter_prefix: str) -> None:
        spanning = plans.pop(ALL_RESOURCES)
        for resource, plan in plans.items():
            self.links.append(Link(plan, (resource,), counter_prefix))
            self.names[resource].update(plan.policy.limits, spanning.policy.limits)
        limited = tuple(resource for resource, plan in plans.items() if not plan.policy.bypass)
        if spanning.policy.limits and limited:
            self.links.append(Link(spanning, limited, counter_prefix))
        if not plans:  # the spanning bucket itself was asked about
            self.links.append(Link(spanning, (), counter_prefix))

    def defines(self, demand: Demand) -> bool:
        return all(amounts.keys() <= self.names[resource] for resource, amounts in demand.items())

    def check_names(self, demand: Demand) -> None:
        for resource, amounts in demand.items():
            for name in amounts.keys() - self.names[resource]:
                raise ConfigurationError(
                    f"no limit named {name!r} applies to {self.ask.entity_id!r} on {resource!r}: "
                    "store one with Admin.set_limits(), or pass limits=."
                    + suggestion(name, self.names[resource])
                )

    def check_enabled(self) -> None:
        if self.disabled:
            raise disabled_error(self.disabled)


def disabled_error(key: BucketKey) -> ResourceDisabled:
    return ResourceDisabled(f"{key.resource!r} is disabled for {key.entity_id!r}")


def lineage(entity_id: str, documents: Documents) -> list[Document]:
    """The entity and its ancestors, as far as `documents` has them."""
    line: list[Document] = []
    subject: Subject | None = Subject("entity", entity_id)
    while subject is not None and subject in documents:
        entity = documents[subject]
        if entity in line:
            break  # documents of different ages can show a loop that never was
        if len(line) == 2 * MAX_DEPTH:
            raise ConfigurationError(f"{entity_id!r} has too many ancestors")
        line.append(entity)
        subject = None if entity.parent_id is None else Subject("entity", entity.parent_id)
    return line


def missing_subjects(ask: Ask, documents: Documents) -> list[Subject]:
    """What must be read next for `documents` to be enough for a `Chain`."""
    line = lineage(ask.entity_id, documents)
    next_id = line[-1].parent_id if line else ask.entity_id
    wanted = ask.shared_subjects() + ([] if next_id is None else [Subject("entity", next_id)])
    return [subject for subject in dict.fromkeys(wanted) if subject not in documents]
