"""Who has been whose parent, from the stored JSON, and the shape that this must keep."""

import math
from bisect import bisect_right
from collections import defaultdict
from typing import NamedTuple

from tests.simulator.oracle.violation import Violation

MOST_DEPTH = 8


class Place(NamedTuple):
    """Of an entity. One that does not exist has None instead."""

    parent_id: str | None
    cascade: bool


class Hierarchy:
    def __init__(self):
        self._places = defaultdict(lambda: [(-math.inf, None)])  # (since when, place)

    def record(self, entity_id, document, now_ms):
        """True if that changed its place."""
        place = Place(document.get("parent_id"), document.get("cascade", False))
        place = place if document.get("is_entity") else None
        if place == self.place(entity_id):
            return False
        self._places[entity_id].append((now_ms, place))
        self._check_shape()
        return True

    def place(self, entity_id):
        return self._places[entity_id][-1][1]

    def changed_ms(self, entity_id):
        return self._places[entity_id][-1][0]

    def places_since(self, entity_id, at_ms):
        changes = self._places[entity_id]
        first = bisect_right(changes, at_ms, key=lambda change: change[0]) - 1
        return list(dict.fromkeys(place for _, place in changes[first:]))

    def lines_since(self, entity_id, at_ms, *, cascading=False, below=()):
        """Each line upwards whose every step has held since then, if not all at one moment.

        Each entity is read on its own, so a reader may even meet a loop, where its line ends.
        """
        line, lines = (*below, entity_id), []
        for place in self.places_since(entity_id, at_ms):
            parent_id = place.parent_id if place and (place.cascade or not cascading) else None
            if parent_id is None or parent_id in line:
                lines.append(line)
            else:
                lines += self.lines_since(parent_id, at_ms, cascading=cascading, below=line)
        return list(dict.fromkeys(lines))

    def most_height_since(self, entity_id, at_ms):
        """1 for an entity that has had no children. Infinite if it may seem its own descendant."""
        lines = [line for other in list(self._places) for line in self.lines_since(other, at_ms)]
        for line in self.lines_since(entity_id, at_ms):
            if any(p and p.parent_id == entity_id for p in self.places_since(line[-1], at_ms)):
                return math.inf
        return max(line.index(entity_id) + 1 for line in lines if entity_id in line)

    def _check_shape(self):
        for entity_id in list(self._places):
            line = [entity_id]
            while (place := self.place(line[-1])) and place.parent_id:
                if place.parent_id in line:
                    raise Violation("cycle", f"{line} are each other's ancestors")
                if not self.place(place.parent_id):
                    raise Violation("orphan", f"{line[-1]} is under {place.parent_id}, now gone")
                line.append(place.parent_id)
            if len(line) > MOST_DEPTH:
                raise Violation("too deep", f"{line} is a line of {len(line)}")
