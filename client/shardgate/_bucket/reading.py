"""What some images of a bucket say about a request: whether, where and when it fits."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Final, NamedTuple

from shardgate_core.arithmetic import (
    balance,
    covered_at_ms,
    covers,
    pooled_covered_at_ms,
    spendable,
)
from shardgate_core.keys import BucketKey
from shardgate_core.state import MAX_SHARD_COUNT, NEVER_MS, Amounts, BucketState, Rule, Sizing
from shardgate_core.transitions import project

from .._model.status import LimitStatus
from .._model.validation import from_milli
from .outlook import Outlook

# Taking a request from several shards costs a write on each. On a busy bucket it is better to
# refuse, if one shard will have enough this soon; the scattered tokens stay for later.
SHORT_WAIT_MS: Final = 1000
_MOST_BOUNDARIES: Final = 400


class Reading(NamedTuple):
    """Images of all of a bucket's shards, or of some, which then stand for the rest."""

    key: BucketKey
    sizing: Sizing
    states: Sequence[BucketState]
    now_ms: int

    def projected(self, at_ms: int) -> list[BucketState]:
        return [project(state, self.sizing, at_ms) for state in self.states]

    def covering_shards(self, amounts: Amounts) -> list[int]:
        now_ms = self.now_ms
        return [s.shard for s in self.projected(now_ms) if covers(spendable(s, now_ms), amounts)]

    def admits_at_ms(self, amounts: Amounts, *, contended: bool = False) -> int:
        """When the request will be admitted if nobody else spends: now, later, or `NEVER_MS`."""
        at_ms = self.now_ms
        outlooks: dict[str, Outlook] = {}
        for boundaries_left in reversed(range(_MOST_BOUNDARIES)):
            if boundaries_left and (end_ms := self._end_if_ruled_out(outlooks, amounts, at_ms)):
                at_ms = end_ms
                continue
            states = self.projected(at_ms)
            ready_ms = _ready_ms(states, amounts, at_ms, contended and at_ms == self.now_ms)
            end_ms = min(state.boundary_ms for state in states)
            if ready_ms < end_ms or end_ms == NEVER_MS:
                break
            outlooks = {
                rule.name: Outlook(rule.name, self.states, states, at_ms)
                for rule in states[0].rules
                if rule.name in amounts and not rule.soft
            }
            at_ms = end_ms
        return ready_ms

    def statuses(
        self, requested: Amounts | None = None, *, refused: bool = False
    ) -> list[LimitStatus]:
        """Each limit that was `requested`, or every one."""
        states = self.projected(self.now_ms)
        rules = states[0].rules if states else ()
        return [
            self._status(states, rule, (requested or {}).get(rule.name, 0), refused)
            for rule in rules
            if requested is None or rule.name in requested
        ]

    def total(self, name: str) -> int:
        """The balance of a limit over the whole bucket."""
        return _total(self.projected(self.now_ms), name, self.now_ms)

    def _end_if_ruled_out(
        self, outlooks: Mapping[str, Outlook], amounts: Amounts, start_ms: int
    ) -> int | None:
        """The end of the stretch that begins at `start_ms`, if it cannot cover the request."""
        rules = self.sizing.rules_at(start_ms) if outlooks else ()
        end_ms = min((rule.until_ms for rule in rules if rule.until_ms), default=None)
        if end_ms is not None and any(
            outlooks[rule.name].rules_out(amounts[rule.name], rule, start_ms, end_ms)
            for rule in rules
            if rule.name in outlooks
        ):
            return end_ms
        return None

    def _status(
        self, states: list[BucketState], rule: Rule, amount: int, refused: bool
    ) -> LimitStatus:
        now_ms, name = self.now_ms, rule.name
        total = _total(states, name, now_ms)
        ready_ms = self.admits_at_ms({name: amount}) if refused and not rule.soft else now_ms
        if rule.is_quota:
            full_ms = max(now_ms, *(state.limits[name].rule.until_ms for state in states))
        else:
            full_ms = max(covered_at_ms(s, name, s.share(rule), now_ms) for s in states)
        return LimitStatus(
            entity_id=self.key.entity_id,
            resource=self.key.resource,
            name=name,
            amount=from_milli(rule.refill or rule.capacity),
            capacity=from_milli(rule.capacity),
            period_seconds=from_milli(rule.period_ms) or None,
            soft=rule.soft,
            balance=from_milli(total),
            requested=from_milli(amount),
            exceeded=ready_ms > now_ms or (rule.soft and total < 0),
            retry_after_seconds=(ready_ms - now_ms) / 1000,
            reset_after_seconds=(full_ms - now_ms) / 1000,
        )


def _total(states: list[BucketState], name: str, now_ms: int) -> int:
    """The shards seen stand for the rest, each by its share of the bucket."""
    seen = sum(balance(state, state.limits[name], now_ms) for state in states)
    parts_seen = sum(MAX_SHARD_COUNT // state.shard_count for state in states)
    return seen * MAX_SHARD_COUNT // parts_seen


def _ready_ms(states: list[BucketState], amounts: Amounts, now_ms: int, contended: bool) -> int:
    """When one shard, or all of them together, will cover `amounts` under the present rules."""
    wanted = [
        (r.name, amounts[r.name]) for r in states[0].rules if r.name in amounts and not r.soft
    ]

    def latest(times_ms: Iterable[int]) -> int:
        return max(times_ms, default=now_ms)

    alone_ms = min(latest(covered_at_ms(s, *want, now_ms) for want in wanted) for s in states)
    if len(states) == 1 or alone_ms == now_ms:
        return alone_ms
    if alone_ms - now_ms <= SHORT_WAIT_MS:
        # What is left over from earlier debits is worth collecting, until others want it too.
        left_over = all(sum(s.limits[name].tokens for s in states) >= n for name, n in wanted)
        return now_ms if left_over and not contended else alone_ms
    together_ms = latest(pooled_covered_at_ms(states, *want, now_ms) for want in wanted)
    return alone_ms if alone_ms - together_ms <= SHORT_WAIT_MS else together_ms


class Refusal(NamedTuple):
    reading: Reading
    admits_at_ms: int
