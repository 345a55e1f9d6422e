"""Prepay: a process with steady demand debits a block ahead and serves from it.

DynamoDB granted every token in a block, so this is not admission from the cache. A token is used at
most `prepay_seconds` after it was debited, and what is left then goes back.

Callers spend from a block on their own threads. Ordering and returning blocks are flows.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Final

from shardgate_core.arithmetic import balances
from shardgate_core.effects import Flow, Signal, Spawn, Wait, attempt_all
from shardgate_core.state import Amounts
from shardgate_core.table import Environment

from .._bucket.lanes import Lanes
from .._bucket.receipts import Order, Receipt, Trace, less, sum_amounts
from .._bucket.repository import View
from .._model.atomic import Atomic
from .._model.lru import Lru
from .._model.settings import Settings
from .._policy.chain import Link
from .request import Holding

_STEADY_REQUESTS: Final = 8  # within one horizon; also how often to think of another block
_SMALLEST_BLOCK_REQUESTS: Final = 4
_BALANCE_FRACTION: Final = 0.1  # the most of a shard's balance that one block takes


@dataclass(eq=False)
class _Block:
    receipt: Receipt
    left: Atomic[Amounts]  # emptied, names and all, when the rest goes back
    ordered_ms: int
    until_ms: int
    deadline: float  # by the monotonic clock too, whichever ends it first
    end_early: Signal[None] = field(default_factory=Signal)

    def spend(self, amounts: Amounts) -> bool:
        def change(left: Amounts) -> Amounts:
            for name, amount in amounts.items():
                if left.get(name, -1) < amount:
                    return left
            return less(left, amounts)

        before, after = self.left.update(change)
        return after is not before

    def put_back(self, amounts: Amounts) -> None:
        self.left.update(lambda left: left and sum_amounts([left, amounts]))


@dataclass
class _Purse:
    since_ms: int
    requests: int = 0
    demand: dict[str, int] = field(default_factory=dict)
    uncounted: deque[tuple[Amounts, int]] = field(default_factory=deque)  # each with its time
    blocks: tuple[_Block, ...] = ()
    is_counting: bool = False
    is_ordering: bool = False


class Prepay:
    def __init__(self, env: Environment, settings: Settings, lanes: Lanes) -> None:
        self._env = env
        self._settings = settings
        self._lanes = lanes
        self._horizon_ms = round(settings.prepay_seconds * 1000)
        self._purses: Lru[Link, _Purse] = Lru()
        self._open_blocks: dict[_Block, Signal[None]] = {}

    def cover_all(self, holdings: Sequence[Holding], now_ms: int) -> bool:
        """On any thread. Pay for every holding from blocks, or for none."""
        spent: list[tuple[Holding, _Block]] = []
        for holding in holdings:
            block = self._spend(holding, now_ms)
            if block is None:
                for earlier, its_block in spent:
                    its_block.put_back(earlier.amounts)
                return False
            spent.append((holding, block))
        for holding, block in spent:
            state, terms, _, counter_prefix = block.receipt
            holding.receipts = [Receipt(state, terms, holding.amounts, counter_prefix)]
            holding.reading = holding.last_seen(now_ms)
        return True

    def note_demand(self, holding: Holding, now_ms: int) -> Flow[None] | None:
        """On any thread. Now and then it returns a flow to start, which may order a block."""
        purse = self._purses.peek(holding.link)
        if purse is None:
            return None
        purse.uncounted.append((holding.amounts, now_ms))
        if purse.is_counting or len(purse.uncounted) < _STEADY_REQUESTS:
            return None
        purse.is_counting = True
        return self._restock(holding.link, holding.view, purse)

    def cover(self, holding: Holding, now_ms: int) -> Flow[bool]:
        """Pay for a holding from a block, if one covers it. This never waits."""
        purse = self._purses.get(holding.link) or self._purses.put(holding.link, _Purse(now_ms))
        purse.is_counting = False  # the caller that set it may have been interrupted
        is_covered = self.cover_all([holding], now_ms)
        if restock := self.note_demand(holding, now_ms):
            yield Spawn(restock)
        return is_covered

    def return_all(self, deadline: float) -> Flow[None]:
        def wait(returned: Signal[None]) -> Flow[None]:
            yield Wait(returned, deadline)

        for block in self._open_blocks:
            block.end_early.set(None)
        yield from attempt_all([wait(returned) for returned in self._open_blocks.values()])

    def _spend(self, holding: Holding, now_ms: int) -> _Block | None:
        purse, monotonic = self._purses.peek(holding.link), self._env.monotonic()
        for block in purse.blocks if purse else ():
            is_valid = block.ordered_ms <= now_ms < block.until_ms and monotonic < block.deadline
            if is_valid and block.spend(holding.amounts):
                return block
        return None

    def _restock(self, link: Link, view: View, purse: _Purse) -> Flow[None]:
        purse.is_counting = False
        for _ in range(len(purse.uncounted)):
            self._count(purse, *purse.uncounted.popleft())
        if purse.is_ordering or purse.requests < _STEADY_REQUESTS:
            return
        if order := self._next_block(purse, view, self._env.now_ms()):
            yield from self._order_block(link, purse, order)

    def _count(self, purse: _Purse, amounts: Amounts, now_ms: int) -> None:
        age_ms = now_ms - purse.since_ms
        if abs(age_ms) > 2 * self._horizon_ms:
            purse.since_ms, purse.requests, purse.demand = now_ms, 0, {}
        elif age_ms > self._horizon_ms:  # keep the rate, and let the older half go
            purse.since_ms, purse.requests = now_ms - age_ms // 2, purse.requests // 2
            purse.demand = {name: total // 2 for name, total in purse.demand.items()}
        purse.requests += 1
        for name, amount in amounts.items():
            purse.demand[name] = purse.demand.get(name, 0) + amount

    def _next_block(self, purse: _Purse, view: View, now_ms: int) -> Order | None:
        """An order for as much as was asked lately, once less than half of that is left."""
        soon_ms = now_ms + self._horizon_ms // 8
        left = sum_amounts(block.left.get() for block in purse.blocks if block.until_ms > soon_ms)
        if not view.last or all(2 * left.get(n, -1) >= total for n, total in purse.demand.items()):
            return None
        fraction = 1.0
        for name, held in balances(next(iter(view.last.values())), now_ms).items():
            if purse.demand.get(name):
                fraction = min(fraction, held * _BALANCE_FRACTION / purse.demand[name])
        requests = int(purse.requests * fraction)
        size = {name: total * requests // purse.requests for name, total in purse.demand.items()}
        if requests < _SMALLEST_BLOCK_REQUESTS or all(2 * left.get(n, -1) >= size[n] for n in size):
            return None
        deadline = self._env.monotonic() + self._settings.budget_seconds
        return Order(size, "", deadline, Trace(), requests=requests)

    def _order_block(self, link: Link, purse: _Purse, order: Order) -> Flow[None]:
        env = self._env
        ordered_ms, deadline = env.now_ms(), env.monotonic() + self._settings.prepay_seconds
        order.counter_prefix = link.counter_prefix
        purse.is_ordering = True
        outcome = yield from self._lanes.debit(link.spec, order)
        purse.is_ordering = False
        if outcome is not None:
            purse.requests, purse.demand = 0, {}
            return
        for receipt in order.receipts:
            until_ms = min(ordered_ms + self._horizon_ms, receipt.state.boundary_ms)
            block = _Block(receipt, Atomic(receipt.amounts), ordered_ms, until_ms, deadline)
            self._open_blocks[block] = Signal()
            purse.blocks += (block,)
            yield Spawn(self._return_rest(link, purse, block))

    def _return_rest(self, link: Link, purse: _Purse, block: _Block) -> Flow[None]:
        yield Wait(block.end_early, block.deadline)
        purse.blocks = tuple(other for other in purse.blocks if other is not block)
        left, _ = block.left.update(lambda _: {})
        deadline = self._env.monotonic() + self._settings.budget_seconds
        rest = block.receipt._replace(amounts=left)
        yield from self._lanes.give_back_quietly(link.spec, [rest], deadline)
        self._open_blocks.pop(block).set(None)
