"""The queue in which requests wait, not yet begun, while the process has no room for more calls.

Entities take turns, so a flood from one delays the others by one turn a round. Requests of an
entity for the same buckets will share their writes, so they share a turn too.
"""

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Final

from shardgate_core.effects import Flow, HasRoom, Signal, Spawn, Wait, WaitForRoom
from shardgate_core.errors import RateLimiterUnavailable

from ..policy.chain import Ask

# A request that took longer to get here came through a backlog, which is no fair queue.
_PROMPT_SECONDS: Final = 0.01
_MOST_REQUESTS_PER_TURN: Final = 256
# More than any process serves in a second, so those beyond it would only wait to be dropped.
_WAITING_PER_SECOND_OF_BUDGET: Final = 5000
_FEWEST_WAITING: Final = 1000
# A request begins only with this many times the time that recent ones took.
_SAFETY_FACTOR: Final = 1.25
_LARGEST_MARGIN_OF_BUDGET: Final = 0.75


@dataclass(eq=False, slots=True)
class _Turn:
    ask: Ask
    called: Signal[None] = field(default_factory=Signal)


@dataclass(slots=True)
class _Line:
    """One entity's turns, oldest first, and for each ask the one that others may still join."""

    turns: OrderedDict[_Turn, None] = field(default_factory=OrderedDict)
    joinable: dict[Ask, _Turn] = field(default_factory=dict)


class Turns:
    def __init__(self, monotonic: Callable[[], float], budget_seconds: float) -> None:
        self._monotonic = monotonic
        self._budget_seconds = budget_seconds
        self._most_waiting = max(_FEWEST_WAITING, _WAITING_PER_SECOND_OF_BUDGET * budget_seconds)
        self._lines: OrderedDict[str, _Line] = OrderedDict()
        self._waiting = 0
        self._is_calling = False
        self._usual_seconds = 0.0

    def take(self, ask: Ask, arrived: float, deadline: float) -> Flow[None]:
        """Return when the request may begin. Raise if it could no longer finish by `deadline`."""
        is_prompt = self._monotonic() - arrived < _PROMPT_SECONDS
        if is_prompt and not self._lines and (yield HasRoom()):
            return
        # The second half of the queue is kept for the entities that have nothing in it.
        if self._waiting >= self._most_waiting * (1 if ask.entity_id in self._lines else 2):
            raise _overloaded()
        turn = self._join(ask)
        if not self._is_calling:
            self._is_calling = True
            yield Spawn(self._call_turns())
        self._waiting += 1
        was_called = yield Wait(turn.called, deadline)
        self._waiting -= 1
        if not (turn.called.is_set or turn.called.waiters):
            self._remove(turn)
        if not was_called or deadline - self._monotonic() <= self._margin_seconds():
            raise _overloaded()

    def note_duration(self, seconds: float) -> None:
        """Of a request, from its turn to its end. The estimate rises quickly and falls slowly."""
        weight = 0.2 if seconds > self._usual_seconds else 0.02
        self._usual_seconds += weight * (seconds - self._usual_seconds)

    def _margin_seconds(self) -> float:
        most_seconds = _LARGEST_MARGIN_OF_BUDGET * self._budget_seconds
        return min(_SAFETY_FACTOR * self._usual_seconds, most_seconds)

    def _join(self, ask: Ask) -> _Turn:
        line = self._lines.get(ask.entity_id) or self._lines.setdefault(ask.entity_id, _Line())
        turn = line.joinable.get(ask)
        if turn is None or len(turn.called.waiters) >= _MOST_REQUESTS_PER_TURN:
            turn = line.joinable[ask] = _Turn(ask)
            line.turns[turn] = None
        return turn

    def _remove(self, turn: _Turn) -> None:
        line = self._lines[turn.ask.entity_id]
        del line.turns[turn]
        if line.joinable.get(turn.ask) is turn:
            del line.joinable[turn.ask]
        if not line.turns:
            del self._lines[turn.ask.entity_id]

    def _call_turns(self) -> Flow[None]:
        while self._lines:
            yield WaitForRoom()
            if self._lines:
                entity_id, line = next(iter(self._lines.items()))
                self._lines.move_to_end(entity_id)
                turn = next(iter(line.turns))
                self._remove(turn)
                turn.called.set(None)
        self._is_calling = False


def _overloaded() -> RateLimiterUnavailable:
    return RateLimiterUnavailable("this process is overloaded: the request got no turn in time")
