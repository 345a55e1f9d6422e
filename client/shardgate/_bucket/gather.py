"""Taking one order from several shards, because no single one covers it."""

from collections.abc import Callable
from typing import Final

from shardgate_core.arithmetic import balances, covers
from shardgate_core.effects import Flow, attempt_all
from shardgate_core.shards import HotKey
from shardgate_core.state import Amounts, BucketState, Delta

from .bucket import Bucket
from .reading import SHORT_WAIT_MS
from .receipts import Order, Receipt, counters_of, less, sum_amounts

_ROUNDS: Final = 3


def gather(
    bucket: Bucket, order: Order, give_back: Callable[[list[Receipt]], Flow[None]]
) -> Flow[bool]:
    """True if the order is now served. If not, it holds nothing, unless it is forced.

    A lost race keeps the parts that were won and looks elsewhere for the rest, so that rivals do
    not all give back and collide again.
    """
    won: list[Receipt] = []
    wanted, served = order.amounts, False
    try:
        for _ in range(_ROUNDS):
            takes = yield from _plan_takes(bucket, wanted, order)
            results = yield from attempt_all(takes)
            receipts = [result for result in results if isinstance(result, Receipt)]
            won += receipts
            wanted = less(wanted, sum_amounts(receipt.amounts for receipt in receipts))
            served = len(receipts) == len(takes) > 0
            if served or not takes:
                break
            bucket.view.note_contention(bucket.now_ms())
            for result in results:
                if isinstance(result, Exception) and not isinstance(result, HotKey):
                    raise result
    except Exception:
        yield from _settle(order, won, wanted, order.forced, give_back)
        raise
    yield from _settle(order, won, wanted, served or order.forced, give_back)
    if not served and (won or takes):
        bucket.forget_seen()
        yield from bucket.table.back_off()
    return served


def _settle(
    order: Order,
    won: list[Receipt],
    wanted: Amounts,
    keep: bool,
    give_back: Callable[[list[Receipt]], Flow[None]],
) -> Flow[None]:
    if keep:
        order.receipts += won
        order.amounts = wanted
    else:
        yield from give_back(won)


def _plan_takes(bucket: Bucket, wanted: Amounts, order: Order) -> Flow[list[Flow[Receipt | None]]]:
    """A debit for each shard that will supply a part. None at all if they cannot, as things are."""
    family = yield from bucket.survey()  # no admitting write is computed from the cache
    if (yield from bucket.catch_up(family.values())):
        return []
    now_ms = bucket.now_ms()
    advanced = [bucket.advance(state, now_ms) for state in family.values()]
    if any(state.held for state in advanced) and not bucket.spec.policy.disabled:
        yield from bucket.pool_debts()
        return []
    parts = _allocate(advanced, wanted, order.forced)
    return [_take(bucket, family[shard], part, order) for shard, part in parts.items()]


def _take(bucket: Bucket, state: BucketState, part: Amounts, order: Order) -> Flow[Receipt | None]:
    delta, spec = Delta(part, counters_of(part, order.counter_prefix)), bucket.spec
    while bucket.spec is spec and not bucket.is_behind(state):
        after = bucket.advance(state, bucket.now_ms())
        if not order.forced and (
            after.held or not covers(balances(after, after.refilled_ms), part)
        ):
            break
        written = yield from bucket.debit(state, after, delta)
        if written.state is None or written.state.family != (state.family or written.state.family):
            break
        if written.applied:
            return written.receipt(part, order.counter_prefix)
        state = written.state
    return None


def _allocate(
    states: list[BucketState], amounts: Amounts, forced: bool
) -> dict[int, dict[str, int]]:
    """What to take from each shard, richest first. Empty if they do not cover `amounts`."""
    available = {state.shard: balances(state, state.refilled_ms) for state in states}
    parts: dict[int, dict[str, int]] = {}
    limited = {name: amount for name, amount in amounts.items() if name in available[0]}
    for name, amount in limited.items():
        if not forced and sum(held[name] for held in available.values()) < amount:
            return {}
        richest = sorted(available, key=lambda shard: -available[shard][name])
        taken = {}
        for shard in richest:
            taken[shard] = max(0, min(amount, available[shard][name]))
            amount -= taken[shard]
        # Debt is the entity's: spread over every shard, it closes them all until it is repaid.
        rule = states[0].limits[name].rule
        repaid_soon = amount * rule.period_ms * len(states) <= SHORT_WAIT_MS * rule.refill
        debtors = richest[:1] if repaid_soon and not rule.is_quota else richest
        each, remainder = divmod(amount, len(debtors))
        for position, shard in enumerate(debtors):
            taken[shard] += each + (position < remainder)
        for shard, part in taken.items():
            if part:
                parts.setdefault(shard, {})[name] = part
    unlimited = {name: amount for name, amount in amounts.items() if name not in limited}
    parts.setdefault(next(iter(parts), 0), {}).update(unlimited)
    return parts
