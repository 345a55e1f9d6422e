"""`Limit`: a rate or a quota."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any, Final

from shardgate_core.state import Rule
from shardgate_core.units import is_fine

from . import periods
from .limit_text import format_amount, format_period, parse_limit
from .schedule import Window, parse_when, stretch_at
from .validation import (
    check_flag,
    check_limit_name,
    check_number,
    from_ms,
    from_nano,
    to_ms,
    to_nano,
)

MAX_LIMITS_PER_BUCKET: Final = 16
_MAX_WINDOWS: Final = 32
_SMALLEST_AMOUNT: Final = 1e-9
_SHORTEST_SECONDS: Final = 0.001


@dataclass(frozen=True)
class Limit:
    """A named allowance. Make one with the class methods.

    A rate refills continuously, by `amount` in each `period_seconds`, up to `burst` (by default,
    `amount`). A quota has a `reset` instead, and returns whole at each one. A `soft` limit is
    debited and reported but never refuses.
    """

    name: str
    amount: float
    period_seconds: float | None = None
    burst: float | None = None
    soft: bool = False
    reset: str | None = None
    tz: str = "UTC"
    schedule: tuple[Window, ...] = ()

    def __post_init__(self) -> None:
        check_limit_name(self.name)
        check_flag("soft", self.soft)
        periods.check_zone(self.tz)
        # One spelling for each limit, so that equal limits are stored and stamped alike.
        amount, burst = self._check_size(self.amount, self.burst)
        fields: dict[str, Any] = {"amount": amount, "burst": burst}
        if self.reset is None:
            what = f"the period of {self.name!r}, in seconds,"
            most = periods.LONGEST_PERIOD_SECONDS
            seconds = check_number(what, self.period_seconds, least=_SHORTEST_SECONDS, most=most)
            fields["period_seconds"] = from_ms(to_ms(seconds))
            fields["schedule"] = self._check_schedule()
        elif self.period_seconds is not None or self.burst is not None or self.schedule:
            raise ValueError(f"{self.name!r} is a quota, so it has no period, burst or schedule")
        else:
            fields["reset"] = periods.check_reset(self.reset)
        for name, value in fields.items():
            object.__setattr__(self, name, value)

    def _check_size(self, amount: object, burst: object) -> tuple[float, float | None]:
        def checked(what: str, value: object) -> float:
            number = check_number(f"the {what} of {self.name!r}", value, least=_SMALLEST_AMOUNT)
            return from_nano(to_nano(number))

        size = checked("amount", amount)
        capacity = size if burst is None else checked("burst", burst)
        return size, None if capacity == size else capacity

    def _check_schedule(self) -> tuple[Window, ...]:
        if len(self.schedule) > _MAX_WINDOWS:
            raise ValueError(f"{self.name!r} has more than {_MAX_WINDOWS} windows")
        for window in self.schedule:
            if not isinstance(window.when, str):
                raise TypeError("a window must be text such as 'mon-fri 09:00-17:00'")
            parse_when(window.when)
        return tuple(Window(w.when, *self._check_size(w.amount, w.burst)) for w in self.schedule)

    @classmethod
    def per(
        cls,
        name: str,
        amount: float,
        seconds: float,
        *,
        burst: float | None = None,
        soft: bool = False,
    ) -> "Limit":
        return cls(name, amount, seconds, burst, soft)

    @classmethod
    def per_second(
        cls, name: str, amount: float, *, burst: float | None = None, soft: bool = False
    ) -> "Limit":
        return cls(name, amount, 1, burst, soft)

    @classmethod
    def per_minute(
        cls, name: str, amount: float, *, burst: float | None = None, soft: bool = False
    ) -> "Limit":
        return cls(name, amount, 60, burst, soft)

    @classmethod
    def per_hour(
        cls, name: str, amount: float, *, burst: float | None = None, soft: bool = False
    ) -> "Limit":
        return cls(name, amount, 3600, burst, soft)

    @classmethod
    def per_day(
        cls, name: str, amount: float, *, burst: float | None = None, soft: bool = False
    ) -> "Limit":
        return cls(name, amount, 86_400, burst, soft)

    @classmethod
    def quota(
        cls,
        name: str,
        amount: float,
        *,
        reset: str | timedelta,
        tz: str = "UTC",
        soft: bool = False,
    ) -> "Limit":
        """`amount` in each period.

        `reset` is "minute", "hour", "day", "week" (Monday), "month", "quarter", "year", a billing
        day such as "month:15", a cron expression or nickname, or a duration from first use: a
        `timedelta`, or "30min", "5h" or "30 days".
        """
        return cls(name, amount, soft=soft, reset=periods.check_reset(reset), tz=tz)

    @classmethod
    def parse(cls, name: str, text: str) -> "Limit":
        """Read "100/minute" or "20 per 10 s" as a rate, and "1k/week" or "5M/year" as a quota."""
        amount, period = parse_limit(text)
        if isinstance(period, str):
            return cls.quota(name, amount, reset=period)
        return cls.per(name, amount, period)

    def during(
        self, when: str, amount: float, *, burst: float | None = None, tz: str | None = None
    ) -> "Limit":
        """This rate, but `amount` during `when`, such as "mon-fri 09:00-17:00".

        Where windows overlap, the one added first wins. All share one time zone.
        """
        if self.schedule and tz not in (None, self.tz):
            raise ValueError(f"the schedule of {self.name!r} is already in {self.tz}, not {tz}")
        schedule = (*self.schedule, Window(when, amount, burst))
        return replace(self, schedule=schedule, tz=self.tz if tz is None else tz)

    def __str__(self) -> str:
        named = (name for name, line in periods.CRON_LINES.items() if line == self.reset)
        period = next(named, self.reset) or format_period(self.period_seconds or 0)
        notes = [f"burst {format_amount(self.burst)}"] if self.burst else []
        notes += [f"{format_amount(w.amount)} during {w.when}" for w in self.schedule]
        notes += (
            ["quota"] * bool(self.reset) + [self.tz] * (self.tz != "UTC") + ["soft"] * self.soft
        )
        return f"{format_amount(self.amount)}/{period}" + (
            f" ({', '.join(notes)})" if notes else ""
        )


def check_limits(limits: object) -> tuple[Limit, ...]:
    """The limits of one level, in order of name."""
    if isinstance(limits, str) or not isinstance(limits, Iterable):
        raise TypeError(f"limits must be a list of Limit, not {type(limits).__name__}")
    by_name: dict[str, Limit] = {}
    for limit in limits:
        if not isinstance(limit, Limit):
            raise TypeError(f"limits must be a list of Limit, but one is {type(limit).__name__}")
        if limit.name in by_name:
            raise ValueError(f"two limits are named {limit.name!r}")
        by_name[limit.name] = limit
    if len(by_name) > MAX_LIMITS_PER_BUCKET:
        raise ValueError(f"at most {MAX_LIMITS_PER_BUCKET} limits apply to one bucket")
    return tuple(by_name[name] for name in sorted(by_name))


def largest_capacity(limit: Limit) -> int:
    """In nanotokens, at any time of the week."""
    sizes = [limit.burst or limit.amount, *(w.burst or w.amount for w in limit.schedule)]
    return to_nano(max(sizes))


def needs_format_2(limit: Limit) -> bool:
    """Whether a release that knows only format 1 would misread it."""
    sizes = [limit.amount, limit.burst, *(n for w in limit.schedule for n in (w.amount, w.burst))]
    return any(is_fine(to_nano(size)) for size in sizes if size)


def rule_at(limit: Limit, now_ms: int) -> Rule:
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


def limit_to_json(limit: Limit) -> dict[str, Any]:
    fields = {**vars(limit), "schedule": [[w.when, w.amount, w.burst] for w in limit.schedule]}
    return {
        name: value for name, value in fields.items() if value and (name, value) != ("tz", "UTC")
    }


def limit_from_json(fields: dict[str, Any]) -> Limit:
    schedule = tuple(Window(*window) for window in fields.get("schedule", ()))
    return Limit(**{**fields, "schedule": schedule})
