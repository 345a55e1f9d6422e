"""One limit as a file states it, in both directions."""

import re
from typing import Any, Final

from .._model.limit import Limit
from .._model.limit_text import format_amount, format_period, parse_amount
from .._model.periods import check_reset, check_zone
from .._model.validation import check_limit_name
from .syntax import Node

LIMIT_KEYS: Final = ("amount", "period", "burst", "schedule", "reset", "tz", "soft")
WINDOW_KEYS: Final = ("when", "amount", "burst")

_EXPONENT = re.compile(r"[0-9]+(\.[0-9]+)?[eE][-+]?[0-9]+")


def read_limit(key: Node, node: Node) -> Limit:
    with key.blamed():
        name = check_limit_name(key.text())
    if isinstance(node.value, str):
        with node.blamed():
            return Limit.parse(name, node.value)
    fields = _present(node.fields(LIMIT_KEYS))
    if "amount" not in fields or ("period" in fields) == ("reset" in fields):
        raise key.error(f"{name!r} needs 'amount', and either 'period' or, for a quota, 'reset'")
    arguments = {word: _read(word, fields[word]) for word in fields.keys() - {"period", "schedule"}}
    if period := fields.get("period"):
        if period.text().isdigit():
            raise period.error(f"a period needs a unit, such as '{period.text()} s'")
        with period.blamed():
            unit = Limit.parse(name, f"1 per {period.text()}")
        arguments |= {"period_seconds": unit.period_seconds, "reset": unit.reset}
    with key.blamed():
        limit = Limit(name, **arguments)
    for item in fields["schedule"].items() if "schedule" in fields else ():
        window = _present(item.fields(WINDOW_KEYS))
        if not {"when", "amount"} <= window.keys():
            raise item.error("a window of a schedule needs 'when' and 'amount'")
        with item.blamed():
            limit = limit.during(**{word: _read(word, value) for word, value in window.items()})
    return limit


def write_limit(limit: Limit) -> str | dict[str, Any]:
    """The shortest form that `read_limit` reads back."""
    period = None if limit.period_seconds is None else format_period(limit.period_seconds)
    fields = _written(
        amount=limit.amount,
        period=period,
        reset=limit.reset,
        burst=limit.burst,
        tz=limit.tz != "UTC" and limit.tz,
        soft=limit.soft,
        schedule=[_written(**vars(window)) for window in limit.schedule],
    )
    # "100/day" is a rate, so a daily quota has no short form.
    if len(fields) == 2 and limit.reset in (None, "week", "month"):
        return f"{format_amount(limit.amount)}/{period or limit.reset}"
    return fields


def _present(fields: dict[str, Node]) -> dict[str, Node]:
    return {word: node for word, node in fields.items() if not node.is_null}


def _read(word: str, node: Node) -> Any:
    if word == "soft":
        return node.flag()
    if word in ("amount", "burst") and _EXPONENT.fullmatch(node.text()):
        return float(node.text())  # as programs write numbers; `Limit` checks the range
    with node.blamed():
        check = {"reset": check_reset, "tz": check_zone, "when": str}.get(word, parse_amount)
        return check(node.text())


def _written(**fields: Any) -> dict[str, Any]:
    return {
        word: format_amount(value) if isinstance(value, float) else value
        for word, value in fields.items()
        if value
    }
