"""Limits as people write them: `100/minute`, `90k per min`, `5r/s`, `5M tokens a month`."""

import re
from decimal import Decimal
from typing import Final

from .validation import suggestion

_UNIT_SECONDS: Final = {"day": 86_400, "hour": 3600, "minute": 60, "second": 1}
_FIXED_SECONDS: Final[dict[str, int | Decimal]] = {**_UNIT_SECONDS, "millisecond": Decimal("0.001")}
_SPELLINGS: Final = {
    "millisecond": ("ms", "msec", "msecs", "millis", "millisecond", "milliseconds"),
    "second": ("s", "sec", "secs", "second", "seconds"),
    "minute": ("min", "mins", "minute", "minutes"),
    "hour": ("h", "hr", "hrs", "hour", "hours"),
    "day": ("d", "day", "days"),
    "week": ("w", "wk", "wks", "week", "weeks"),
    "month": ("mo", "mos", "month", "months"),
    "quarter": ("qtr", "quarter", "quarters"),
    "year": ("y", "yr", "yrs", "year", "years"),
}
_UNITS: Final = {word: unit for unit, words in _SPELLINGS.items() for word in words}
_MULTIPLIERS: Final = {"": 1, "k": 10**3, "K": 10**3, "M": 10**6, "B": 10**9, "G": 10**9}
_NUMBER_WORDS: Final = {"thousand": 10**3, "million": 10**6, "billion": 10**9}
_LONGEST_TEXT: Final = 100

# What is counted. Only known words are passed over, as another may scale the amount: "5 MB/s".
_NOUN: Final = (
    "r|(?:req|request|call|api call|hit|token|tok|message|msg|op|operation|event|time|credit|unit"
    "|attempt|job|task|email|login|transaction|point|item)s?|query|queries"
)
_PER: Final = r"(?:/|\b(?:per|an?|each|every)\b)"
_COUNT: Final = r"[0-9]+(?:\.[0-9]+)?"
_ABBREVIATED_UNITS: Final = {"s": "second", "m": "minute", "h": "hour", "d": "day"}
_ANY_CASE: Final = re.IGNORECASE | re.ASCII

_LIMIT = re.compile(
    rf"([^/]+?)(?: ?(?<![a-z])(?:{_NOUN}))? ?{_PER} ?({_COUNT})? ?([a-z]+)", _ANY_CASE
)
# "60 rpm", "90k TPM" and "5 qps"; and nginx's "30r/m", in which "m" can only be a minute.
_ABBREVIATED = re.compile(r"(.+?)(?: ?[rqt]p|(?<=[0-9])r/)([smhd])", _ANY_CASE)
_PERIOD: Final = rf"(?:{_PER}[ 0-9.]*[a-z]|[rqt]p[smhd]\b)"
_SEVERAL = re.compile(rf"{_PERIOD}.*[0-9].*{_PERIOD}", _ANY_CASE)
_DURATION = re.compile(rf"({_COUNT}) ?([a-z]+)", _ANY_CASE)
_AMOUNT = re.compile(
    r"([0-9]+|[1-9][0-9]{0,2}(?:[,_ '][0-9]{3})+)(\.[0-9]+)? ?([A-Za-z]+(?: [A-Za-z]+)*)?"
)


def parse_amount(text: str) -> float:
    """A number such as `90k`, `1,000` or `2.5M`."""
    match = _AMOUNT.fullmatch(" ".join(text.split())) if len(text) <= _LONGEST_TEXT else None
    if not match:
        hint = "write decimals with a point, and thousands in groups of three"
        raise ValueError(f"{text[:_LONGEST_TEXT]!r} is not an amount such as 1,000 or 90k: {hint}")
    whole, fraction, suffix = match[1], match[2] or "", match[3] or ""
    if suffix == "m":
        raise ValueError(f"{text!r} is ambiguous: 'm' could be milli or million; write 'M'")
    multiplier = _MULTIPLIERS.get(suffix) or _NUMBER_WORDS.get(suffix.lower())
    if multiplier is None:
        raise ValueError(
            f"{text!r} has an unknown suffix, {suffix!r}: use k, M or B, and leave out any unit"
        )
    if not suffix and len(fraction) == 4 and len(whole) <= 3 and int(whole):
        raise ValueError(
            f"{text!r} is ambiguous: the point could mark thousands; write "
            f"{whole}{fraction[1:]} or {whole}{fraction}0"
        )
    amount = Decimal(re.sub("[^0-9]", "", whole) + fraction) * multiplier
    return int(amount) if amount == int(amount) else float(amount)


def parse_limit(text: str) -> tuple[float, float | str]:
    """An amount, with its period in seconds or, from a week up, its unit of the calendar."""
    if not isinstance(text, str):
        raise TypeError(f"a limit must be text such as '100/minute', not {type(text).__name__}")
    words = " ".join(text.split()) if len(text) <= _LONGEST_TEXT else ""
    if _SEVERAL.search(words):
        raise ValueError(f"{text!r} is several limits: state each apart, under a name of its own")
    if "burst" in words.lower():
        raise ValueError(
            f"{text!r} has a burst, which the short form cannot state: pass burst= to Limit.per(), "
            "or write {amount: 10, period: second, burst: 20} in a file or on the command line"
        )
    if match := _ABBREVIATED.fullmatch(words):
        return parse_amount(match[1]), _UNIT_SECONDS[_ABBREVIATED_UNITS[match[2].lower()]]
    if not (match := _LIMIT.fullmatch(words)):
        raise ValueError(f"{text[:_LONGEST_TEXT]!r} is not a limit such as '100/minute'")
    amount, count, unit = parse_amount(match[1]), Decimal(match[2] or 1), _unit(match[3], text)
    if count == 1 and unit not in _FIXED_SECONDS:
        return amount, unit
    return amount, float(_seconds(count, unit, text))


def parse_duration(text: str) -> Decimal | None:
    """The seconds in "5 hours" or "2w". None for text that is not a number and a word."""
    match = _DURATION.fullmatch(text) if len(text) <= _LONGEST_TEXT else None
    if not match:
        return None
    count, unit = Decimal(match[1]), _unit(match[2], text)
    return _seconds(7 * count, "day", text) if unit == "week" else _seconds(count, unit, text)


def _unit(word: str, text: str) -> str:
    word = word.lower()
    if word == "m":
        raise ValueError(f"{text!r} is ambiguous: 'm' could be minute or month; write either out")
    if word not in _UNITS:
        raise ValueError(f"unknown period {word!r} in {text!r}." + suggestion(word, _SPELLINGS))
    return _UNITS[word]


def _seconds(count: Decimal, unit: str, text: str) -> Decimal:
    if unit not in _FIXED_SECONDS:
        raise ValueError(
            f"{text!r} is ambiguous: the calendar has no such period; write it in days"
        )
    return count * _FIXED_SECONDS[unit]


def format_amount(amount: float) -> str:
    """Text that `parse_amount` reads back."""
    text = f"{Decimal(repr(amount)).normalize():f}"
    return text + "0" if re.fullmatch(r"[1-9][0-9]{0,2}\.[0-9]{3}", text) else text


def format_period(seconds: float) -> str:
    """Text that `parse_limit` reads back after a slash."""
    unit = next((unit for unit, size in _UNIT_SECONDS.items() if seconds % size == 0), "second")
    count = seconds / _UNIT_SECONDS[unit]
    return unit if count == 1 else f"{Decimal(repr(count)).normalize():f} {unit}s"
