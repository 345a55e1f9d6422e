"""Turning what some buckets said into the error that a caller gets."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from shardgate_core.state import NEVER_MS

from .._bucket.reading import Refusal
from .._model.errors import RateLimitExceeded, RequestTooLarge
from .._model.status import LimitStatus
from .._model.validation import from_milli
from .request import Holding


@dataclass(eq=False, slots=True)
class Refused(Exception):
    """`RateLimitExceeded`, with what a waiter needs to know."""

    holdings: Sequence[Holding]
    slowest: Holding
    refusal: Refusal
    admits_at_ms: int
    now_ms: int

    def public(self, now_ms: int) -> RateLimitExceeded:
        return exceeded(self.holdings, self.admits_at_ms, now_ms)


def exceeded(holdings: Sequence[Holding], admits_at_ms: int, now_ms: int) -> RateLimitExceeded:
    statuses = partial(_statuses, holdings, now_ms)
    return RateLimitExceeded(max(1, admits_at_ms - now_ms) / 1000, statuses)


def refused(
    holdings: Sequence[Holding], refusals: Mapping[Holding, Refusal], now_ms: int
) -> Refused | RequestTooLarge:
    for holding, refusal in refusals.items():
        holding.reading = refusal.reading
    slowest = max(refusals, key=lambda holding: refusals[holding].admits_at_ms)
    refusal = refusals[slowest]
    if refusal.admits_at_ms == NEVER_MS:
        key = slowest.link.spec.key
        return too_large(slowest) or RequestTooLarge(
            f"the limits of {key.entity_id!r} on {key.resource!r} will never cover this request"
        )
    return Refused(holdings, slowest, refusal, refusal.admits_at_ms, now_ms)


def check_sizes(holdings: Sequence[Holding]) -> None:
    for holding in holdings:
        if not holding.link.spec.policy.topped_up and (error := too_large(holding)):
            raise error


def too_large(holding: Holding) -> RequestTooLarge | None:
    spec, amounts = holding.link.spec, holding.amounts
    for name, capacity in spec.policy.largest.items():
        if amounts.get(name, 0) > capacity:
            return RequestTooLarge(
                f"{from_milli(amounts[name])} is above the whole capacity of {name!r} for "
                f"{spec.key.entity_id!r} on {spec.key.resource!r}, which is {from_milli(capacity)}"
            )
    return None


def _statuses(holdings: Sequence[Holding], now_ms: int) -> list[LimitStatus]:
    readings = [(h.reading._replace(now_ms=now_ms), h.amounts) for h in holdings if h.reading]
    return [s for reading, amounts in readings for s in reading.statuses(amounts, refused=True)]
