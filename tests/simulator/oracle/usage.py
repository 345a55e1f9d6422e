"""Usage reports must equal what the table charged, hour by hour."""

from collections import Counter, defaultdict

from tests.simulator.oracle.violation import Violation
from tests.simulator.units import TOKEN

_HOUR_MS = 3_600_000


class UsageLedger:
    def __init__(self, skew_ms):
        self._skew_ms = skew_ms
        self._charged = defaultdict(Counter)  # by bucket, then by hour and name

    def buckets(self):
        return list(self._charged)

    def on_write(self, write):
        hour = write.new.usage_hour
        latest_ms = write.now_ms + self._skew_ms + 1
        for name, amount in write.used.items():
            if not write.earliest_ms // _HOUR_MS <= hour <= latest_ms // _HOUR_MS:
                raise Violation("usage", f"{write.bucket} dated its use to hour {hour}")
            self._charged[write.bucket][hour, name] += amount

    def check_report(self, entity_id, resource, rows):
        reported = Counter()
        for row in rows:
            for name, tokens in row.consumed.items():
                reported[int(row.start.timestamp()) // 3600, name] = tokens
        # A report has the nearest float. Turning that back into nanotokens would round twice.
        ledger = self._charged[entity_id, resource]
        charged = Counter({key: amount / TOKEN for key, amount in ledger.items()})
        if reported != charged:
            raise Violation("usage", f"{entity_id} was charged {charged} and reports {reported}")
