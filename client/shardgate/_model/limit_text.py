"""Limits as people write them: `100/minute`, `90k per min`, `1,000/s`, `5M/month`."""

import re
from decimal import Decimal
from typing import Final

from .validation import suggestion

_UNIT_SECONDS: Final = {"day": 86_400, "hour": 3600, "minute": 60, "second": 1}
_SPELLINGS: Final = {
    "second": ("s", "sec", "secs", "second", "seconds"),
    "minute": ("min", "mins", "minute", "minutes"),
    "hour": ("h", "hr", "hrs", "hour", "hours"),
    "day": ("d", "day", "days"),
    "week": ("w", "wk", "week", "weeks"),
    "month": ("mo", "month", "months"),
}
_UNITS: Final = {word: unit for unit, words in _SPELLINGS.items() for word in words}
_MULTIPLIERS: Final = {"": 1, "k": 10**3, "K": 10**3, "M": 10**6, "B": 10**9, "G": 10**9}
_LONGEST_TEXT: Final = 100

_LIMIT = re.compile(r"(.+?) ?(?:/|\bper\b) ?([0-9]+(?:\.[0-9]+)?)? ?([a-z]+)", re.IGNORECASE)
_AMOUNT = re.compile(r"([0-9]+|[1-9][0-9]{0,2}(?:[,_ '][0-9]{3})+)(\.[0-9]+)? ?([A-Za-z]?)")


def parse_amount(text: str) -> float:
    """A number such as `90k`, `1,000` or `2.5M`."""
    match = _AMOUNT.fullmatch(" ".join(text.split())) if len(text) <= _LONGEST_TEXT else None
    if not match:
        hint = "write decimals with a point, and thousands in groups of three"
        raise ValueError(f"{text[:_LONGEST_TEXT]!r} is not an amount such as 1,000 or 90k: {hint}")
    whole, fraction, suffix = match[1], match[2] or "", match[3]
    if suffix == "m":
        raise ValueError(f"{text!r} is ambiguous: 'm' could be milli or million; write 'M'")
    if suffix not in _MULTIPLIERS:
        raise ValueError(f"{text!r} has an unknown suffix: use k, M or B")
    if not suffix and len(fraction) == 4 and len(whole) <= 3 and int(whole):
        raise ValueError(
            f"{text!r} is ambiguous: the point could mark thousands; write "
            f"{whole}{fraction[1:]} or {whole}{fraction}0"
        )
    amount = Decimal(re.sub("[^0-9]", "", whole) + fraction) * _MULTIPLIERS[suffix]
    return int(amount) if amount == int(amount) else float(amount)


def parse_limit(text: str) -> tuple[float, float | str]:
    """An amount, with its period in seconds or, for a week or a month, its calendar reset."""
    if not isinstance(text, str):
        raise TypeError(f"a limit must be text such as '100/minute', not {type(text).__name__}")
    match = _LIMIT.fullmatch(" ".join(text.split())) if len(text) <= _LONGEST_TEXT else None
    if not match:
        raise ValueError(f"{text[:_LONGEST_TEXT]!r} is not a limit such as '100/minute'")
    amount, count, word = parse_amount(match[1]), Decimal(match[2] or 1), match[3].lower()
    if word == "m":
        raise ValueError(f"{text!r} is ambiguous: 'm' could be minute or month; write either out")
    if word not in _UNITS:
        raise ValueError(f"unknown period {word!r} in {text!r}." + suggestion(word, _SPELLINGS))
    unit = _UNITS[word]
    if unit in _UNIT_SECONDS:
        return amount, float(count * _UNIT_SECONDS[unit])
    if count != 1:
        raise ValueError(
            f"{text!r} is ambiguous: the calendar has no such period; write it in days"
        )
    return amount, unit


def format_amount(amount: float) -> str:
    """Text that `parse_amount` reads back."""
    text = f"{Decimal(repr(amount)).normalize():f}"
    return text + "0" if re.fullmatch(r"[1-9][0-9]{0,2}\.[0-9]{3}", text) else text


def format_period(seconds: float) -> str:
    """Text that `parse_limit` reads back after a slash."""
    unit = next((unit for unit, size in _UNIT_SECONDS.items() if seconds % size == 0), "second")
    count = seconds / _UNIT_SECONDS[unit]
    return unit if count == 1 else f"{Decimal(repr(count)).normalize():f} {unit}s"
