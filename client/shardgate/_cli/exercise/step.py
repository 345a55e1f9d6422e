"""A step sends calls that the limiter's own code has built, and says what it expects of each."""

from collections.abc import Callable

from shardgate_core.effects import Flow
from shardgate_core.state import BucketState
from shardgate_core.table import Table

from .scratch import ScratchKey

Step = Callable[[Table, ScratchKey], Flow[str]]  # it returns a few words on what it saw


class WrongAnswer(Exception):
    pass


def expect(what: str, found: object, expected: object) -> None:
    if found == expected:
        return
    if isinstance(found, BucketState) and isinstance(expected, BucketState):
        for field, *pair in zip(found._fields, found, expected, strict=True):
            expect(f"{field} of {what}", *pair)
    raise WrongAnswer(f"{what}: expected {_describe(expected)}, got {_describe(found)}")


def _describe(value: object) -> str:
    if isinstance(value, BucketState):
        return "an item"
    return "nothing" if value is None else str(value).removesuffix(".0")
