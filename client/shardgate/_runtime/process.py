"""Telling this process from the one that it was forked from."""

import os
from collections.abc import Callable
from typing import Generic, TypeVar

from .._model.atomic import Atomic

T = TypeVar("T")
ProcessId = tuple[int, int]

_forks = 0


def process_id() -> ProcessId:
    """Neither part is enough: uWSGI forks without Python's hooks, and a pid can be used again."""
    return os.getpid(), _forks


class PerProcess(Generic[T]):
    """Something that is made on first use, and again in each forked child.

    Threads that come at once may each make one, and all get the same. So `make` must be cheap, and
    start nothing.
    """

    def __init__(self, make: Callable[[], T], is_broken: Callable[[T], bool]) -> None:
        self._make = make
        self._is_broken = is_broken
        self._current: Atomic[tuple[ProcessId, T] | None] = Atomic(None)

    def get(self) -> T:
        current = self._current.get()
        if current and current[0] == process_id() and not self._is_broken(current[1]):
            return current[1]
        self._current.update(lambda now: (process_id(), self._make()) if now is current else now)
        return self.get()


def _count_fork() -> None:
    global _forks
    _forks += 1


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_count_fork)
