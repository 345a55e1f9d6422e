"""Changing what a lease has charged.

A lease states what it should hold, and each bucket is brought to that from the receipts that it
really has. So repeating a `settle` that failed is safe, and no refund can exceed its debit.
"""

import logging

from shardgate_core.effects import Flow, Signal, Wait, attempt_all
from shardgate_core.errors import RateLimiterUnavailable
from shardgate_core.state import Amounts

from .._bucket.receipts import Order, Trace, carve, less
from .._model.validation import from_milli
from .._policy.chain import Demand
from .context import Context
from .request import Grant, Holding

logger = logging.getLogger("shardgate")


def adjust(
    context: Context, grant: Grant, resource: str, amounts: Amounts, *, relative: bool
) -> Flow[None]:
    charged = grant.demand[resource]
    totals = {name: n + charged.get(name, 0) * relative for name, n in amounts.items()}
    if grant.chain:
        grant.chain.check_names({resource: totals})
        for name in [name for name, total in totals.items() if total < 0]:
            raise ValueError(
                f"cannot return {from_milli(-amounts[name])} of {name!r}: this lease has charged "
                f"{from_milli(charged.get(name, 0))}"
            )
    grant.reported = True
    totals = {name: max(0, total) for name, total in totals.items()}
    yield from _hold(context, grant, {**grant.demand, resource: {**charged, **totals}})


def release(context: Context, grant: Grant) -> Flow[None]:
    nothing = {resource: dict.fromkeys(amounts, 0) for resource, amounts in grant.demand.items()}
    yield from _hold(context, grant, nothing)


def _hold(context: Context, grant: Grant, demand: Demand) -> Flow[None]:
    if grant.taken_in is not context.env:
        _inherit(context, grant)
    grant.demand = demand
    deadline = context.new_deadline()
    flows = [_reconcile(context, grant, holding, deadline) for holding in grant.holdings]
    for result in (yield from attempt_all(flows)):
        fails_open = context.settings.on_unavailable != "block"
        if isinstance(result, RateLimiterUnavailable) and fails_open:
            continue
        if isinstance(result, Exception):
            raise result


def _inherit(context: Context, grant: Grant) -> None:
    """A fork copies a lease's receipts, and each must be refunded at most once: by the parent."""
    grant.taken_in = context.env
    for holding in grant.holdings:
        holding.inherited, holding.receipts, holding.busy = holding.paid(), [], None
        holding.view = context.repository._view(holding.link.spec)


def _reconcile(context: Context, grant: Grant, holding: Holding, deadline: float) -> Flow[None]:
    while holding.busy is not None:
        if not (yield Wait(holding.busy, deadline)):
            raise RateLimiterUnavailable("an earlier adjustment of this lease is still under way")
    holding.amounts = holding.link.amounts(grant.demand)
    answers_before = context.breaker.answers
    busy = holding.busy = Signal()
    try:
        if holding.is_metered:
            yield from _write_difference(context, holding, deadline)
    finally:
        holding.busy = None
        busy.set(None)
        context.fallback.tally(holding, answers_before)


def _write_difference(context: Context, holding: Holding, deadline: float) -> Flow[None]:
    link, lanes = holding.link, context.lanes
    owed = less(holding.amounts, holding.paid())
    if any(holding.amounts.get(name, 0) < n for name, n in holding.inherited.items()):
        logger.warning(
            "dropped a refund to %r: only the process that took a lease refunds it", link.spec.key
        )
    if not any(owed.values()):
        return
    context.breaker.check()
    order = Order(
        {n: a for n, a in owed.items() if a > 0}, link.counter_prefix, deadline, Trace(), True
    )
    returned = carve(holding.receipts, {name: -amount for name, amount in owed.items()})
    flows: list[Flow[object]] = [lanes.give_back(link.spec, returned, deadline)] if returned else []
    flows += [lanes.debit(link.spec, order)] if order.amounts else []
    results = yield from attempt_all(flows)
    holding.receipts += order.receipts
    holding.reading = holding.last_seen(context.env.now_ms())
    for result in results:
        if isinstance(result, Exception):
            raise result
