"""All that the layers above do to a bucket: withdraw, refund, or look.

While a write to a bucket is in flight, whatever follows waits in its lane and leaves as one batch.
A lone caller waits for nothing. A lane is a flow of its own, not its first caller's, and a caller
waits only until its own deadline. Refunds have a lane apart, so that a refused batch holds up none.
"""

import logging
from collections.abc import Sequence
from functools import partial
from typing import Final, NamedTuple

from shardgate_core.effects import Flow, Signal, Spawn, Wait
from shardgate_core.errors import RateLimiterUnavailable
from shardgate_core.keys import BucketKey
from shardgate_core.table import Environment, Table

from .._model.settings import Settings
from .._policy.cache import PolicyLoader
from .._policy.spec import BucketSpec
from .batch import Batch
from .bucket import Bucket
from .receipts import Receipt
from .refund import Refunded, refund
from .repository import Repository
from .withdrawals import Result, Withdrawal

logger = logging.getLogger("shardgate")

# A moment's grace lets a batch that ends at the same deadline say what went wrong.
_GRACE_SECONDS: Final = 0.005


class _Refund(NamedTuple):
    receipts: Sequence[Receipt]
    done: Signal[Refunded]


class Buckets:
    def __init__(self, env: Environment, settings: Settings, loader: PolicyLoader) -> None:
        self.repository = Repository(settings.rejection_cache_ttl, env.rng)
        self._env = env
        self._settings = settings
        self._loader = loader
        self._withdrawal_lanes: dict[BucketSpec, list[Withdrawal]] = {}
        self._refund_lanes: dict[BucketKey, list[_Refund]] = {}

    @property
    def is_idle(self) -> bool:
        return not (self._withdrawal_lanes or self._refund_lanes)

    def new_deadline(self) -> float:
        return self._env.monotonic() + self._settings.budget_seconds

    def open(self, spec: BucketSpec, deadline: float) -> Bucket:
        table = Table(self._env, deadline)
        return Bucket(table, spec, self._settings, self.repository, self._loader)

    def withdraw(self, spec: BucketSpec, withdrawal: Withdrawal) -> Flow[Result]:
        if spec not in self._withdrawal_lanes:
            self._withdrawal_lanes[spec] = []
            yield Spawn(self._serve_withdrawals(spec))
        self._withdrawal_lanes[spec].append(withdrawal)
        yield Wait(withdrawal.done, withdrawal.deadline + _GRACE_SECONDS)
        if withdrawal.done.is_set:
            return withdrawal.done.value
        withdrawal.is_abandoned = True
        late = RateLimiterUnavailable(f"no answer in time for {spec.key.entity_id!r}")
        return Result(withdrawal.kept, late)

    def refund(self, spec: BucketSpec, receipts: Sequence[Receipt]) -> Flow[Signal[Refunded]]:
        """Begin one. It has a `timeout` of its own, however long anyone waits for the signal."""
        if spec.key not in self._refund_lanes:
            self._refund_lanes[spec.key] = []
            yield Spawn(self._serve_refunds(spec))
        done: Signal[Refunded] = Signal()
        self._refund_lanes[spec.key].append(_Refund(receipts, done))
        return done

    def give_back(
        self, spec: BucketSpec, receipts: Sequence[Receipt], deadline: float | None = None
    ) -> Flow[None]:
        """Refund what nobody was given. If that fails, its lane has logged it."""
        if any(any(receipt.amounts.values()) for receipt in receipts):
            done = yield from self.refund(spec, receipts)
            yield Wait(done, deadline or self.new_deadline())

    def _serve_withdrawals(self, spec: BucketSpec) -> Flow[None]:
        try:
            while withdrawals := self._withdrawal_lanes[spec]:
                self._withdrawal_lanes[spec] = []
                bucket = self.open(spec, max(each.deadline for each in withdrawals))
                yield from Batch(bucket, withdrawals, partial(self.give_back, spec)).serve()
                unclaimed = [
                    receipt
                    for each in withdrawals
                    if each.is_abandoned and each.done.is_set
                    for receipt in each.unwanted(each.done.value.receipts)
                ]
                if unclaimed:
                    yield Spawn(self.give_back(spec, unclaimed))
        finally:
            del self._withdrawal_lanes[spec]

    def _serve_refunds(self, spec: BucketSpec) -> Flow[None]:
        try:
            while refunds := self._refund_lanes[spec.key]:
                self._refund_lanes[spec.key] = []
                bucket = self.open(spec, self.new_deadline())
                receipts = [receipt for each in refunds for receipt in each.receipts]
                error, unsent = yield from refund(bucket, receipts)
                if error:
                    logger.warning("dropped a refund to %r: %s", spec.key, error)
                unsent_ids = set(map(id, unsent))
                for each in refunds:
                    each.done.set(
                        Refunded(error, [r for r in each.receipts if id(r) in unsent_ids])
                    )
        finally:
            del self._refund_lanes[spec.key]
