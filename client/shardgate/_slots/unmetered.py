"""The slots that `on_unavailable` has granted, which only this process knows of."""

import weakref

from .._model.atomic import Atomic
from .._model.lru import Lru
from .holding import Holding
from .items import SlotKey

_Holdings = tuple[weakref.ref[Holding], ...]


class UnmeteredSlots:
    """Safe on any thread. A lease that is dropped frees its slots at once."""

    def __init__(self) -> None:
        self._by_key: Lru[SlotKey, Atomic[_Holdings]] = Lru()

    def in_use(self, key: SlotKey) -> int:
        holdings = self._by_key.peek(key)
        return _count(holdings.get()) if holdings else 0

    def take(self, holding: Holding, room: int) -> None:
        """The holding is open as it comes, so that rivals count it, and is closed if refused."""

        def change(holdings: _Holdings) -> _Holdings:
            alive = tuple(ref for ref in holdings if (each := ref()) and each.is_wanted)
            fits = _count(alive) + holding.slots <= room
            return (*alive, own) if fits else alive

        own = weakref.ref(holding)
        _, after = self._by_key.setdefault(holding.key, Atomic(())).update(change)
        holding.is_open = any(ref is own for ref in after)
        holding.is_refused = not holding.is_open
        holding.seen_in_use = holding.cap - room + _count(after)


def _count(holdings: _Holdings) -> int:
    return sum(each.slots for ref in holdings if (each := ref()) and each.is_wanted)
