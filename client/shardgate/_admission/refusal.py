"""Turning what some buckets said into the error that a caller gets."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from shardgate_core.state import NEVER_MS, Amounts

from .._bucket.reading import Reading, Refusal
from .._model.errors import RateLimitExceeded, RequestTooLarge
from .._model.status import LimitStatus
from .tokens import TokenClaim

# For each bucket: what is known of it, and what the request asked of it.
Shown = Sequence[tuple[Reading, Amounts]]


@dataclass(eq=False, slots=True)
class Refused(Exception):
    """`RateLimitExceeded`, with what a waiter needs to know."""

    claims: Sequence[TokenClaim]
    slowest: TokenClaim
    refusal: Refusal  # of the slowest
    public: RateLimitExceeded


def refused(
    claims: Sequence[TokenClaim], refusals: Mapping[TokenClaim, Refusal], now_ms: int
) -> Refused | RequestTooLarge:
    slowest = max(refusals, key=lambda claim: refusals[claim].admits_at_ms)
    refusal = refusals[slowest]
    if refusal.admits_at_ms == NEVER_MS:
        key = slowest.link.spec.key
        return slowest.too_large() or RequestTooLarge(
            f"the limits of {key.entity_id!r} on {key.resource!r} will never cover this request"
        )
    shown = [
        (refusals[claim].reading if claim in refusals else claim.last_seen(now_ms), claim.amounts)
        for claim in claims
    ]
    return Refused(claims, slowest, refusal, exceeded(shown, refusal.admits_at_ms, now_ms))


def exceeded(shown: Shown, admits_at_ms: int, now_ms: int) -> RateLimitExceeded:
    statuses = partial(_statuses, shown, now_ms)
    return RateLimitExceeded(max(1, admits_at_ms - now_ms) / 1000, statuses)


def _statuses(shown: Shown, now_ms: int) -> list[LimitStatus]:
    return [
        status
        for reading, amounts in shown
        for status in reading._replace(now_ms=now_ms).statuses(amounts, refused=True)
    ]
