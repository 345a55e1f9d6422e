"""Serving a batch of orders from one bucket: the fast path, the slow path, and other shards."""

from collections.abc import Callable
from typing import Final

from shardgate_core import shards, transitions, writes
from shardgate_core.arithmetic import balances, covers
from shardgate_core.effects import Flow
from shardgate_core.shards import HotKey
from shardgate_core.state import BUCKET_MISSING, MAX_SHARD_COUNT, Amounts, BucketState

from .._model.events import Route
from .._policy.chain import disabled_error
from .bucket import Bucket
from .gather import gather
from .reading import Refusal
from .receipts import Debited, Order, Receipt, delta_of, less

_OTHER_SHARDS_TRIED: Final = 2


class Debit:
    """Each order ends granted, refused or failed, unless its caller has given up."""

    def __init__(
        self, bucket: Bucket, orders: list[Order], give_back: Callable[[list[Receipt]], Flow[None]]
    ) -> None:
        self._bucket = bucket
        self._orders = orders
        self._give_back = give_back
        self._route: Route = "local"

    def run(self) -> Flow[None]:
        try:
            while self._pending():
                try:
                    yield from self._round()
                except HotKey:
                    yield from self._cool_down()
        except Exception as error:
            for order in self._pending():
                self._finish(order, error)

    def _pending(self) -> list[Order]:
        pending = [order for order in self._orders if not (order.done.is_set or order.abandoned)]
        spec = self._bucket.spec
        if spec.policy.disabled:
            for order in pending:
                if not order.forced:
                    self._finish(order, disabled_error(spec.key))
            return [order for order in pending if order.forced]
        return pending

    def _finish(self, order: Order, outcome: Refusal | Exception | None) -> None:
        bucket = self._bucket
        order.reading = bucket.view.reading(bucket.spec, bucket.now_ms())
        order.trace.calls += bucket.table.calls
        order.trace.took(self._route)
        order.done.set(outcome)

    def _grant(self, orders: list[Order], debited: Debited) -> None:
        for order in orders:
            order.receipts.append(debited.receipt(order.amounts, order.counter_prefix))
            self._finish(order, None)

    def _round(self) -> Flow[None]:
        bucket = self._bucket
        tried: set[int] = set()
        for _ in range(1 + _OTHER_SHARDS_TRIED):
            if not (pending := self._pending()):
                return
            avoided = tried
            if any(bucket.view.has_short_shard(order.amounts) for order in pending):
                if not (pending := self._refuse_from_cache()):
                    return
                avoided = tried | self._known_short(pending[0].amounts)
            shard = bucket.repository.select_shard(bucket.view.count, avoided)
            if shard is None:
                break
            tried.add(shard)
            yield from self._use_shard(shard)
        if self._pending():
            yield from self._use_all_shards()

    def _refuse_from_cache(self) -> list[Order]:
        bucket = self._bucket
        now_ms = bucket.now_ms()
        for order in self._pending():
            if not order.forced and (no := bucket.view.refusal(bucket.spec, order.amounts, now_ms)):
                self._finish(order, no)
        return self._pending()

    def _known_short(self, amounts: Amounts) -> set[int]:
        bucket = self._bucket
        if not bucket.view.has_short_shard(amounts):
            return set()
        known = bucket.known()
        return known.keys() - bucket.reading(known.values()).covering_shards(amounts)

    def _use_shard(self, shard: int) -> Flow[None]:
        """Write blind, unless the last image seen says that it would fail: a read costs less."""
        bucket, orders = self._bucket, self._pending()
        now_ms, delta = bucket.now_ms(), delta_of(orders)
        target, hint = bucket.target(shard, now_ms), bucket.view.last.get(shard)
        if hint is not None and not hint.is_stored and not shard:
            found = BUCKET_MISSING  # creating shard 0 is safe even if that is no longer so
        elif bucket.settings.speculative_writes and (
            hint is None
            or not hint.is_stored
            or writes.debit_would_pass(hint, target, delta, now_ms)
        ):
            self._route = "fast" if self._route == "local" else "slow"
            written = yield from bucket.debit_blind(target, delta, now_ms)
            if written.applied:
                return self._grant(orders, written)
            found = written.state
        else:
            found = yield from shards.read_one(bucket.table, bucket.spec.key, shard)
        self._route = "slow"
        return (yield from self._continue_from(shard, found))

    def _continue_from(self, shard: int, found: BucketState | None) -> Flow[None]:
        """The slow path. Each lost race returns the image to go on from."""
        bucket = self._bucket
        refund_room: Amounts = {}
        may_double = True
        while True:
            state = yield from bucket.resolve(shard, found)
            shard = state.shard
            yield from bucket.catch_up([state])
            if not (pending := self._pending()):
                return
            now_ms = bucket.now_ms()
            after = bucket.advance(state, now_ms)
            if after.held and not bucket.spec.policy.disabled:
                yield from bucket.pool_debts()
                found = yield from shards.read_one(bucket.table, bucket.spec.key, shard)
                continue
            chosen = _fitting(after, pending)
            if not chosen:
                if state.is_stored and not transitions.is_current(
                    state, bucket.spec.policy.sizing, now_ms
                ):
                    yield from bucket.store(state, after)  # or the retry time would not hold
                return
            if may_double and shards.wcu_is_exhausted(state, now_ms):
                may_double = False
                root = yield from self._double(state)
                if root is not None and root.split_off and root.shard_count > state.shard_count:
                    shard, found = root.newest_child, transitions.child_of(root)
                continue
            delta = delta_of(chosen)
            after = transitions.leave_room(state, after, refund_room, delta.tokens)
            written = yield from bucket.debit(state, after, delta)
            if written.applied:
                return self._grant(chosen, written)
            found = written.state
            refund_room = _refunds_missed(state, found)

    def _double(self, hot: BucketState | None) -> Flow[BucketState | None]:
        """Try to double the bucket. Returns shard 0, if this call split it."""
        bucket, orders = self._bucket, self._pending()
        observed = hot.shard_count if hot else bucket.view.count
        if observed == MAX_SHARD_COUNT or not orders:
            return None
        root = hot if hot and not hot.shard else None
        root = root or (yield from shards.read_one(bucket.table, bucket.spec.key, 0))
        if root is None:
            return None
        bucket.note(root)
        requests = sum(order.requests for order in orders)
        typical = {name: total // requests for name, total in delta_of(orders).tokens.items()}
        written = yield from shards.double(bucket.table, root, observed, typical, raise_hot=True)
        if written.state is not None:
            bucket.note(written.state)
        if not written.applied:
            return None
        orders[0].trace.shards_doubled_to = 2 * observed
        return written.state

    def _cool_down(self) -> Flow[None]:
        """DynamoDB throttled a shard's key: spread out if that is allowed yet, and draw again."""
        bucket = self._bucket
        self._route, count = "slow", bucket.view.count
        try:  # noqa: SIM105
            yield from self._double(None)
        except HotKey:
            pass
        if bucket.view.count == count:
            yield from bucket.table.back_off()

    def _use_all_shards(self) -> Flow[None]:
        """Look at the shards not known to be short, then refuse, or go where the tokens are."""
        bucket = self._bucket
        self._route = "slow"
        known = bucket.known()
        promising = bucket.reading(known.values()).covering_shards(self._pending()[0].amounts)
        known = {shard: state for shard, state in known.items() if shard not in promising}
        family = yield from bucket.survey(known)
        yield from bucket.catch_up(family.values())
        for order in self._pending():
            if not order.forced and (refusal := bucket.judge(family, order.amounts)):
                self._finish(order, refusal)
        for order in self._pending()[:1]:
            covering = bucket.reading(family.values()).covering_shards(order.amounts)
            shard = bucket.repository.select_shard(
                bucket.view.count, {*range(MAX_SHARD_COUNT)} - {*covering}
            )
            if shard is not None and shard in known:
                yield from self._use_shard(shard)
            elif shard is not None:
                yield from self._continue_from(shard, family[shard])
            else:
                self._route = "gathered"
                if (yield from gather(bucket, order, self._give_back)):
                    self._finish(order, None)


def _fitting(state: BucketState, orders: list[Order]) -> list[Order]:
    """The orders that a shard, just advanced, can serve in their order of arrival."""
    available: Amounts = balances(state, state.refilled_ms)
    chosen = []
    for order in orders:
        if covers(available, order.amounts) or (order.forced and state.shard_count == 1):
            chosen.append(order)
            available = less(available, order.amounts)
    return chosen


def _refunds_missed(before: BucketState, found: BucketState | None) -> Amounts:
    """Twice what was refunded under a refill that failed, as room for the next to leave."""
    if found is None or (found.incarnation, found.generation) != (
        before.incarnation,
        before.generation,
    ):
        return {}
    return {
        name: 2 * (limit.refunded - before.limits[name].refunded)
        for name, limit in found.limits.items()
        if limit.refunded > before.limits[name].refunded
    }
