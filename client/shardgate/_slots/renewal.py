"""Keeping the slots of open leases. One write renews all that this process holds of an item."""

import logging
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Final

from shardgate_core.effects import Flow, Signal, Spawn, Wait
from shardgate_core.errors import ShardgateError
from shardgate_core.table import Environment, Table

from . import items
from .holding import Holding
from .items import MOST_HOLDERS_IN_A_WRITE, SlotKey
from .lanes import Lanes

logger = logging.getLogger("shardgate")

# Of `hold_seconds`.
_INTERVAL: Final = 1 / 3
_INTERVAL_IF_IN_DOUBT: Final = 1 / 20  # after a failure, or if another process took the slot


@dataclass(slots=True)
class _Kept:
    """Of one item and one `hold_seconds`."""

    holdings: dict[int, weakref.ref[Holding]] = field(default_factory=dict)
    wake: Signal[None] = field(default_factory=Signal)
    wake_at: float = 0

    def open_holdings(self) -> list[Holding]:
        found = [each for ref in self.holdings.values() if (each := ref()) and each.is_wanted]
        self.holdings = {id(each): self.holdings[id(each)] for each in found}
        return found


class Renewal:
    def __init__(self, env: Environment, budget_seconds: float, lanes: Lanes) -> None:
        self._env = env
        self._budget_seconds = budget_seconds
        self._lanes = lanes
        self._kept: dict[tuple[SlotKey, int], _Kept] = {}

    def keep(self, holding: Holding, *, is_new: bool = True) -> Flow[None]:
        # A take's expiry is fixed before its retries, so some of the hold may have gone by.
        due_in = _INTERVAL - self._part_gone(holding) if is_new else _INTERVAL_IF_IN_DOUBT
        self._put_off(holding, due_in)
        group = holding.key, holding.hold_ms
        if group not in self._kept:
            self._kept[group] = _Kept()
            yield Spawn(self._renew_while_held(group))
        kept = self._kept[group]
        kept.holdings[id(holding)] = weakref.ref(holding)
        if holding.renew_at < kept.wake_at:
            kept.wake.set(None)

    def forget(self, holding: Holding) -> None:
        """So that no timer outlasts the last slot."""
        if kept := self._kept.get((holding.key, holding.hold_ms)):
            kept.holdings.pop(id(holding), None)
            if not kept.holdings:
                kept.wake.set(None)

    def is_overdue(self, holding: Holding) -> bool:
        """Whether it could lapse before its next renewal."""
        return holding.is_open and self._part_gone(holding) > 1 - _INTERVAL

    def renew(self, table: Table, holdings: Sequence[Holding]) -> Flow[None]:
        """Of one item and one `hold_seconds`. Those that the item no longer has are closed."""
        key, until_ms = holdings[0].key, self._env.now_ms() + holdings[0].hold_ms
        while holdings:
            some, rest = holdings[:MOST_HOLDERS_IN_A_WRITE], holdings[MOST_HOLDERS_IN_A_WRITE:]
            holder_ids = sorted({each.holder_id for each in some})
            asked_at = self._env.monotonic()
            holders = yield from items.renew(table, key, holder_ids, until_ms)
            freed_since = {each.holder_id for each in some if each.is_freed}
            holders = {i: each for i, each in holders.items() if i not in freed_since}
            in_use = self._lanes.note(key, holders, holder_ids, asked_at=asked_at)
            for each in some:
                each.seen_in_use = in_use
                each.is_open &= each.holder_id in holders
                if each.is_open:
                    each.was_revived |= each.until_ms <= self._env.now_ms()
                    each.until_ms = max(each.until_ms, holders[each.holder_id].until_ms)
            due = [each for each in some if each.is_open and each.until_ms < until_ms]
            holdings = [*due, *rest]

    def _renew_while_held(self, group: tuple[SlotKey, int]) -> Flow[None]:
        """No holding is named while it waits, or a lease that was dropped would live on."""
        kept = self._kept[group]
        try:
            while due_at := min((each.renew_at for each in kept.open_holdings()), default=None):
                kept.wake, kept.wake_at = Signal(), due_at
                if not (yield Wait(kept.wake, due_at)):
                    yield from self._renew_all(kept.open_holdings())
        finally:
            del self._kept[group]

    def _renew_all(self, holdings: list[Holding]) -> Flow[None]:
        if not holdings:
            return
        for holding in holdings:
            self._put_off(holding, _INTERVAL)
        try:
            yield from self.renew(self._new_table(holdings[0]), holdings)
        except ShardgateError as error:
            logger.warning("could not renew the slots of %r: %s", holdings[0].key.bucket, error)
            for holding in holdings:
                self._put_off(holding, _INTERVAL_IF_IN_DOUBT)

    def _new_table(self, holding: Holding) -> Table:
        """Nothing is sent long after its lease was last seen to be alive."""
        seconds = min(self._budget_seconds, holding.hold_ms / 1000 * _INTERVAL)
        return Table(self._env, self._env.monotonic() + seconds)

    def _part_gone(self, holding: Holding) -> float:
        return max(0, 1 - (holding.until_ms - self._env.now_ms()) / holding.hold_ms)

    def _put_off(self, holding: Holding, part_of_hold: float) -> None:
        holding.renew_at = self._env.monotonic() + holding.hold_ms / 1000 * part_of_hold
