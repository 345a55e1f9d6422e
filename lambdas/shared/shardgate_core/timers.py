"""Timers for whoever drives a scheduler, on a clock that it supplies."""

import heapq
import itertools
from collections.abc import Callable
from typing import Any, Final, Protocol

Cancel = Callable[[], object]

_FEWEST_TO_SWEEP: Final = 1024


class Timers(Protocol):
    def monotonic(self) -> float: ...

    def call_later(self, seconds: float, callback: Callable[[], None]) -> Cancel:
        """Never from within this method. With no delay, after the events that are waiting."""


class TimerQueue:
    """`Timers` for a loop that sleeps for `seconds_to_next()` and then calls `run_due()`."""

    def __init__(self, monotonic: Callable[[], float]) -> None:
        self.monotonic = monotonic
        # Each is (when, order, callbacks). Cancelling empties the list, and leaves the entry.
        self._heap: list[tuple[float, int, list[Any]]] = []
        self._order = itertools.count()
        self._sweep_at = _FEWEST_TO_SWEEP

    def call_later(self, seconds: float, callback: Callable[[], None]) -> Cancel:
        if len(self._heap) >= self._sweep_at:
            self._heap = sorted(entry for entry in self._heap if entry[2])
            self._sweep_at = max(_FEWEST_TO_SWEEP, 2 * len(self._heap))
        pending = [callback]
        heapq.heappush(self._heap, (self.monotonic() + seconds, next(self._order), pending))
        return pending.clear

    def seconds_to_next(self) -> float | None:
        """None if no timer is set."""
        heap = self._heap
        while heap and not heap[0][2]:
            heapq.heappop(heap)
        return max(0.0, heap[0][0] - self.monotonic()) if heap else None

    def run_due(self) -> None:
        """Those that the callbacks set wait for the next round, however short they are."""
        now, due = self.monotonic(), []
        while self._heap and self._heap[0][0] <= now:
            due.append(heapq.heappop(self._heap)[2])
        for pending in due:
            if pending:
                pending.pop()()
