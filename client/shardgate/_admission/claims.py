"""All or nothing: reserving everything that a request needs, and undoing it if any part fails.

These claims are made side by side. Slots are taken before any of them, in `slots.py`.
"""

from collections.abc import Mapping, Sequence
from typing import Protocol, TypeVar

from shardgate_core.effects import Flow, attempt_all, run_all
from shardgate_core.errors import RateLimiterUnavailable

from .._bucket.reading import Refusal
from .._bucket.receipts import Receipt
from .._bucket.withdrawals import Result


class Claim(Protocol):
    """What one request needs from one place. Its flows return their failures."""

    def known_refusal(self, now_ms: int) -> Refusal | None:
        """One that needs no call."""

    def looks_short(self) -> bool:
        """Whether it will probably be refused."""

    def reserve(self, deadline: float) -> Flow[Result]: ...

    def inspect(self, deadline: float) -> Flow[Result]:
        """What `reserve` would say, taking nothing."""

    def undo(self, receipts: Sequence[Receipt], deadline: float) -> Flow[None]: ...


C = TypeVar("C", bound=Claim)


def reserve_all(
    claims: Sequence[C], refusals: Mapping[C, Refusal], now_ms: int, deadline: float
) -> Flow[dict[C, Result]]:
    """A result for each claim, of which some may be known `refusals`. Nothing is undone here.

    Once one is refused the untried ones are only inspected: the retry time must hold for them too,
    and none may be disabled.
    """
    results = {
        claim: Result(failure=refusal)
        for claim in claims
        if (refusal := refusals.get(claim) or claim.known_refusal(now_ms))
    }
    if not results and len(claims) > 1:
        # An empty child must not keep draining and refilling its parent.
        doubtful = next((claim for claim in claims if claim.looks_short()), None)
        if doubtful is not None:
            results[doubtful] = yield from doubtful.reserve(deadline)
    untried = [claim for claim in claims if claim not in results]
    failure = failure_of(results)
    if isinstance(failure, Exception):
        return results
    flows = [claim.inspect(deadline) if failure else claim.reserve(deadline) for claim in untried]
    return results | dict(zip(untried, (yield from run_all(flows)), strict=True))


def failure_of(results: Mapping[C, Result]) -> Refusal | Exception | None:
    """The one that decides. A definite answer outranks silence, which might fail open."""
    failures = [result.failure for result in results.values() if result.failure]
    return min(failures, key=_rank) if failures else None


def undo_all(results: Mapping[C, Result], deadline: float) -> Flow[None]:
    held = {claim: result.receipts for claim, result in results.items() if result.receipts}
    yield from attempt_all([claim.undo(receipts, deadline) for claim, receipts in held.items()])


def _rank(failure: Refusal | Exception) -> int:
    if isinstance(failure, RateLimiterUnavailable):
        return 2
    return 1 if isinstance(failure, Refusal) else 0
