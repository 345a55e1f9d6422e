"""A quick upper bound on what a bucket can come to hold.

A retry time is found stretch by stretch, between the changes of its limits' schedules. Deep in debt
there are hundreds, so those that cannot cover the request are passed over by this bound.
"""

from collections.abc import Sequence
from typing import Final

from shardgate_core.arithmetic import balance
from shardgate_core.state import MAX_SHARD_COUNT, BucketState, Rule

# The bound is worked in floating point, and must stay one.
_MARGIN: Final = 1 + 1e-9


class Outlook:
    """Of one limit, from the `stored` images and those images `projected` to `at_ms`."""

    def __init__(
        self,
        name: str,
        stored: Sequence[BucketState],
        projected: Sequence[BucketState],
        at_ms: int,
    ) -> None:
        self._at_ms = at_ms
        self._holds_until_ms = min(state.expires_ms for state in stored)
        self._held = self._above_capacity = 0
        self._drift_per_ms = 0.0  # how a shard accrues until the stretch in which it is next used
        for old_state, state in zip(stored, projected, strict=True):
            limit = state.limits[name]
            old, held = old_state.limits.get(name, limit), balance(state, limit, at_ms)
            if limit.rule.is_quota:
                self._holds_until_ms = min(self._holds_until_ms, limit.rule.until_ms)
            if limit.rule.is_quota != old.rule.is_quota:
                self._holds_until_ms = at_ms
            elif not limit.rule.is_quota:
                if held >= state.share(limit.rule):  # a later stretch may have more room
                    held = max(held, old.tokens, old_state.share(old.rule))
                has_ended = 0 < old.rule.until_ms <= at_ms
                refill = old.rule.slowest_refill if has_ended else old.rule.refill
                self._drift_per_ms = max(self._drift_per_ms, refill / old.rule.period_ms)
                self._above_capacity += max(0, old.tokens - old_state.share(old.rule))
            self._held += held

    def rules_out(self, amount: int, rule: Rule, start_ms: int, end_ms: int) -> bool:
        """Whether the bucket is sure to hold less than `amount` throughout a stretch."""
        if end_ms > self._holds_until_ms:
            return False
        if rule.is_quota:
            return self._held < amount
        since_ms = max(self._at_ms, min(rule.since_ms, start_ms))
        gain = self._drift_per_ms * (since_ms - self._at_ms)
        gain += max(self._drift_per_ms, rule.refill / rule.period_ms) * (end_ms - since_ms)
        most = self._held + int(gain * _MARGIN) + 2 * MAX_SHARD_COUNT  # fractions, on each shard
        return min(most, rule.capacity + self._above_capacity) < amount
