"""What DynamoDB refuses and an emulator may let through. Each `check` raises `Breach`."""

import base64
from decimal import Decimal
from functools import lru_cache

from shardgate_core import schema
from tests.support.expressions import BadExpression, parse

_EXPRESSION_BYTES = 4096
# Documented for updates, and reported of conditions too.
_OPERATORS = 300
_PLACEHOLDER_BYTES = 255
_NUMBER_DIGITS = 38
_NUMBER_EXPONENTS = range(-130, 126)
_ITEM_BYTES = 400 * 1024
_BATCH_GET_KEYS = 100
_BATCH_WRITE_ITEMS = 25
_TRANSACTION_ACTIONS = 100
_TRANSACTION_BYTES = 4 * 1024 * 1024
_TABLE_KEY = (schema.PARTITION_KEY, schema.SORT_KEY)
_KEY_BYTES = {
    schema.PARTITION_KEY: 2048,
    schema.SORT_KEY: 1024,
    **dict.fromkeys(schema.INDEX_PARTITION_KEYS.values(), 2048),
}
_EXPRESSIONS = tuple(
    f"{kind}Expression" for kind in ("Condition", "Update", "KeyCondition", "Filter", "Projection")
)


class Breach(Exception):
    pass


def check_request(operation, params):
    if operation == "BatchGetItem":
        requests = params["RequestItems"]
        keys = [(table, key) for table, request in requests.items() for key in request["Keys"]]
        _check_group(keys, _BATCH_GET_KEYS)
        for request in requests.values():
            _check_action(request)
    elif operation == "BatchWriteItem":
        requests = params["RequestItems"].items()
        actions = [
            {"TableName": table, **action}
            for table, writes in requests
            for write in writes
            for action in write.values()
        ]
        _check_actions(actions, _BATCH_WRITE_ITEMS)
    elif operation in ("TransactWriteItems", "TransactGetItems"):
        actions = [action for entry in params["TransactItems"] for action in entry.values()]
        size = _check_actions(actions, _TRANSACTION_ACTIONS)
        _at_most(_TRANSACTION_BYTES, size, "bytes in a transaction")
    else:
        _check_action(params)


def check_item(item):
    """Returns its size in bytes."""
    _check_key(item)
    size = _map_bytes(item)
    _at_most(_ITEM_BYTES, size, "bytes in an item")
    return size


def _at_most(most, found, what):
    if found > most:
        raise Breach(f"{found} {what}, of at most {most}")


def _check_actions(actions, most):
    _check_group([(a["TableName"], a.get("Key") or a["Item"]) for a in actions], most)
    return sum(map(_check_action, actions))


def _check_group(keys, most):
    if not keys:
        raise Breach("no items in one request")
    _at_most(most, len(keys), "items in one request")
    for _, key in keys:
        _check_key(key)
    if len({(table, *(key[name]["S"] for name in _TABLE_KEY)) for table, key in keys}) < len(keys):
        raise Breach("the same item twice in one request")


def _check_key(item):
    for name, most in _KEY_BYTES.items():
        if name in item:
            if not item[name]["S"]:
                raise Breach(f"the key {name} is empty")
            _at_most(most, _text_bytes(item[name]["S"]), f"bytes in the key {name}")


def _check_action(params):
    """One item's part of a request. Returns the bytes of data that it carries."""
    names = params.get("ExpressionAttributeNames")
    values = params.get("ExpressionAttributeValues")
    if names == {} or values == {}:
        raise Breach("an empty map of placeholders")
    if params.get("IndexName") and params.get("ConsistentRead"):
        raise Breach("a consistent read of a global index")
    names, values = names or {}, values or {}
    size = check_item(params.get("Key") or params.get("Item") or {})
    size += sum(map(_value_bytes, values.values()))
    texts = tuple((name, params[name]) for name in _EXPRESSIONS if name in params)
    for low, high in _check_expressions(texts, tuple(names.items()), tuple(values)):
        if low in values and high in values and _ordinal(values[low]) > _ordinal(values[high]):
            raise Breach("BETWEEN has its bounds the wrong way round")
    return size


@lru_cache(maxsize=8192)
def _check_expressions(texts, names, value_placeholders):
    """All that does not depend on the values. Returns the bounds of each BETWEEN, which do."""
    names, used, ranges = dict(names), set(), []
    for parameter, text in texts:
        _at_most(_EXPRESSION_BYTES, _text_bytes(text), f"bytes in the {parameter}")
        try:
            expression = parse(parameter, text)
        except BadExpression as error:
            raise Breach(f"{error}, in {text!r}") from None
        _at_most(_OPERATORS, expression.operators, f"operators in the {parameter}")
        paths = [tuple(map(names.get, path, path)) for path in expression.targets]
        _check_apart(paths)
        if parameter == "UpdateExpression" and any(path[0] in _TABLE_KEY for path in paths):
            raise Breach("an update of the table's key")
        used |= expression.placeholders
        ranges += expression.ranges
    defined = {*names, *value_placeholders}
    if used - defined:
        raise Breach(f"undefined placeholders {sorted(used - defined)}")
    if defined - used:
        raise Breach(f"unused placeholders {sorted(defined - used)}")
    _at_most(_PLACEHOLDER_BYTES, max(map(len, used), default=0), "bytes in a placeholder")
    return ranges


def _check_apart(paths):
    parents = {path[:length] for path in paths for length in range(1, len(path))}
    seen = set()
    for path in paths:
        if path in seen or path in parents:
            raise Breach(f"paths overlap at {'.'.join(map(str, path))}")
        seen.add(path)


def _ordinal(value):
    [(kind, content)] = value.items()
    return Decimal(content) if kind == "N" else content


def _map_bytes(attributes):
    return sum(map(_text_bytes, attributes)) + sum(map(_value_bytes, attributes.values()))


def _value_bytes(value):
    """Checks each number on the way."""
    [(kind, content)] = value.items()
    if kind == "N":
        return _number_bytes(content)
    if kind == "S":
        return _text_bytes(content)
    if kind == "B":
        return len(base64.b64decode(content))
    if kind == "M":
        return 3 + len(content) + _map_bytes(content)
    if kind == "L":
        return 3 + len(content) + sum(map(_value_bytes, content))
    if kind in ("NS", "SS", "BS"):
        return sum(_value_bytes({kind[0]: member}) for member in content)
    return 1  # BOOL or NULL


def _text_bytes(text):
    return len(text) if text.isascii() else len(text.encode(errors="surrogatepass"))


@lru_cache(maxsize=8192)
def _number_bytes(text):
    number = Decimal(text)
    if not number.is_finite() or (number and number.adjusted() not in _NUMBER_EXPONENTS):
        raise Breach(f"the number {text} is out of range")
    digits = len("".join(map(str, number.as_tuple().digits)).strip("0"))
    _at_most(_NUMBER_DIGITS, digits, "digits in a number")
    return 1 + (digits + 1) // 2
