"""Administrators who set out at the same moment to make changes that cannot all stand."""

import itertools

from shardgate._policy.documents import Scope
from tests.simulator.scenario import SPINE, UNITS

_NAMES_PER_LEVEL = 4  # so that no bucket could get too many


class Rivals:
    def __init__(self, world):
        self._world = world
        self._rng = world.rng
        self._names = itertools.count()

    def race(self):
        world, rng = self._world, self._rng
        draw = rng.choice([self._orphaning, self._looping, self._deepening, self._merging])
        steps = draw(*rng.sample(UNITS, 3))
        for number, step in enumerate(steps):
            operator = world.operators[number % len(world.operators)]
            seconds = rng.random() * rng.choice([1, 6]) * world.scenario.latency_ms / 1000
            operator.later(seconds, *step)
        # Or the units would soon be too tangled for any move to be allowed.
        for unit in UNITS:
            step = rng.choice([("create", unit, None), ("move", unit, None)])
            rng.choice(world.operators).later(world.scenario.latency_ms / 20, *step)

    def _orphaning(self, parent, child, _):
        if self._rng.random() < 0.5:
            return [("delete", parent), ("move", child, parent)]
        return [("delete", child), ("delete", parent), ("create", child, parent)]

    def _looping(self, *units):
        ring = units[: self._rng.choice([2, 3])]
        return [("move", unit, ring[at - 1]) for at, unit in enumerate(ring)]

    def _deepening(self, top, middle, bottom):
        """Each move fits if another is not made."""
        steps = [("move", top, SPINE[-1]), ("move", middle, top)]
        if self._rng.random() < 0.5:
            return steps
        return [("move", top, SPINE[-2]), steps[1], ("move", bottom, middle)]

    def _merging(self, unit, parent, _):
        """A move rewrites the same item as an edit of the entity's limits."""
        entity_id = self._rng.choice([unit, unit, None])
        steps = [("move", unit, parent)]
        for number in itertools.islice(self._names, 2):
            scope = Scope(entity_id, f"shelf-{number // _NAMES_PER_LEVEL}")
            steps.append(("merge", scope, f"name{number}"))
        return steps
