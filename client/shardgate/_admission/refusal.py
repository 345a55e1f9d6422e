"""Turning what some buckets said into the error that a caller gets."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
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
    shown: Shown
    now_ms: int

    def public(self) -> RateLimitExceeded:
        return exceeded(self.shown, self.refusal.admits_at_ms, self.now_ms)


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
        (refusals[claim].reading if claim in refusals else claim.estimate(now_ms), claim.amounts)
        for claim in claims
    ]
    return Refused(claims, slowest, refusal, shown, now_ms)


def exceeded(shown: Shown, admits_at_ms: int, now_ms: int) -> RateLimitExceeded:
    seconds = max(1, admits_at_ms - now_ms) / 1000
    return RateLimitExceeded(seconds, partial(_statuses, shown, now_ms, seconds))


def _statuses(shown: Shown, now_ms: int, retry_seconds: float) -> list[LimitStatus]:
    """None points later than the error does, as one by a guessed policy would."""
    return [
        replace(status, retry_after_seconds=min(status.retry_after_seconds, retry_seconds))
        for reading, amounts in shown
        for status in reading._replace(now_ms=now_ms).statuses(amounts, refused=True)
    ]
