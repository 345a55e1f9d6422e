"""Promises 1 and 2 for a limit that changes between rate and quota, or soft and hard.

Its shards change one by one, and may be of different kinds at once, so no one textbook bucket or
sum stands for them. Each has a `Balance` instead.
"""

import copy
import math
from collections import Counter

from tests.simulator.oracle.balance import Balance, part_of
from tests.simulator.oracle.violation import Violation


class ChangingLimit:
    """One limit of one bucket."""

    def __init__(self, history, bucket, name, skew_ms, counts):
        self._history = history
        self._bucket = bucket
        self._name = name
        self._skew_ms = skew_ms
        self._counts = counts
        self._balances = {}  # by shard, as the next two
        self._versions = {}
        self._turned = {}  # under which versions it last changed its kind, and `_forced` then
        self._dropped = []  # when, which shard, and its balance: a cached image may still show it
        self._forced = 0
        self._refunded_in_debt = Counter()  # by shard, which may spend that while others owe
        self._topped_up = 0

    def on_write(self, write, versions):
        name, shard = self._name, write.new.shard
        limit = write.new.limits.get(name)
        if limit is None:
            if shard in self._balances:
                self._dropped = [*self._dropped, (write.now_ms, shard, self._balances.pop(shard))]
            return
        spec = None if limit.dormant else self._history.in_force(self._bucket, versions)[name]
        balance = self._balances.setdefault(shard, Balance(name, self._skew_ms))
        if spec and balance.marks and spec.kind != balance.marks[-1].spec.kind:
            self._counts["changes of kind"] += 1
            self._counts["changes of kind in debt"] += balance.most_at(write.now_ms) < 0
            self._turned[shard] = versions, self._forced
        if write.returned(name) and write.new.shard_count > 1 and self._is_in_debt(write.now_ms):
            self._refunded_in_debt[shard] += write.returned(name)
        earlier = self._versions.get(shard, versions)
        self._versions[shard] = versions
        self._topped_up += write.top_up.get(name, 0)
        changed_ms = self._history.first_change_ms(self._bucket, earlier, versions)
        balance.on_write(write, spec, changed_ms, self._topped_up)
        self._forced += max(0, write.charged.get(name, 0)) - write.unforced(name)
        if spec and not spec.soft and write.unforced(name):
            self._check_admission(write, versions)
        if write.was_split:
            child = shard + write.old.shard_count
            self._balances[child], self._versions[child] = balance.split(write), versions

    def on_pooled(self, writes):
        """Tokens may move between these shards, but their sum may not."""
        writes = [write for write in writes if write.new.shard in self._balances]
        balances = [self._balances[write.new.shard] for write in writes]
        excess = shortfall = 0
        for write, balance in zip(writes, balances, strict=True):
            stored = write.new.limits[self._name].tokens
            excess += stored - balance.most_at(write.now_ms)
            before = balance.marks[-2]
            shortfall += before.accrued(write.new.refilled_ms - self._skew_ms) - stored
            part = part_of(before.spec, before.shard_count)
            shortfall -= part.most_per_ms * max(0, before.at_ms - write.earliest_ms) + 1
        for write, balance in zip(writes, balances, strict=True):
            del self._refunded_in_debt[write.new.shard]
            balance.on_pooled(write, max(0, excess) / len(writes), max(0, shortfall) / len(writes))

    def merged(self, heirs, versions):
        """This limit after a merge, of which `heirs` are the writes to the shards that stay."""
        after = copy.copy(self)
        after._balances, after._versions, after._turned = {}, {}, {}
        spec = self._history.in_force(self._bucket, versions).get(self._name)
        for write in heirs:
            if self._name in write.new.limits and self._balances:
                absorbed = self._balances.values()
                after._balances[write.new.shard] = Balance.of_heir(write, spec, list(absorbed))
                after._versions[write.new.shard] = versions
        return after

    def least_by_shard(self, spec, epoch, asked, at_ms, shard_counts):
        """The least that images since `asked.images_since_ms` show at `at_ms`, read by `spec`."""
        least = {}
        for shard, count in shard_counts.items():
            since_ms = asked.images_since_ms
            balances = [b for ms, s, b in self._dropped if s == shard and ms >= since_ms]
            balances += [self._balances[shard]] if shard in self._balances else []
            marks = [mark for balance in balances for mark in _marks_since(balance, since_ms)]
            levels = [self._project(m, spec, asked, at_ms) for m in marks if m.epoch >= epoch]
            least[shard] = min([part_of(spec, count).least_share, *levels])
        return least

    def was_stored_as_a_rate(self, since_ms):
        marks = (mark for each in self._balances.values() for mark in _marks_since(each, since_ms))
        return any(not mark.spec.quota_ms for mark in marks)

    def _is_in_debt(self, now_ms):
        return sum(each.most_at(now_ms) for each in self._balances.values() if each.marks) < 0

    def _project(self, mark, spec, asked, at_ms):
        part = part_of(spec, mark.shard_count)
        if 0 < mark.until_ms <= (at_ms if spec == mark.spec else asked.started_ms):
            return part.least_share
        if mark.shard_count > 1 and 0 < mark.until_ms <= asked.ended_ms + self._skew_ms:
            return min(0, mark.least)  # a clock that is ahead may have rolled some shards over
        if spec.quota_ms:
            return mark.under(spec, min(at_ms, asked.started_ms) - self._skew_ms)
        if mark.spec.quota_ms:
            waited_ms = max(0, at_ms - asked.ended_ms - self._skew_ms)
            return mark.under(spec, at_ms) + part.least_per_ms * waited_ms
        return mark.under(spec, at_ms - self._skew_ms)

    def _check_admission(self, write, versions):
        name, shard, now_ms = self._name, write.new.shard, write.now_ms
        forced = write.charged[name] - write.unforced(name)
        left = self._balances[shard].most_at(now_ms) + forced
        turned_under, forced_before = self._turned.get(shard, (None, 0))
        if turned_under == versions and left >= 0:
            # What any shard owed at the change is the whole bucket's to repay.
            self._counts["admissions judged after a change of kind"] += 1
            left = self._forced - forced_before
            is_rate = not self._balances[shard].marks[-1].spec.quota_ms
            for other, balance in self._balances.items():
                is_later = any(map(int.__gt__, self._versions[other], versions))
                is_forgiven = is_rate and other != shard and balance.marks[-1].spec.shadow
                left += math.inf if is_later or is_forgiven else balance.most_if_rolled_over(now_ms)
            if left < 0 and write.unforced(name) <= self._refunded_in_debt[shard]:
                self._refunded_in_debt[shard] -= write.unforced(name)
                return
        if left < 0:
            raise Violation(
                "over-admission",
                f"{name!r} of {self._bucket}, which has changed its kind, gave "
                f"{write.unforced(name)} from shard {shard}: {-left:.0f} too many",
            )


def _marks_since(balance, since_ms):
    """With the one that stood then."""
    for mark in reversed(balance.marks):
        yield mark
        if mark.at_ms < since_ms:
            return
