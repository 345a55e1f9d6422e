"""This machine's clock against the `Date` header of DynamoDB's replies."""

import time
from email.utils import parsedate_to_datetime
from typing import Any, Final

from ..finding import Finding

_READINGS: Final = 3  # the first also pays for a connection
_TOLERATED_SECONDS: Final = 1


def check_clock(client: Any, table_name: str) -> Finding:
    readings = []
    for _ in range(_READINGS):
        sent = time.time()
        headers = client.describe_table(TableName=table_name)["ResponseMetadata"]["HTTPHeaders"]
        received = time.time()
        try:
            date = parsedate_to_datetime(headers.get("date", "")).timestamp()
        except ValueError:
            return Finding("warning", "not checked: a reply had no date", "Look for a proxy.")
        # The date was read at some point of the call, and cut down to a whole second.
        readings.append(((received - sent + 1) / 2, (sent + received) / 2 - (date + 0.5)))
    margin_seconds, ahead_seconds = min(readings)
    direction = "ahead of" if ahead_seconds > 0 else "behind"
    detail = (
        f"{abs(ahead_seconds):,.1f} s {direction} DynamoDB's, give or take {margin_seconds:.1f} s"
    )
    if abs(ahead_seconds) - margin_seconds > _TOLERATED_SECONDS:
        return Finding("warning", detail, "Synchronise it: limiters refill by their own clocks.")
    return Finding("ok", detail)
