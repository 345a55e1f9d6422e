"""HTTP fields that describe limits, after draft-ietf-httpapi-ratelimit-headers-12."""

import math
from collections.abc import Iterable

from .status import LimitStatus, tightest


def retry_after(seconds: float) -> str:
    """Whole seconds, rounded up so that a client that obeys is not refused again."""
    return str(max(1, math.ceil(seconds)))


def rate_limit_headers(statuses: Iterable[LimitStatus], *, legacy: bool = False) -> dict[str, str]:
    """`RateLimit` and `RateLimit-Policy` for the limits that can refuse, and `X-RateLimit-*`.

    Only limit names appear, and their alphabet needs no escaping. Entity ids never do, nor do
    private limits, nor credits and limits below one token, which whole numbers would show as 0.
    """
    shown = (s for s in statuses if s.can_refuse and s.capacity >= 1 and not s.private)
    limits = list(tightest(shown).values())
    if not limits:
        return {}
    headers = {
        "RateLimit-Policy": ", ".join(map(_policy, limits)),
        "RateLimit": ", ".join(map(_service_limit, limits)),
    }
    if legacy:
        first = min(limits, key=lambda s: (-s.retry_after_seconds, s.balance / s.capacity))
        headers["X-RateLimit-Limit"] = str(int(first.amount))
        headers["X-RateLimit-Remaining"] = str(_available(first))
        headers["X-RateLimit-Reset"] = str(_window_seconds(first))
    return headers


def _policy(status: LimitStatus) -> str:
    quota = f'"{status.name}";q={int(status.amount)}'
    if status.hold_seconds:
        return f'{quota};qu="concurrent-requests"'
    return f"{quota};w={math.ceil(status.period_seconds)}" if status.period_seconds else quota


def _service_limit(status: LimitStatus) -> str:
    available = f'"{status.name}";a={_available(status)}'
    return available if status.hold_seconds else f"{available};w={_window_seconds(status)}"


def _available(status: LimitStatus) -> int:
    """Tokens that are held back on a bucket's shards are not there to be had."""
    is_held_back = status.exceeded and status.balance >= status.requested
    return 0 if is_held_back else max(0, status.available)


def _window_seconds(status: LimitStatus) -> int:
    """`Retry-After` must not point earlier than this."""
    return math.ceil(status.retry_after_seconds if status.exceeded else status.reset_after_seconds)
