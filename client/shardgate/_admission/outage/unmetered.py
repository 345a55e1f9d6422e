"""What this process has admitted under overload without DynamoDB's word.

The table is never told, so a bucket really holds its last images, projected forward, less this.
Both the next unmetered request and the next metered one are held to that.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

from shardgate_core.arithmetic import covers
from shardgate_core.keys import BucketKey
from shardgate_core.state import NOTHING, Amounts, Rule
from shardgate_core.transitions import first_shard, open_quotas, with_tokens

from ..._bucket.reading import Reading, Refusal
from ..._model.amounts import less
from ..._model.atomic import Atomic
from ..._model.lru import Lru


class _Use(NamedTuple):
    """Of one limit."""

    amount: float
    epoch: int  # a reset forgives it
    # A quota's is forgiven as its period ends. A rate's is repaid by the accrual that the table
    # wastes, which begins when the table's bucket is full.
    stands_until_ms: float

    def left(self, rule: Rule, epoch: int, now_ms: int) -> float:
        if epoch != self.epoch or (rule.is_quota and now_ms >= self.stands_until_ms):
            return 0
        if now_ms <= self.stands_until_ms:
            return self.amount
        return max(0, self.amount - rule.refill * (now_ms - self.stands_until_ms) / rule.period_ms)


_Uses = Mapping[str, _Use]


class UnmeteredUse:
    """Safe on any thread."""

    def __init__(self) -> None:
        self._uses: Lru[BucketKey, Atomic[_Uses]] = Lru()

    def bears_on(self, key: BucketKey) -> bool:
        uses = self._uses.peek(key)
        return uses is not None and bool(uses.get())

    def take(self, last_seen: Reading, amounts: Amounts) -> Refusal | None:
        bucket, refusal = _Estimate(last_seen), None

        def change(uses: _Uses) -> _Uses:
            nonlocal refusal
            refusal = bucket.refusal(uses, amounts)
            return bucket.brought_up_to_date(uses, NOTHING if refusal else amounts)

        self._uses.setdefault(last_seen.key, Atomic({})).update(change)
        return refusal

    def charge(self, last_seen: Reading, amounts: Amounts) -> None:
        bucket, uses = _Estimate(last_seen), self._uses.setdefault(last_seen.key, Atomic({}))
        uses.update(lambda old: bucket.brought_up_to_date(old, amounts))

    def refusal(self, last_seen: Reading, amounts: Amounts, *, is_paid: bool) -> Refusal | None:
        """For a metered request. With `is_paid`, `last_seen` already shows its debit."""
        uses = self._uses.setdefault(last_seen.key, Atomic({}))
        if not amounts.keys() & uses.get().keys():
            return None
        before = _Estimate(last_seen, returned=amounts if is_paid else NOTHING)
        refusal = before.refusal(uses.get(), {n: amounts[n] for n in amounts if n in uses.get()})
        after = before if refusal else _Estimate(last_seen)  # a refused debit is given back
        uses.update(lambda old: after.brought_up_to_date(old, NOTHING))
        return refusal


class _Estimate:
    """A whole bucket at one moment. One that has never been seen is taken to be full."""

    def __init__(self, last_seen: Reading, returned: Amounts = NOTHING) -> None:
        self._key, self._sizing, _, self._now_ms = last_seen
        states = last_seen.projected(self._now_ms)
        rules = states[0].rules if states else self._sizing.rules_at(self._now_ms)
        self._rules = [rule for rule in rules if not rule.soft]
        self._in_table = {
            rule.name: last_seen.total(rule.name) + returned.get(rule.name, 0)
            if states
            else rule.capacity
            for rule in self._rules
        }

    def available(self, uses: _Uses) -> Amounts:
        used = {r.name: math.ceil(self._left(uses, r)) for r in self._rules if r.name in uses}
        return less(self._in_table, used)

    def brought_up_to_date(self, uses: _Uses, added: Amounts) -> _Uses:
        current = {}
        for rule in self._rules:
            if (amount := self._left(uses, rule) + added.get(rule.name, 0)) > 0:
                until_ms = self._stands_until_ms(rule, uses)
                current[rule.name] = _Use(amount, self._sizing.epoch, until_ms)
        return current

    def refusal(self, uses: _Uses, amounts: Amounts) -> Refusal | None:
        available = self.available(uses)
        if covers(available, amounts):
            return None
        state = first_shard(self._key, self._sizing, self._now_ms, 0)
        ends_ms = {rule.name: self._now_ms + rule.period_ms for rule in state.unopened_quotas}
        for rule in self._rules:
            if rule.name in ends_ms:
                ends_ms[rule.name] = int(self._stands_until_ms(rule, uses))
        state = with_tokens(open_quotas(state, ends_ms), available)
        reading = Reading(self._key, self._sizing, [state], self._now_ms)
        return Refusal(reading, reading.admits_at_ms(amounts))

    def _left(self, uses: _Uses, rule: Rule) -> float:
        use = uses.get(rule.name)
        return use.left(rule, self._sizing.epoch, self._now_ms) if use else 0

    def _stands_until_ms(self, rule: Rule, uses: _Uses) -> float:
        if not rule.is_quota:
            missing = max(0, rule.capacity - self._in_table[rule.name])
            return self._now_ms + missing * rule.period_ms / rule.refill
        if rule.until_ms:
            return rule.until_ms
        # Its period runs from first use, which the table has not seen.
        is_running = self._left(uses, rule) > 0
        return uses[rule.name].stands_until_ms if is_running else self._now_ms + rule.period_ms
