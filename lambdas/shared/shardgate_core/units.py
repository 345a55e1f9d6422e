"""Amounts: integer nanotokens in memory, and thousandths of a token in the table.

Format 1 stores only whole thousandths. So a shard rounds whatever it works out for itself to that
grain until it meets a finer amount, which makes it *fine*, and format 2.
"""

from decimal import Decimal
from typing import Final

TOKEN: Final = 10**9
THOUSANDTH: Final = 10**6


def is_fine(amount: int) -> bool:
    return amount % THOUSANDTH != 0


def round_down(amount: int, grain: int) -> int:
    return amount - amount % grain


def round_up(amount: int, grain: int) -> int:
    return amount + -amount % grain


def divide(amount: int, parts: int, grain: int) -> list[int]:
    """As evenly as `grain` allows, the larger parts first."""
    grains, rest = divmod(amount, grain)
    each, remainder = divmod(grains, parts)
    return [(each + (at < remainder)) * grain + rest * (at == 0) for at in range(parts)]


def from_nano(amount: int) -> float:
    return amount / TOKEN if amount % TOKEN else amount // TOKEN


def to_stored(amount: int) -> str:
    if not amount % THOUSANDTH:
        return str(amount // THOUSANDTH)
    whole, fraction = divmod(abs(amount), THOUSANDTH)
    return f"{'-' * (amount < 0)}{whole}.{fraction:06}".rstrip("0")


def from_stored(text: str) -> int:
    try:
        return int(text) * THOUSANDTH
    except ValueError:
        float(text)  # which raises the same error unless it is a number
        numerator, denominator = Decimal(text).as_integer_ratio()
        return numerator * THOUSANDTH // denominator


def to_json(amount: int) -> int | str:
    """JSON's own fractions are floats."""
    return to_stored(amount) if is_fine(amount) else amount // THOUSANDTH


def from_json(cell: object) -> int:
    if isinstance(cell, int) or (isinstance(cell, str) and "." in cell):
        return from_stored(str(cell))
    raise TypeError(f"{cell!r} is not an amount")
