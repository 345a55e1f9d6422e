"""What callers ask of one bucket, and what they get back."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, get_args

from shardgate_core.effects import Signal
from shardgate_core.state import Amounts, BucketState, Delta, Term

from .._model.events import Route
from .reading import Reading, Refusal

_ROUTES_BY_COST: tuple[Route, ...] = get_args(Route)


@dataclass(slots=True)
class Trace:
    """What one call did, for its event."""

    calls: int = 0
    route: Route = "local"
    degraded: bool = False
    shards_doubled_to: int | None = None

    def took(self, route: Route) -> None:
        self.route = max(self.route, route, key=_ROUTES_BY_COST.index)


class Receipt(NamedTuple):
    """Proof of a debit on one shard, which is all that a refund can return."""

    state: BucketState  # at or after the debit
    terms: Mapping[str, Term]  # of the limits that it is known to have taken tokens from
    amounts: Amounts
    counter_prefix: str


class Debited(NamedTuple):
    """What became of a write that debits."""

    state: BucketState | None
    terms: Mapping[str, Term] | None  # None unless it was applied

    def receipt(self, amounts: Amounts, counter_prefix: str) -> Receipt:
        assert self.state is not None and self.terms is not None
        return Receipt(self.state, self.terms, amounts, counter_prefix)

    @property
    def applied(self) -> bool:
        return self.terms is not None


def terms_of(state: BucketState) -> dict[str, Term]:
    return {name: state.term(name) for name, limit in state.limits.items() if not limit.dormant}


@dataclass(slots=True, eq=False)
class Order:
    """A debit that waits for its write. `done` gives None if it was granted."""

    amounts: Amounts  # still to take
    counter_prefix: str
    deadline: float
    trace: Trace
    forced: bool = False  # reports work already done, so it may leave debt
    requests: int = 1  # how many it stands for
    abandoned: bool = False
    receipts: list[Receipt] = field(default_factory=list)
    reading: Reading | None = None  # of the bucket, once granted
    done: Signal[Refusal | Exception | None] = field(default_factory=Signal)

    @property
    def is_unclaimed(self) -> bool:
        return self.abandoned and not self.forced


def sum_amounts(parts: Iterable[Amounts]) -> dict[str, int]:
    total: dict[str, int] = {}
    for amounts in parts:
        for name, amount in amounts.items():
            total[name] = total.get(name, 0) + amount
    return total


def less(amounts: Amounts, taken: Amounts) -> dict[str, int]:
    return {name: amount - taken.get(name, 0) for name, amount in amounts.items()}


def counters_of(amounts: Amounts, counter_prefix: str) -> dict[str, int]:
    return {counter_prefix + name: amount for name, amount in amounts.items() if amount}


def delta_of(orders: Iterable[Order]) -> Delta:
    tokens: dict[str, int] = {}
    counters: dict[str, int] = {}
    for order in orders:
        for name, amount in order.amounts.items():
            tokens[name] = tokens.get(name, 0) + amount
            if amount:
                counter = order.counter_prefix + name
                counters[counter] = counters.get(counter, 0) + amount
    return Delta(tokens, counters)


def carve(receipts: list[Receipt], amounts: Amounts) -> list[Receipt]:
    """Take up to `amounts` out of `receipts`, newest first, as receipts of their own."""
    carved = []
    for position in reversed(range(len(receipts))):
        receipt = receipts[position]
        held = receipt.amounts
        part = {n: min(amounts[n], held[n]) for n in amounts if amounts[n] > 0 and held.get(n)}
        if part:
            carved.append(receipt._replace(amounts=part))
            receipts[position] = receipt._replace(amounts=less(held, part))
            amounts = less(amounts, part)
    return carved
