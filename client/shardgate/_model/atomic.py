"""A value that any thread may change without a lock.

A lock can be left held by a signal handler that raises, or by a fork, and a finalizer can run
while it is held. Here a change is one indivisible step, which happens or does not.
"""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class Atomic(Generic[T]):
    """Holds values that are never changed in place.

    Each version is a value and a slot for the next version. `dict.setdefault` fills a slot for
    exactly one of any number of rivals.
    """

    __slots__ = ("_recent",)

    def __init__(self, value: T) -> None:
        self._recent: tuple[T, dict[int, Any]] = value, {}

    def get(self) -> T:
        return self._latest()[0]

    def update(self, change: Callable[[T], T]) -> tuple[T, T]:
        """The values before and after. `change` runs again if a rival gets in first."""
        while True:
            before, slot = self._latest()
            version: tuple[T, dict[int, Any]] = change(before), {}
            if slot.setdefault(0, version) is version:
                self._recent = version
                return before, version[0]

    def _latest(self) -> tuple[T, dict[int, Any]]:
        version = self._recent
        while version[1]:
            version = self._recent = version[1][0]
        return version
