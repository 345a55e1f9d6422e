"""What callers were told, held against what the table did."""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass, field

from shardgate._admission.request import CallerLeft
from shardgate._model.errors import (
    OutOfCredits,
    RateLimitExceeded,
    RequestTooLarge,
    ResourceDisabled,
)
from shardgate_core.errors import DamagedShard, RateLimiterUnavailable
from tests.simulator.oracle.policy import versions_of
from tests.simulator.oracle.unmetered import UnmeteredChecks
from tests.simulator.oracle.violation import Violation
from tests.simulator.scenario import CREDITS, REPLICA_LAG_MS, RESOURCE

# No contention takes this many calls, one after another. Only reading a lost shard for ever does.
_MOST_CALLS_IN_A_ROW = 50


@dataclass(eq=False, slots=True)
class Claim:
    """One call. `demand` is by resource and limit name."""

    process: object
    entity_id: str
    demand: dict
    started_ms: float
    wait_ms: float = 0
    retry_of: "Claim | None" = None  # made exactly when that refusal said to
    lease: "Claim | None" = None  # the acquire that it adjusts
    ended_ms: float = math.inf
    held: dict = field(default_factory=dict)  # once granted: by bucket and limit name
    spared: frozenset = frozenset()  # the shadow limits that would have refused it, likewise
    forced: dict = field(default_factory=dict)  # of an adjustment, likewise
    refunded: dict = field(default_factory=dict)
    request: object = None  # of an acquire
    meters: list = field(default_factory=list)  # of its process's own, that count it
    # How old the images, and the policy, behind its answer may be.
    images_since_ms: float = 0
    policy_since_ms: float = 0

    @property
    def is_open(self):
        return self.ended_ms == math.inf

    @property
    def debits_since_ms(self):
        prepay_seconds = self.process.engine.context.settings.prepay_seconds
        return (self.lease or self).started_ms - prepay_seconds * 1000


