"""What `on_unavailable` lets through, held against textbook buckets of each process's own.

These hold only while the policy stands still, and once the process has read it.
"""

import math
from collections import defaultdict

from tests.simulator.oracle.violation import Violation
from tests.simulator.scenario import LOCAL_FRACTION, LONER, RESOURCE
from tests.simulator.units import GRAIN, TOKEN

_PERIODS_MS = {"* * * * *": 60_000, "hour": 3_600_000, "day": 86_400_000}


class _Meter:
    """One limit, or a fraction of it. A call counts at any moment of its life that suits it."""

    def __init__(self, limit, fraction, timeout_ms):
        self._period_ms = _PERIODS_MS.get(limit.reset)
        self._per_ms = (
            0 if limit.reset else limit.amount * TOKEN * fraction / (limit.period_seconds * 1000)
        )
        self._capacity = (limit.burst or limit.amount) * TOKEN * fraction
        self._slack = 2 * GRAIN + self._per_ms * timeout_ms
        self._used, self._at_ms = 0, -math.inf

    def take(self, amount, started_ms, now_ms):
        """False if that overdraws it. A negative amount is a refund."""
        if not self._period_ms:
            self._used = max(0, self._used - self._per_ms * min(now_ms - self._at_ms, 1e15))
        elif self._at_ms < 0 or now_ms // self._period_ms != self._at_ms // self._period_ms:
            self._used = 0
        self._at_ms = now_ms
        if self._period_ms and started_ms // self._period_ms != now_ms // self._period_ms:
            return True
        self._used = max(0, self._used + amount)
        return amount <= 0 or self._used <= self._capacity + self._slack


class UnmeteredChecks:
    def __init__(self, scenario, counts):
        self._scenario = scenario
        self._counts = counts
        self._limits = [
            limit
            for limit in scenario.limits
            if not (limit.soft or limit.schedule or scenario.admin_actions)
            and (limit.reset is None or limit.reset in _PERIODS_MS)
        ]
        self._meters = defaultdict(dict)  # by process and kind, then by limit name
        self._know_policy = set()

    def on_grant(self, claim, is_degraded, is_sharded):
        process = claim.process
        if not is_degraded:
            self._know_policy.add(process)
        if claim.entity_id != LONER or process not in self._know_policy:
            return
        if is_degraded and self._scenario.on_unavailable == "local":
            claim.meters.append("a fraction of the limit")
        if not is_degraded or not process.may_see_an_outage():
            self._counts["unmetered grants judged"] += is_degraded and bool(self._limits)
            claim.meters += ["the limit unmetered"] * is_degraded
            # The shards that a process has seen stand for the rest, which is only an estimate.
            claim.meters += ["the limit"] * (not is_sharded)
        self._take(claim, claim, claim.demand[RESOURCE])

    def on_adjustment(self, claim):
        """Charging more is never refused, so only refunds matter."""
        before, after = claim.lease.demand[RESOURCE], claim.demand[RESOURCE]
        self._take(claim.lease, claim, {n: min(0, after[n] - before[n]) for n in before})

    def _take(self, lease, claim, amounts):
        process = claim.process
        now_ms = round(process.clock() * 1000)  # as the guarantees say that a clock is read
        started_ms = now_ms - (process.true_ms() - claim.started_ms)
        for kind in lease.meters:
            fraction = LOCAL_FRACTION if "fraction" in kind else 1
            for limit in self._limits:
                new = _Meter(limit, fraction, process.timeout_ms)
                meter = self._meters[process, kind].setdefault(limit.name, new)
                is_within = meter.take(amounts.get(limit.name, 0), started_ms, now_ms)
                if not is_within and process.thawed_ms < 0:
                    raise Violation(
                        "over-admission", f"{process.name} alone admitted more than {kind} {limit}"
                    )
