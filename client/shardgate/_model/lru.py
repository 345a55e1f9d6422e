"""A mapping that forgets what was used longest ago."""

from collections import OrderedDict
from typing import Final, Generic, TypeVar

K = TypeVar("K")
V = TypeVar("V")

CACHE_ENTRIES: Final = 10_000


class Lru(Generic[K, V]):
    """`peek` is for any thread. So is `setdefault`, if keys hash without running Python code."""

    def __init__(self) -> None:
        self._entries: OrderedDict[K, V] = OrderedDict()

    def __len__(self) -> int:
        return len(self._entries)

    def peek(self, key: K) -> V | None:
        return self._entries.get(key)

    def get(self, key: K) -> V | None:
        value = self._entries.get(key)
        if value is not None:
            self._entries.move_to_end(key)
        return value

    def put(self, key: K, value: V) -> V:
        self._entries[key] = value
        self._touch(key)
        return value

    def setdefault(self, key: K, value: V) -> V:
        value = self._entries.setdefault(key, value)
        self._touch(key)
        return value

    def _touch(self, key: K) -> None:
        try:
            self._entries.move_to_end(key)
        except KeyError:  # another thread has just pushed it out
            return
        if len(self._entries) > CACHE_ENTRIES:
            self._entries.popitem(last=False)
