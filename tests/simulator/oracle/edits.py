"""What administrators were told, held against the policy that the table stored."""

from collections import defaultdict
from typing import NamedTuple

from tests.simulator.oracle.hierarchy import MOST_DEPTH, Place
from tests.simulator.oracle.violation import Violation


class Placing(NamedTuple):
    """One call that creates, moves or deletes an entity."""

    action: str
    entity_id: str
    place: Place | None
    started_ms: float


class EditChecks:
    def __init__(self, history, hierarchy, counts):
        self._history = history
        self._hierarchy = hierarchy
        self._counts = counts
        self._unanswered = []  # placings, of which one that timed out may yet land
        self._merged = defaultdict(dict)  # by entity: when each (resource, name) was asked for
        self._deletions = defaultdict(int)  # by entity
        self._deleted_ms = defaultdict(float)

    def on_document(self, entity_id, document, now_ms):
        """After the history has recorded it."""
        if document.get("deletions", 0) != self._deletions[entity_id]:
            self._deletions[entity_id] = document.get("deletions", 0)
            self._deleted_ms[entity_id] = now_ms
        if entity_id and self._hierarchy.record(entity_id, document, now_ms):
            place = self._hierarchy.place(entity_id)
            if not any((p.entity_id, p.place) == (entity_id, place) for p in self._unanswered):
                raise Violation("lost edit", f"{entity_id} went back to {place}, unasked")
        self._check_merged(entity_id)

    def before_placing(self, placing):
        self._unanswered.append(placing)

    def on_placed(self, placing):
        self._unanswered.remove(placing)
        self._counts["placings judged"] += 1
        if placing.place not in self._hierarchy.places_since(placing.entity_id, placing.started_ms):
            raise Violation("lost edit", f"{placing} was acknowledged and never stored")

    def on_refused(self, placing, error):
        self._unanswered.remove(placing)
        self._counts["refused placings judged"] += 1
        if not self._may_refuse(placing):
            raise Violation("needless refusal", f"{placing} raised {error!r}") from error

    def on_merged(self, scope, name, started_ms):
        """Nothing but deleting its entity takes that name away again."""
        self._counts["merges judged"] += 1
        self._merged[scope.entity_id][scope.resource, name] = started_ms
        self._check_merged(scope.entity_id)

    def _check_merged(self, entity_id):
        for (resource, name), started_ms in self._merged[entity_id].items():
            is_stored = name in self._history.latest_level(entity_id, resource).specs
            if not is_stored and self._deleted_ms[entity_id] < started_ms:
                raise Violation("lost edit", f"{name!r} is gone from {entity_id} on {resource}")

    def _may_refuse(self, placing):
        action, entity_id, place, since_ms = placing
        hierarchy = self._hierarchy
        had = hierarchy.places_since(entity_id, since_ms)
        height = hierarchy.most_height_since(entity_id, since_ms)
        if action == "delete":
            return height > 1
        if action == "create" and set(had) - {None, place}:
            return True
        if action == "move" and None in had:
            return True
        lines = hierarchy.lines_since(place.parent_id, since_ms) if place.parent_id else [()]
        return any(
            entity_id in line
            or len(line) + (height if action == "move" else 1) > MOST_DEPTH
            or any(None in hierarchy.places_since(ancestor, since_ms) for ancestor in line)
            for line in lines
        )
