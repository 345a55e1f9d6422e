"""Coalescing: while a write to a bucket is in flight, whatever follows queues and leaves as one.

A lone caller waits for nothing. The flush belongs to the scheduler, not to the first caller, and
each caller waits only until its own deadline. Debits and refunds have a lane each, so that a
refused batch holds up no refund.
"""

import logging
from collections.abc import Callable
from functools import partial
from typing import Final, NamedTuple

from shardgate_core.effects import Flow, Signal, Spawn, Wait
from shardgate_core.errors import RateLimiterUnavailable, ShardgateError
from shardgate_core.keys import BucketKey

from .._policy.spec import BucketSpec
from .batch import Debit
from .bucket import Bucket
from .reading import Refusal
from .receipts import Order, Receipt
from .refund import refund

logger = logging.getLogger("shardgate")

_GRACE_SECONDS: Final = 0.005


class _Return(NamedTuple):
    receipts: list[Receipt]
    done: Signal[Exception | None]


class Lanes:
    def __init__(
        self, open_bucket: Callable[[BucketSpec, float], Bucket], new_deadline: Callable[[], float]
    ) -> None:
        self._open_bucket = open_bucket
        self._new_deadline = new_deadline
        self._debits: dict[BucketSpec, list[Order]] = {}
        self._returns: dict[BucketKey, list[_Return]] = {}

    @property
    def is_idle(self) -> bool:
        return not (self._debits or self._returns)

    def debit(self, spec: BucketSpec, order: Order) -> Flow[Refusal | Exception | None]:
        """None if the order was granted. One that is granted too late is given back."""
        if spec not in self._debits:
            self._debits[spec] = []
            yield Spawn(self._flush_debits(spec))
        self._debits[spec].append(order)
        # A moment's grace lets a flush that ends at the same deadline say what went wrong.
        yield Wait(order.done, order.deadline + _GRACE_SECONDS)
        if order.done.is_set:
            return order.done.value
        order.abandoned = True
        return RateLimiterUnavailable(f"no answer in time for {spec.key.entity_id!r}")

    def give_back(self, spec: BucketSpec, receipts: list[Receipt], deadline: float) -> Flow[None]:
        """Refund. Past `deadline` this raises, but the refund goes on for its own `timeout`."""
        if not any(any(receipt.amounts.values()) for receipt in receipts):
            return
        if spec.key not in self._returns:
            self._returns[spec.key] = []
            yield Spawn(self._flush_returns(spec))
        done: Signal[Exception | None] = Signal()
        self._returns[spec.key].append(_Return(receipts, done))
        if not (yield Wait(done, deadline)):
            raise RateLimiterUnavailable(
                f"no answer in time to a refund for {spec.key.entity_id!r}"
            )
        if done.value is not None:
            raise done.value

    def give_back_quietly(
        self, spec: BucketSpec, receipts: list[Receipt], deadline: float
    ) -> Flow[None]:
        try:  # noqa: SIM105
            yield from self.give_back(spec, receipts, deadline)
        except ShardgateError:
            pass  # the flush has logged it, or is still at work

    def _give_back_in_its_own_time(self, spec: BucketSpec, receipts: list[Receipt]) -> Flow[None]:
        return self.give_back_quietly(spec, receipts, self._new_deadline())

    def _flush_debits(self, spec: BucketSpec) -> Flow[None]:
        give_back = partial(self._give_back_in_its_own_time, spec)
        try:
            while orders := self._debits[spec]:
                self._debits[spec] = []
                bucket = self._open_bucket(spec, max(order.deadline for order in orders))
                yield from Debit(bucket, orders, give_back).run()
                if late := [r for order in orders if order.is_unclaimed for r in order.receipts]:
                    yield Spawn(give_back(late))
        finally:
            del self._debits[spec]

    def _flush_returns(self, spec: BucketSpec) -> Flow[None]:
        try:
            while returns := self._returns[spec.key]:
                self._returns[spec.key] = []
                failure = None
                try:
                    bucket = self._open_bucket(spec, self._new_deadline())
                    yield from refund(bucket, [r for entry in returns for r in entry.receipts])
                except Exception as error:
                    logger.warning("dropped a refund to %r: %s", spec.key, error)
                    failure = error
                for entry in returns:
                    entry.done.set(failure)
        finally:
            del self._returns[spec.key]