class CallChecks:
    def __init__(self, scenario, history, hierarchy, models, credits, damage, counts):
        self._scenario = scenario
        self._history = history
        self._hierarchy = hierarchy
        self._models = models
        self._credits = credits
        self._damage = damage
        self._counts = counts
        self.deleted_ms = defaultdict(lambda: -math.inf)  # by bucket
        self.expired_ms = defaultdict(lambda: -math.inf)  # by bucket, as TTL deletes it
        self._debited_ms = defaultdict(lambda: -math.inf)  # by bucket, and by process and bucket
        self._sharded_write_ms = defaultdict(lambda: -math.inf)  # by bucket
        self._unsettled_ms = defaultdict(lambda: -math.inf)  # by bucket
        self._outrun = set()  # processes that ran out of time in a queue, or on a busy bucket
        self._unmetered = UnmeteredChecks(scenario, counts)
        self._have_degraded = set()  # processes, which may now hold others to their own count
        # Each by process, bucket and limit name.
        self._charged, self._held = Counter(), Counter()
        self._too_late = Counter()  # refunds of leases that outlived their bucket

    def on_write(self, write):
        process = write.sent.process
        if write.new.shard_count > 1 or write.is_merge:
            self._sharded_write_ms[write.bucket] = write.now_ms
            is_refund = any(map(write.returned, write.new.limits))
            if is_refund or write.was_split or write.is_merge:  # one shard may now be worth a wait
                self._unsettled_ms[write.bucket] = write.now_ms
        for name, amount in write.charged.items():
            key = process, write.bucket, name
            self._charged[key] += amount
            self._check_covered(key)
            if amount > 0:
                self._debited_ms[write.bucket] = self._debited_ms[key] = write.now_ms

    def on_background_errors(self, errors):
        for error in errors:
            if not (isinstance(error, RateLimiterUnavailable) or self._damage.explains(error)):
                raise Violation("error", f"background work raised {error!r}") from error

    def on_return(self, claim, result):
        scenario, process = self._scenario, claim.process
        took_ms = claim.ended_ms - claim.started_ms
        if took_ms > process.timeout_ms + claim.wait_ms and process.thawed_ms < claim.started_ms:
            raise Violation("slow", f"a call of {process.name} took {took_ms:.0f} ms")
        cached_ms = claim.started_ms - scenario.rejection_cache_ttl * 1000
        claim.images_since_ms = self._before_calls_in_flight(process, cached_ms)
        claim.policy_since_ms = self._policy_since_ms(process, claim.started_ms)
        if isinstance(result, Exception) and not self._may_raise(claim, result):
            kind = "needless timeout" if isinstance(result, RateLimiterUnavailable) else "error"
            raise Violation(kind, f"{process.name} raised {result!r}") from result

    def on_degraded(self, claim):
        self._counts["answers without DynamoDB"] += 1
        self._have_degraded.add(claim.process)
        if self._scenario.on_unavailable == "block" or not self._may_time_out(claim):
            raise Violation("needless fallback", f"{claim.process.name} did not ask DynamoDB")

    def on_grant(self, claim, ledger):
        is_sharded = self._sharded_write_ms[claim.entity_id, RESOURCE] > 0
        self._unmetered.on_grant(claim, ledger.is_degraded, is_sharded)
        accounts = [account for account in ledger.accounts if account.is_metered]
        buckets = [account.link.spec.key[1:] for account in accounts]
        for bucket, account in zip(buckets, accounts, strict=True):
            for receipt in account.receipts:
                self._check_policy(claim, bucket, receipt.state.stamp)
            if self._is_disabled_throughout(bucket, claim):
                raise Violation("stale policy", f"{bucket} admitted a call while disabled")
        if not any(
            chain.keys() >= set(buckets) if ledger.is_degraded else chain.keys() == set(buckets)
            for chain in self._chains(claim, claim.demand)
        ):
            raise Violation("wrong chain", f"{claim.entity_id} was charged to {buckets}")
        possible = self._possible(claim, claim.demand)
        claim.spared = frozenset((cause[:2], cause.limit_name) for cause in ledger.shadowed)
        for bucket, name in sorted(claim.spared):
            self._check_shadowed(claim, bucket, {name: possible[bucket][name]})
        claim.held = _flat(possible, buckets, claim.spared)
        for (bucket, name), amount in claim.held.items():
            key = claim.process, bucket, name
            self._held[key] += amount
            self._check_covered(key)
            if self._debited_ms[key] < claim.debits_since_ms:
                raise Violation("over-admission", f"{bucket} admitted a call with no fresh debit")
        self._counts["retry times proved"] += claim.retry_of is not None

    def on_refusal(self, claim, retry_after_ms):
        possible = self._possible(claim, claim.demand)
        if not self._can_judge(claim, possible):
            return
        self._counts["refusals judged"] += 1
        # Short until the last millisecond, which makes both the refusal and its length needful.
        at_ms = claim.started_ms + retry_after_ms - 2
        if not any(self._may_refuse(claim, *each, at_ms) for each in possible.items()):
            raise Violation(
                "needless refusal",
                f"{claim.process.name} told {claim.entity_id} to wait {retry_after_ms:.0f} ms for "
                f"{claim.demand}",
            )
        first = claim.retry_of
        if first and all(
            max(self._debited_ms[bucket], self._unsettled_ms[bucket]) < first.images_since_ms
            and self._changed_ms(bucket) < first.policy_since_ms
            and not self._models[bucket].has_unwritten_quota(first)
            for bucket in possible
        ):
            raise Violation(
                "false retry time",
                f"{claim.process.name} waited as told from {first.ended_ms:.0f}, nobody spent, and "
                f"{claim.entity_id} must wait {retry_after_ms:.0f} ms more for {claim.demand}",
            )

    def on_out_of_credits(self, claim):
        possible = self._possible(claim, claim.demand)
        if not self._can_judge(claim, possible):
            return
        self._counts["refusals for credits judged"] += 1
        if not any(
            self._credits.may_be_short(bucket, amounts[CREDITS.name], claim.images_since_ms)
            for bucket, amounts in possible.items()
            if CREDITS.name in amounts
        ):
            raise Violation("needless refusal", f"{claim.entity_id} has credits for {claim.demand}")

    def before_adjustment(self, claim):
        lease = claim.lease
        self._unmetered.on_adjustment(claim)
        possible = self._possible(lease, claim.demand)
        claim.held = _flat(possible, {bucket for bucket, _ in lease.held}, lease.spared)
        for key, amount in claim.held.items():
            if amount > lease.held[key]:
                claim.forced[key] = amount - lease.held[key]
            else:
                refund = claim.refunded[key] = lease.held[key] - amount
                self._held[claim.process, *key] -= refund

    def after_adjustment(self, claim, result):
        for key, refund in claim.refunded.items():
            if self.expired_ms[key[0]] >= claim.lease.started_ms:
                self._too_late[claim.process, *key] += refund
        for key, amount in claim.forced.items():
            if not isinstance(result, Exception):
                self._held[claim.process, *key] += amount
                self._check_covered((claim.process, *key))
            elif self._scenario.on_unavailable != "block":  # it counts what it could not write
                self._have_degraded.add(claim.process)

    def check_charges(self):
        """At the end, a process that no fault touched has paid for exactly what it holds."""
        for key, charged in self._charged.items():
            process, bucket, name = key
            if (
                process.troubled_ms < 0
                and process not in self._outrun
                and process.busy_ms < 0  # or a refund may have run out of time in its queue
                and self.deleted_ms[bucket] < 0
                and not self._damage.touches([bucket], -math.inf)
            ):
                self._counts["charges reconciled"] += 1
                if not 0 <= charged - self._held[key] <= self._too_late[key]:
                    raise Violation(
                        "overcharge",
                        f"{process.name} holds {self._held[key]} of {name!r} of {bucket}, and "
                        f"was charged {charged}",
                    )

    def _may_refuse(self, claim, bucket, amounts, at_ms):
        short = set()
        if CREDITS.name in amounts:
            short = self._credits.short_shards(bucket, amounts[CREDITS.name], claim.images_since_ms)
        return self._models[bucket].may_refuse(amounts, claim, at_ms, short_of_credits=short)

    def _can_judge(self, claim, buckets):
        was_deleted = any(self.deleted_ms[bucket] >= claim.policy_since_ms for bucket in buckets)
        return not (was_deleted or claim.process in self._have_degraded)

    def _check_shadowed(self, claim, bucket, amounts):
        """On several shards, one that is short may be enough."""
        if self._can_judge(claim, [bucket]) and self._sharded_write_ms[bucket] < 0:
            self._counts["shadow refusals judged"] += 1
            if not self._models[bucket].may_refuse(amounts, claim, claim.started_ms, shadow=True):
                raise Violation("needless refusal", f"a shadow of {bucket} had {amounts}")

    def _changed_ms(self, bucket):
        moved_ms = self._hierarchy.changed_ms(bucket[0])
        return max(self._history.changed_ms(bucket), moved_ms, self.deleted_ms[bucket])

    def _check_covered(self, key):
        if self._charged[key] < self._held[key]:
            raise Violation(
                "over-admission",
                f"{key[0].name} holds {self._held[key]} of {key[1:]} and paid {self._charged[key]}",
            )

    def _check_policy(self, claim, bucket, stamp):
        """An early debit may be made under any policy, but it must then admit nobody."""
        versions = versions_of(stamp)
        since_ms = self._policy_since_ms(claim.process, claim.debits_since_ms)
        oldest = self._history.versions_at(bucket, since_ms)
        oldest = self._history.with_plan_of(versions, bucket, oldest, since_ms)
        if any(used < least for used, least in zip(versions, oldest, strict=True)):
            raise Violation("stale policy", f"{bucket} admitted under {versions}, not {oldest}")

    def _is_disabled_throughout(self, bucket, claim):
        history = self._history
        levels = history.levels(bucket, history.versions_at(bucket, claim.ended_ms))
        return any(level.disabled and level.stored_ms < claim.policy_since_ms for level in levels)

    def _may_raise(self, claim, error):
        history, since_ms = self._history, claim.policy_since_ms
        possible = self._possible(claim, claim.demand)
        if isinstance(error, RateLimiterUnavailable):
            return self._may_time_out(claim)
        if isinstance(error, ResourceDisabled):
            if claim.request and claim.request.is_degraded:  # by the policy last read, however old
                since_ms = 0
            lines = self._hierarchy.lines_since(claim.entity_id, since_ms)
            buckets = [(e, resource) for line in lines for e in line for resource in claim.demand]
            return any(lv.disabled for b in buckets for lv in history.levels_since(b, since_ms))
        if isinstance(error, RequestTooLarge):
            return any(
                amount > shape.capacity
                for bucket, amounts in possible.items()
                for name, amount in amounts.items()
                for spec in history.specs_since(bucket, history.versions_at(bucket, since_ms), name)
                for shape in spec.shapes
                if not spec.shadow
            )
        if isinstance(error, DamagedShard):
            if claim.lease:  # whose other buckets have been adjusted
                self._outrun.add(claim.process)
            # It may have joined a batch that was under way.
            began_ms = self._before_calls_in_flight(claim.process, claim.started_ms)
            return self._damage.explains(error, began_ms, self._reached(claim))
        if isinstance(error, CallerLeft):
            return claim.request.is_abandoned
        return isinstance(error, RateLimitExceeded | OutOfCredits)

    def _may_time_out(self, claim):
        process = claim.process
        # The breaker stays open for a while after the faults that opened it.
        if process.troubled_ms >= claim.started_ms - process.timeout_ms - 1000:
            return True
        self._outrun.add(process)
        if process.is_overloaded_since(claim.started_ms - self._scenario.latency_ms):
            self._counts["timeouts from overload"] += 1
            return True
        self._counts["timeouts from contention"] += 1
        possible = self._reached(claim)
        has_had_time = process.timeout_ms > _MOST_CALLS_IN_A_ROW * self._scenario.latency_ms
        if has_had_time and self._damage.touches(possible, claim.started_ms):
            return False
        return any(self._sharded_write_ms[bucket] >= claim.started_ms for bucket in possible)

    def _policy_since_ms(self, process, at_ms):
        cached_ms = at_ms - self._scenario.config_cache_ttl * 1000
        return self._before_calls_in_flight(process, cached_ms) - REPLICA_LAG_MS

    def _before_calls_in_flight(self, process, at_ms):
        """When a reply that the process took in at `at_ms` may have left the table."""
        if process.troubled_ms < at_ms - process.timeout_ms:
            return at_ms - 3 * self._scenario.latency_ms
        frozen_ms = [
            start for start, end in process.freezes_ms if end >= at_ms - process.timeout_ms
        ]
        return min([at_ms, *frozen_ms]) - process.timeout_ms

    def _reached(self, claim):
        """The buckets that any call may read or write. An adjustment keeps to its lease's."""
        return self._possible(claim.lease or claim, claim.demand or {RESOURCE: {}})

    def _possible(self, claim, demand):
        """The amounts by bucket that a call may debit."""
        return {b: amounts for chain in self._chains(claim, demand) for b, amounts in chain.items()}

    def _chains(self, claim, demand):
        """The same, for each chain that the call's policy may show."""
        lines = self._hierarchy.lines_since(claim.entity_id, claim.policy_since_ms, cascading=True)
        for line in lines:
            chain = {}
            for entity_id in line:
                chain |= {(entity_id, resource): amounts for resource, amounts in demand.items()}
                spanning = entity_id, "*"
                versions = self._history.versions_at(spanning, claim.ended_ms)
                if names := self._history.levels(spanning, versions)[-1].specs:
                    sums = sum((Counter(amounts) for amounts in demand.values()), Counter())
                    asked = {name for amounts in demand.values() for name in amounts}
                    chain[spanning] = {name: sums[name] for name in names if name in asked}
            yield chain


def _flat(amounts_by_bucket, buckets, spared):
    flat = {(b, name): n for b in buckets for name, n in amounts_by_bucket[b].items()}
    return {key: amount for key, amount in flat.items() if key not in spared}
