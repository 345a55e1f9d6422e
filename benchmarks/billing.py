"""What DynamoDB would bill for a call, by AWS's published rules."""

import hashlib
import math
from collections import Counter

READ_UNIT_IN_WRITES = 0.2
DOLLARS_PER_MILLION_WRITES = 0.625
WRITES = {"PutItem", "UpdateItem", "DeleteItem", "TransactWriteItems", "BatchWriteItem"}


def item_bytes(item):
    return sum(len(name.encode()) + _value_bytes(value) for name, value in item.items())


def _value_bytes(value):
    ((kind, content),) = value.items()
    if kind == "S":
        return len(content.encode())
    if kind == "N":
        return 1 + math.ceil(len(content.replace(".", "").strip("-0")) / 2)
    if kind == "M":
        return 3 + len(content) + item_bytes(content)
    if kind == "L":
        return 3 + len(content) + sum(map(_value_bytes, content))
    if kind in ("SS", "NS"):
        return sum(_value_bytes({kind[0]: member}) for member in content)
    return 1


def _read_units(size_bytes, consistent):
    return max(1, math.ceil(size_bytes / 4096)) * (1 if consistent else 0.5)


def bill(operation, request, status, reply):
    """Units by kind. A write's request must have asked for `ReturnConsumedCapacity=INDEXES`."""
    units = Counter()
    if operation in WRITES and status == 200:
        consumed = reply["ConsumedCapacity"]
        for table in consumed if isinstance(consumed, list) else [consumed]:
            indexes = table.get("GlobalSecondaryIndexes", {}).values()
            index_units = sum(index["CapacityUnits"] for index in indexes)
            units["index_writes"] += index_units
            units["table_writes"] += table["CapacityUnits"] - index_units
    elif reply.get("__type", "").endswith("ConditionalCheckFailedException"):
        units["table_writes"] += max(1, math.ceil(item_bytes(reply.get("Item", {})) / 1024))
    elif reply.get("__type", "").endswith("TransactionCanceledException"):
        units["table_writes"] += 2 * len(request["TransactItems"])
    elif operation == "GetItem" and status == 200:
        size_bytes = item_bytes(reply.get("Item", {}))
        units["reads"] += _read_units(size_bytes, request.get("ConsistentRead"))
    elif operation == "BatchGetItem" and status == 200:
        for table, wanted in request["RequestItems"].items():
            sizes = [item_bytes(item) for item in reply["Responses"].get(table, [])]
            sizes += [0] * (len(wanted["Keys"]) - len(sizes))
            units["reads"] += sum(_read_units(n, wanted.get("ConsistentRead")) for n in sizes)
    elif operation in ("Query", "Scan") and status == 200:
        size_bytes = sum(map(item_bytes, reply.get("Items", [])))
        units["reads"] += _read_units(size_bytes, request.get("ConsistentRead"))
    return units


def cost(units):
    """In write units."""
    writes = units.get("table_writes", 0) + units.get("index_writes", 0)
    return writes + READ_UNIT_IN_WRITES * units.get("reads", 0)


class KeyCaps:
    """Lets each key take so many writes a second, failed ones included.

    With `partitions`, keys are hashed onto that many, and each partition has the cap instead.
    """

    def __init__(self, writes_per_second, partitions=None):
        self._rate = writes_per_second
        self._partitions = partitions
        self._buckets = {}

    def throttles(self, operation, request, now):
        if operation not in WRITES:
            return False
        actions = [a for item in request.get("TransactItems", []) for a in item.values()]
        keys = [(a.get("Key") or a["Item"])["PK"]["S"] for a in actions or [request]]
        return not all(self._take(self._place(key), now) for key in keys)

    def _place(self, key):
        if self._partitions is None:
            return key
        return int.from_bytes(hashlib.md5(key.encode()).digest()) % self._partitions

    def _take(self, place, now):
        tokens, then = self._buckets.get(place, (self._rate, now))
        tokens = min(self._rate, tokens + (now - then) * self._rate)
        self._buckets[place] = (tokens - (tokens >= 1), now)
        return tokens >= 1


THROTTLED = {
    "__type": "com.amazonaws.dynamodb.v20120810#ThrottlingException",
    "message": "Throughput exceeds the current capacity of a key range",
    "throttlingReasons": [{"reason": "TableWriteKeyRangeThroughputExceeded", "resource": "table"}],
}
