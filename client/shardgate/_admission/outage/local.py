"""`on_unavailable="local"`: a fraction of the last known limits, enforced in this process alone."""

from shardgate_core.arithmetic import balances, covers
from shardgate_core.keys import BucketKey
from shardgate_core.state import Amounts, BucketState, Rule, Sizing
from shardgate_core.transitions import advance, first_shard, open_quotas, with_tokens

from ..._bucket.reading import Reading, Refusal
from ..._model.atomic import Atomic
from ..._model.lru import Lru


class LocalBuckets:
    """Safe on any thread."""

    def __init__(self, fraction: float) -> None:
        self._fraction = fraction
        self._states: Lru[BucketKey, Atomic[BucketState | None]] = Lru()

    def take(self, last_seen: Reading, amounts: Amounts, *, forced: bool) -> Refusal | None:
        key, whole, _, now_ms = last_seen
        sizing = Sizing(
            whole.stamp, whole.epoch, lambda ms: tuple(map(self._scale, whole.rules_at(ms)))
        )
        refusal = None

        def change(stored: BucketState | None) -> BucketState:
            nonlocal refusal
            state = advance(stored or _first_state(last_seen, sizing), sizing, now_ms)
            available = balances(state, state.refilled_ms)
            if not (forced or covers(available, amounts)):
                reading = Reading(key, sizing, [state], now_ms)
                refusal = Refusal(reading, reading.admits_at_ms(amounts))
                return state
            refusal = None
            ends_ms = {rule.name: now_ms + rule.period_ms for rule in state.unopened_quotas}
            left = {
                name: min(held - amounts.get(name, 0), state.limits[name].rule.capacity)
                for name, held in available.items()
            }
            return with_tokens(open_quotas(state, ends_ms), left)

        self._states.setdefault(key, Atomic(None)).update(change)
        return refusal

    def _scale(self, rule: Rule) -> Rule:
        def part(amount: int) -> int:
            return amount and max(1, round(amount * self._fraction))

        return rule._replace(
            capacity=part(rule.capacity),
            refill=part(rule.refill),
            slowest_refill=part(rule.slowest_refill),
        )


def _first_state(last_seen: Reading, sizing: Sizing) -> BucketState:
    """An outage is no fresh start for a bucket that was empty."""
    state = first_shard(last_seen.key, sizing, last_seen.now_ms, 0)
    if not last_seen.states:
        return state
    full = balances(state, last_seen.now_ms)
    return with_tokens(state, {name: min(n, last_seen.total(name)) for name, n in full.items()})
