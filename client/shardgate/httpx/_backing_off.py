"""How long an upstream asks to be left alone."""

import re
import time
from datetime import UTC
from email.utils import parsedate_to_datetime
from typing import Any, Final

# One mistaken header must not stop a whole fleet for a day.
LONGEST_PAUSE_SECONDS: Final = 600

_BUSY_STATUSES: Final = (429, 503)
_NUMBER: Final = re.compile(r"[0-9]+(\.[0-9]+)?")


def pause_seconds(response: Any) -> float:
    """0 unless it is a 429 or a 503 with a retry time. Of several, the longest counts."""
    if response.status_code not in _BUSY_STATUSES:
        return 0
    headers = response.headers
    # The SDKs take the finer header in place of the other, which is rounded up.
    times = [float(ms) / 1000 for ms in headers.get_list("retry-after-ms") if _NUMBER.fullmatch(ms)]
    if not any(times):
        times = [
            _seconds(text, headers.get("date", "")) for text in headers.get_list("retry-after")
        ]
    return min(max([0, *times]), LONGEST_PAUSE_SECONDS)


def _seconds(retry_after: str, date: str) -> float:
    """A date is measured from the upstream's own clock, if it shows that."""
    if _NUMBER.fullmatch(retry_after):
        return float(retry_after)
    return (_timestamp(retry_after) or 0) - (_timestamp(date) or time.time())


def _timestamp(date: str) -> float | None:
    try:
        moment = parsedate_to_datetime(date)
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    except (ValueError, OverflowError):
        return None
