"""The times of day and week during which a rate differs."""

import re
from bisect import bisect
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date, datetime, timedelta
from functools import lru_cache
from typing import Final
from zoneinfo import ZoneInfo

from .periods import local_ms

_DAYS: Final = ("mon", "tue", "wed", "thu", "fri", "sat", "sun")
_DAY_MINUTES: Final = 24 * 60
_DAY = "(?:" + "|".join(_DAYS) + ")"
_DAY_RANGE = f"{_DAY}(?:-{_DAY})?"
_TIME = "(?:[01]?[0-9]|2[0-3]):[0-5][0-9]"
_WHEN = re.compile(f"({_DAY_RANGE}(?:, ?{_DAY_RANGE})*)? ?(?:({_TIME})-({_TIME}|24:00))?")


@dataclass(frozen=True)
class Window:
    """While `when` holds, a rate is `amount`, with capacity `burst`."""

    when: str
    amount: float
    burst: float | None = None


@lru_cache(maxsize=256)
def parse_when(when: str) -> tuple[frozenset[int], int, int]:
    """The weekdays on which a window opens, and its start and end in minutes from that midnight."""
    match = _WHEN.fullmatch(" ".join(when.lower().split()))
    if not match or not match[0]:
        raise ValueError(
            f"a window is days, times or both, such as 'mon-fri 09:00-17:00', 'sat,sun' or "
            f"'22:00-06:00', not {when!r}"
        )
    days: set[int] = set()
    for part in (match[1] or "mon-sun").split(","):
        first, last = _DAYS.index(part.strip()[:3]), _DAYS.index(part[-3:])
        days.update((first + step) % 7 for step in range((last - first) % 7 + 1))
    times = (match[2] or "0:00", match[3] or "24:00")
    start, end = (int(text[:-3]) * 60 + int(text[-2:]) for text in times)
    if start == end:
        raise ValueError(f"the window {when!r} starts and ends at the same time")
    return frozenset(days), start, end if end > start else end + _DAY_MINUTES


def stretch_at(windows: Sequence[Window], tz: str, now_ms: int) -> tuple[Window | None, int, int]:
    """The first window that holds at `now_ms`, and the nearest edge of any window on each side."""
    today = datetime.fromtimestamp(now_ms // 1000, ZoneInfo(tz)).date()
    spans, edges = _spans_around(tuple(windows), tz, today)
    after = bisect(edges, now_ms)
    window = next((each for each, start_ms, end_ms in spans if start_ms <= now_ms < end_ms), None)
    return window, edges[after - 1], edges[after]


@lru_cache(maxsize=512)
def _spans_around(
    windows: tuple[Window, ...], tz: str, today: date
) -> tuple[list[tuple[Window, int, int]], list[int]]:
    """Each opening of each window within eight days, with its start and end; and those in order."""
    nearby = [today + timedelta(offset) for offset in range(-8, 9)]
    spans = []
    for window in windows:
        weekdays, start, end = parse_when(window.when)
        days = [day for day in nearby if day.weekday() in weekdays]
        spans += [(window, _local_ms(day, start, tz), _local_ms(day, end, tz)) for day in days]
    return spans, sorted(edge_ms for _, *both_ms in spans for edge_ms in both_ms)


@lru_cache(maxsize=4096)
def _local_ms(day: date, minute: int, tz: str) -> int:
    return local_ms(day, minute, ZoneInfo(tz))
