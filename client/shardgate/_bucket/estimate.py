"""What a sharded bucket holds, for headers, when this process has just seen only part of it.

The shard that a request has debited is no fair sample, as the others do not show that debit. So a
process counts what it has itself taken from each shard. With that put back, the shard shows what
other processes have used, which they spread evenly.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from shardgate_core.arithmetic import accrual, balance
from shardgate_core.state import MAX_SHARD_COUNT, Amounts, BucketState


class OwnUse(NamedTuple):
    """What this process has taken from a shard, and the shard has not yet regained."""

    state: BucketState  # just after the latest of it
    amounts: Amounts
    at_ms: int

    def left(self, state: BucketState, name: str, now_ms: int) -> int:
        is_same_term = name in self.state.limits and self.state.term(name) == state.term(name)
        if not is_same_term or self.state.shard_count != state.shard_count:
            return 0
        rule, elapsed_ms = state.limits[name].rule, max(0, now_ms - self.at_ms)
        regained = 0 if rule.is_quota else accrual(rule, elapsed_ms) // state.shard_count
        return max(0, self.amounts.get(name, 0) - regained)


def after_taking(
    earlier: OwnUse | None, state: BucketState, amounts: Amounts, now_ms: int
) -> OwnUse:
    """A refund takes negative `amounts`."""
    totals = {
        name: amounts.get(name, 0) + (earlier.left(state, name, now_ms) if earlier else 0)
        for name in state.limits
    }
    return OwnUse(state, totals, now_ms)


class Sample(NamedTuple):
    fresh_shards: Collection[int]
    own: Mapping[int, OwnUse]

    def total(self, states: Sequence[BucketState], name: str, now_ms: int) -> int | None:
        """From images of any age, projected to `now_ms`. None if none of them is fresh."""
        fresh = [state for state in states if state.shard in self.fresh_shards]
        if not fresh:
            return None
        # What the whole bucket would hold but for this process.
        left_by_others = _scaled_up(fresh, [self._but_for_own(s, name, now_ms) for s in fresh])
        unseen_parts = MAX_SHARD_COUNT - _parts(states)
        total = left_by_others * max(0, unseen_parts) // MAX_SHARD_COUNT
        for state in states:
            limit = state.limits[name]
            held = balance(state, limit, now_ms)
            if state.shard not in self.fresh_shards:
                above_share = max(0, held - state.share(limit.rule))
                held = min(held, left_by_others // state.shard_count + above_share)
            total += held
        return total

    def _but_for_own(self, state: BucketState, name: str, now_ms: int) -> int:
        limit, own = state.limits[name], self.own.get(state.shard)
        held = balance(state, limit, now_ms) + (own.left(state, name, now_ms) if own else 0)
        return min(held, state.share(limit.rule))


def total_by_share(states: Sequence[BucketState], name: str, now_ms: int) -> int:
    """The shards seen stand for the rest, each by its share of the bucket."""
    return _scaled_up(states, [balance(state, state.limits[name], now_ms) for state in states])


def is_whole_bucket(states: Collection[BucketState]) -> bool:
    return _parts(states) >= MAX_SHARD_COUNT


def _scaled_up(states: Sequence[BucketState], amounts: Sequence[int]) -> int:
    return sum(amounts) * MAX_SHARD_COUNT // _parts(states)


def _parts(states: Collection[BucketState]) -> int:
    return sum(MAX_SHARD_COUNT // state.shard_count for state in states)
