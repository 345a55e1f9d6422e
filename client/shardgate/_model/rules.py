"""What a `Limit` comes to on a bucket."""

from shardgate_core.state import CREDITS, Rule

from . import periods
from .limit import Limit
from .schedule import Window, stretch_at
from .validation import to_ms, to_nano


def largest_capacity(limit: Limit) -> int:
    """In nanotokens, at any time of the week."""
    sizes = [limit.burst or limit.amount, *(w.burst or w.amount for w in limit.schedule)]
    return to_nano(max(sizes))


def is_zero(limit: Limit) -> bool:
    return not (limit.amount or limit.is_credits)


def has_slots(limit: Limit) -> bool:
    """A cap of 0 is a zero limit like any other."""
    return bool(limit.hold_seconds and limit.amount)


def rule_name(limit: Limit) -> str:
    return CREDITS + limit.name if limit.is_credits else limit.name


def rule_at(limit: Limit, now_ms: int) -> Rule:
    """Of any limit but a zero one or a cap, which no bucket holds."""
    alerts = [limit.alert_below] if limit.alert_below else limit.alert_at
    return _sized_rule(limit, now_ms)._replace(
        shadow=limit.shadow,
        private=limit.private,
        measures=limit.measures or "",
        alerts=tuple(map(to_nano, alerts)),
    )


def _sized_rule(limit: Limit, now_ms: int) -> Rule:
    if limit.is_credits:
        return Rule(rule_name(limit), 0, 0, 0)
    if limit.reset is not None:
        length_ms = periods.first_use_seconds(limit.reset) * 1000
        until_ms = 0 if length_ms else periods.period_end_ms(limit.reset, limit.tz, now_ms)
        return Rule(limit.name, to_nano(limit.amount), 0, length_ms, limit.soft, until_ms=until_ms)
    size: Limit | Window = limit
    since_ms = until_ms = slowest = 0
    if limit.schedule:
        window, since_ms, until_ms = stretch_at(limit.schedule, limit.tz, now_ms)
        size = window or limit
        slowest = to_nano(min(limit.amount, *(window.amount for window in limit.schedule)))
    capacity, refill = to_nano(size.burst or size.amount), to_nano(size.amount)
    period_ms = to_ms(limit.period_seconds or 0)
    return Rule(
        limit.name, capacity, refill, period_ms, limit.soft, False, until_ms, slowest, since_ms
    )
