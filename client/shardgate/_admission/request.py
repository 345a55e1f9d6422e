"""One call to `acquire`, checked, and what it comes to hold."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Final, Protocol

from shardgate_core.effects import Signal
from shardgate_core.state import Amounts
from shardgate_core.table import Environment

from .._bucket.reading import Reading, Refusal
from .._bucket.receipts import Receipt, Trace, sum_amounts
from .._bucket.repository import View
from .._model.limit import Limit, check_limits
from .._model.validation import check_amounts, check_entity_id, check_number, check_resource
from .._policy.chain import Chain, ChainKey, Demand, Link

MAX_RESOURCES: Final = 16
_LONGEST_WAIT_SECONDS: Final = 86_400


class CallerLeft(Exception):
    """Ends the flow of a request that was abandoned. Nobody is there to catch it."""


class Tally(Protocol):
    """A count, kept in this process alone, of tokens that the table does not know were taken."""

    def take(self, last_seen: Reading, amounts: Amounts, *, forced: bool) -> Refusal | None:
        """Count `amounts` against a bucket, or say why not. Forced ones may be negative."""


@dataclass(slots=True, eq=False)
class Holding:
    """A request's stake in one bucket."""

    link: Link
    view: View
    amounts: Amounts
    receipts: list[Receipt] = field(default_factory=list)
    reading: Reading | None = None  # as of its latest write
    busy: Signal[None] | None = None  # while an adjustment is being written
    inherited: Amounts = field(default_factory=dict)  # paid before a fork, so not to be refunded
    is_metered: bool = True  # if not, `on_unavailable` admitted it, and the table is never told
    tallies: Sequence[Tally] = ()  # where what is not paid is counted
    tallied: Amounts = field(default_factory=dict)

    def paid(self) -> Amounts:
        return sum_amounts([self.inherited, *(receipt.amounts for receipt in self.receipts)])

    def last_seen(self, now_ms: int) -> Reading:
        return self.view.reading(self.link.spec, now_ms)


@dataclass(slots=True)
class Grant:
    chain: Chain | None  # None if it is degraded, as its policy may then be a guess
    holdings: list[Holding]
    demand: Demand  # as adjusted so far
    taken_in: Environment  # a forked child has another
    reported: bool = False  # by `adjust` or `settle`

    @property
    def degraded(self) -> bool:
        return self.chain is None


@dataclass(slots=True)
class Request:
    chain_key: ChainKey
    demand: Demand
    wait_seconds: float
    arrived: float = 0  # on the monotonic clock
    answers_before: int = 0  # the breaker's count, as the present attempt began
    trace: Trace = field(default_factory=Trace)
    grant: Grant | None = None
    abandoned: bool = False
    nudge: Signal[None] | None = None  # ends its present wait

    @property
    def waits_until(self) -> float:
        return self.arrived + self.wait_seconds


def make_chain_key(
    entity_id: str, resources: tuple[str, ...], limits: Iterable[Limit] | None
) -> ChainKey:
    return ChainKey(
        check_entity_id(entity_id), resources, () if limits is None else check_limits(limits)
    )


def make_request(
    entity_id: str,
    resource: str,
    consume: Mapping[str, float],
    limits: Iterable[Limit] | None = None,
    also: Mapping[str, Mapping[str, float]] | None = None,
    wait: float = 0,
) -> Request:
    demand = {check_resource(resource, may_span=False): check_amounts("consume", consume)}
    if also is not None:
        if not isinstance(also, Mapping):
            raise TypeError("also must map resources to amounts, such as {'search': {'rpm': 1}}")
        if resource in also:
            raise ValueError(f"also names {resource!r} again: put those amounts in consume")
        if len(also) >= MAX_RESOURCES:
            raise ValueError(f"one call takes at most {MAX_RESOURCES} resources")
        for other, amounts in also.items():
            demand[check_resource(other, may_span=False)] = check_amounts(
                f"also[{other!r}]", amounts
            )
    if wait or type(wait) is not int:
        wait = check_number("wait", wait, most=_LONGEST_WAIT_SECONDS)
    return Request(make_chain_key(entity_id, tuple(demand), limits), demand, wait)
