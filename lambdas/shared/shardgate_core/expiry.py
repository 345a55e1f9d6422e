"""When TTL may delete a shard."""

from typing import Final

from .arithmetic import accrual_ms
from .state import (
    HOUR_MS,
    NEVER_MS,
    BucketState,
)

# Far longer than a signed request stays valid.
_TOMBSTONE_LIFE_MS: Final = 24 * HOUR_MS


def expiry_ms(state: BucketState) -> int:
    """A time by which a deleted item and a surviving one would behave the same, if there is one."""
    if state.is_tombstone:
        return state.refilled_ms + _TOMBSTONE_LIFE_MS
    if state.shard_count > 1:
        return NEVER_MS
    last_debit_ms = max(state.valid_until_ms, state.refilled_ms, state.paused_until_ms)
    expires_ms = last_debit_ms
    for limit in state.limits.values():
        rule = limit.rule
        awaits_use = rule.is_quota and not rule.until_ms and limit.tokens != rule.capacity
        if limit.bonus or awaits_use or rule.is_credits:
            return NEVER_MS
        if rule.is_quota:
            expires_ms = max(expires_ms, rule.until_ms)
        else:
            missing = rule.capacity - min(0, limit.tokens)
            fill_ms = accrual_ms(rule._replace(refill=rule.slowest_refill or rule.refill), missing)
            expires_ms = max(expires_ms, last_debit_ms + fill_ms)
    return expires_ms + HOUR_MS
