"""Noticing that callers keep giving one limit of one bucket different sizes through `limits=`."""

import logging

from shardgate_core.stamps import stamp_versions
from shardgate_core.state import BucketState, Rule
from shardgate_core.units import from_nano

from .._model.limit_text import format_amount, format_period
from .._model.lru import Lru

logger = logging.getLogger("shardgate")


class Clashes:
    def __init__(self) -> None:
        self._resized: Lru[object, bool] = Lru()
        self._reported: Lru[object, bool] = Lru()

    def note(self, before: BucketState, after: BucketState) -> None:
        """A shard has been resized. Once is a change of limits, and twice is a clash."""
        if stamp_versions(before.stamp) != stamp_versions(after.stamp):
            return
        earlier = {rule.name: rule for rule in before.rules}
        for ours in after.rules:
            theirs = earlier.get(ours.name)
            if theirs is not None and (ours.inline or theirs.inline):
                sizes = frozenset([_describe(ours), _describe(theirs)])
                if len(sizes) == 2:
                    self._note_resize(after, ours.name, sizes)

    def _note_resize(self, state: BucketState, name: str, sizes: frozenset[str]) -> None:
        resize, clash = (state.key, state.shard, name, sizes), (state.key.resource, name, sizes)
        if self._resized.get(resize) and not self._reported.get(clash):
            self._reported.put(clash, True)
            logger.warning(
                "callers keep switching the limit %r on the resource %r between %s and %s, so "
                "neither holds: give each its own name, or its own resource",
                *(name, state.key.resource, *sorted(sizes)),
            )
        self._resized.put(resize, True)


def _describe(rule: Rule) -> str:
    capacity = format_amount(from_nano(rule.capacity))
    if rule.is_quota:
        return f"a quota of {capacity}"
    rate = f"{format_amount(from_nano(rule.refill))}/{format_period(rule.period_ms / 1000)}"
    return rate if rule.capacity == rule.refill else f"{rate} (burst {capacity})"
