"""A request's slots, all or none. They are taken before any token, so a refusal spends none."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from shardgate_core.effects import Flow, attempt_all, run_all
from shardgate_core.errors import RateLimiterUnavailable, ShardgateError
from shardgate_core.table import Environment, Table
from shardgate_core.units import TOKEN

from .._model.errors import RateLimitExceeded, RequestTooLarge
from .._model.settings import Settings
from .._policy.chain import Chain, Demand
from .._slots.holding import RETRY_HINT_SECONDS, Holding
from .._slots.items import SlotKey
from .._slots.lanes import Lanes
from .._slots.renewal import Renewal
from .._slots.unmetered import UnmeteredSlots


@dataclass(eq=False, slots=True)
class NoSlot(Exception):
    """`RateLimitExceeded`, with what a waiter needs to know."""

    refused: Holding
    holdings: Sequence[Holding]

    def public(self) -> RateLimitExceeded:
        statuses = [each.status() for each in self.holdings]
        return RateLimitExceeded(RETRY_HINT_SECONDS, statuses)._because(self.refused.cause)


class Slots:
    def __init__(self, env: Environment, settings: Settings) -> None:
        self.lanes = Lanes(env, settings.budget_seconds)
        self._env = env
        self._settings = settings
        self._renewal = Renewal(env, settings.budget_seconds, self.lanes)
        self._unmetered = UnmeteredSlots()

    def wanted(self, chain: Chain, demand: Demand) -> list[Holding]:
        """Yet to be taken. A part of a slot is a whole one."""
        holdings = []
        for cap in chain.caps:
            slots, key = -(-cap.amount(demand) // TOKEN), SlotKey(cap.key, cap.limit.name)
            holding = Holding(
                key, cap.limit, slots, self._env.new_id(), self.lanes.last_in_use(key)
            )
            if slots > holding.cap and not cap.limit.shadow:
                raise RequestTooLarge(
                    f"{slots} is above the cap of {key.limit_name!r} for {cap.key.entity_id!r} on "
                    f"{cap.key.resource!r}, which is {holding.cap}"
                )._because(holding.cause)
            holdings += [holding] if slots else []
        return holdings

    def take(self, holdings: Sequence[Holding], deadline: float) -> Flow[None]:
        """If it raises, those that it got are still held: for `on_unavailable`, or to give up."""
        # A child that is full must not keep taking and freeing its parent's.
        doubtful = [each for each in holdings if each.seen_in_use + each.slots > each.cap]
        for group in (doubtful, [each for each in holdings if each not in doubtful]):
            results = yield from attempt_all([self._take(each, deadline) for each in group])
            _raise_any_failure(results, holdings)

    def confirm(self, table: Table, holdings: Sequence[Holding]) -> Flow[None]:
        """As `take`, for slots that may have lapsed while their request was being decided."""
        enforced = [each for each in holdings if not each.limit.shadow]
        results: list[Exception | None] = []
        while True:
            yield from self._give_up_at_once(list(filter(self._is_displaced, enforced)))
            for lost in [each for each in enforced if not each.is_open]:
                lost.refuse_as_full()
            _raise_any_failure(results, holdings)
            overdue = list(filter(self._renewal.is_overdue, enforced))
            if not overdue:
                return
            if table.calls:
                yield from table.back_off()
            results = yield from attempt_all([self._renewal.renew(table, [x]) for x in overdue])

    def give_up_lapsed(self, holdings: Sequence[Holding]) -> Flow[None]:
        """Before `on_unavailable` decides, as another request may have these by now."""
        now_ms = self._env.now_ms()
        lapsed = [each for each in holdings if each.until_ms <= now_ms or self._is_displaced(each)]
        yield from self._give_up_at_once(lapsed)

    def take_unmetered(self, holdings: Sequence[Holding], *, is_outage: bool) -> list[Holding]:
        """On any thread, for `on_unavailable`. Returns what the request then holds.

        Raises `NoSlot`, and then nothing more is held.
        """
        held = [each if each.is_open else self._grant(each, is_outage) for each in holdings]
        for refusal in _refusals(held):
            self.undo_unmetered(held)
            raise refusal
        return held

    def undo_unmetered(self, holdings: Sequence[Holding]) -> None:
        for holding in holdings:
            holding.is_open &= holding.is_metered

    def adopt(self, holdings: Sequence[Holding]) -> Flow[None]:
        """Renew those of a stored lease, which another process may have taken."""
        for holding in holdings:
            yield from self._renewal.keep(holding, is_new=False)

    def renew(self, holdings: Sequence[Holding], deadline: float) -> Flow[bool]:
        """Whether all are still held."""
        table, wanted = Table(self._env, deadline), [x for x in holdings if not x.is_refused]
        metered = [each for each in wanted if each.is_open and each.is_metered]
        yield from run_all([self._renewal.renew(table, [each]) for each in metered])
        return all(each.is_open for each in wanted)

    def free(self, holdings: Sequence[Holding], deadline: float) -> Flow[None]:
        """Each is freed once. One that cannot be is no longer renewed, so it lapses."""
        held = [each for each in holdings if each.is_open]
        self.let_lapse(held)
        yield from run_all([self.lanes.free(each, deadline) for each in held if each.is_metered])

    def let_lapse(self, holdings: Sequence[Holding]) -> None:
        for holding in holdings:
            holding.is_open = False
            self._renewal.forget(holding)

    def give_up(self, holdings: Sequence[Holding], deadline: float) -> Flow[None]:
        with suppress(ShardgateError):
            yield from self.free(holdings, deadline)

    def _give_up_at_once(self, holdings: Sequence[Holding]) -> Flow[None]:
        """They are freed in the background, as a renewal may have landed."""
        if holdings:
            yield from self.give_up(holdings, deadline=self._env.monotonic())

    def _is_displaced(self, holding: Holding) -> bool:
        """Whether `on_unavailable` may have granted its room while it had lapsed."""
        granted = self._unmetered.in_use(holding.key) if holding.was_revived else 0
        return granted > 0 and granted + self.lanes.last_in_use(holding.key) > holding.cap

    def _grant(self, unanswered: Holding, is_outage: bool) -> Holding:
        """A copy, since a shared write may yet open or close the one that it was asked to take."""
        settings, holding = self._settings, replace(unanswered, is_metered=False, is_open=True)
        room = math.inf if is_outage else holding.cap - self.lanes.last_in_use(holding.key)
        if settings.on_unavailable == "local":
            room = min(room, max(1, round(holding.cap * settings.local_fraction)))
        if room < math.inf:
            self._unmetered.take(holding, int(room))
        # A take may have landed on another thread. Each side looks after it has shown its own.
        in_use = self.lanes.last_in_use(holding.key) + self._unmetered.in_use(holding.key)
        if holding.is_open and not is_outage and in_use > holding.cap:
            holding.refuse_as_full()
        return holding

    def _take(self, holding: Holding, deadline: float) -> Flow[None]:
        before = self._unmetered.in_use(holding.key)
        metered = yield from self.lanes.take(holding, holding.cap - before, deadline)
        # `on_unavailable` may have granted the same room to others while this waited.
        after = self._unmetered.in_use(holding.key)
        if holding.is_open and after > before and metered + after > holding.cap:
            yield from self.give_up([holding], deadline)
            holding.refuse_as_full()
        if holding.is_open:  # at once, as its request may wait long for another cap
            yield from self._renewal.keep(holding)


def _raise_any_failure(results: Sequence[Exception | None], holdings: Sequence[Holding]) -> None:
    """A definite answer outranks silence, which might fail open."""
    errors = [result for result in results if result]
    lasting = [each for each in errors if not isinstance(each, RateLimiterUnavailable)]
    if failures := [*lasting, *_refusals(holdings), *errors]:
        raise failures[0]


def _refusals(holdings: Sequence[Holding]) -> list[NoSlot]:
    return [NoSlot(x, holdings) for x in holdings if x.is_refused and not x.limit.shadow]
