"""What stored leases, slots and pauses promise, held against every write and every answer."""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass, field

from shardgate_core import codec
from shardgate_core.keys import BUCKET_SORT_KEY
from tests.simulator.oracle.violation import Violation

ORG, QUOTA_NAME = "org", "n"


@dataclass(eq=False)
class Job:
    """It has an entity of its own, so that entity's usage is what its lease was charged."""

    entity_id: str
    amount: int
    lease_id: str | None
    settles_to: int | None  # or else it is adjusted, by several processes
    first_asked_ms: float
    least: int = 0  # that it must have been charged, given what its callers did and were told
    is_admitted: bool = False
    is_in_doubt: bool = False  # one of its calls had no answer


@dataclass(eq=False)
class Holder:
    """One slot, which several processes may have open."""

    open_in: Counter = field(default_factory=Counter)
    closed_ms: float = -math.inf  # when a process last let go of it
    is_finished: bool = False


class JobChecks:
    def __init__(self, world):
        self._world = world
        self._jobs = {}
        self._charged = Counter()

    def add(self, job):
        self._jobs[job.entity_id] = job

    def on_write(self, old, new):
        after = codec.decode(new)
        before = codec.decode(old) if old and old["inc"] == new["inc"] else None
        entity_id = after.key.entity_id
        if before is None or before.family == after.family:  # a merge only moves the counters
            earlier = sum(before.counters.values()) if before else 0
            self._charged[entity_id] += sum(after.counters.values()) - earlier
        self._check(entity_id)

    def expect(self, job, least):
        job.least = least
        self._world.counts["charges judged"] += 1
        self._check(job.entity_id)
        self._check(ORG)

    def check_at_end(self, used_by_balance):
        """`used_by_balance` is what the organisation's quota lacks."""
        if used_by_balance < self._charged[ORG]:
            raise Violation("over-admission", "the quota got back more than usage did")
        if self._world.scenario.fault_rate:
            return
        for job in self._jobs.values():
            if not job.is_in_doubt and self._charged[job.entity_id] != job.least:
                charged = self._charged[job.entity_id]
                raise Violation("overcharge", f"{job} was charged {charged}")

    def _check(self, entity_id):
        jobs = self._jobs.values() if entity_id == ORG else [self._jobs[entity_id]]
        if (charged := self._charged[entity_id]) < (least := sum(job.least for job in jobs)):
            raise Violation("over-admission", f"{entity_id} owes {least} and has paid {charged}")


class SlotChecks:
    def __init__(self, world, cap, hold_ms):
        self.holders = defaultdict(Holder)  # by id, from when a caller is given it
        self._world = world
        self._cap = cap
        self._hold_ms = hold_ms
        self._skew_ms = world.scenario.skew_ms
        self._until_ms = {}  # by id, as the item has it
        self._history = []  # (when it stopped being so, the above)

    def on_write(self, new, sent):
        now_ms, before = self._world.timeline.now_ms, self._until_ms
        members = new.get("held", {}).get("SS", ())
        self._until_ms = {each: int(new["x" + each]["N"]) for each in members}
        self._history.append((now_ms, before))
        if len(members) > self._cap:
            raise Violation("over-admission", f"{len(members)} hold {self._cap} slots")
        for holder_id in before.keys() & self.holders.keys():
            self._check_kept(holder_id, before[holder_id], self._until_ms.get(holder_id))
        for holder_id, until_ms in self._until_ms.items():
            if until_ms != before.get(holder_id):
                self._check_expiry(holder_id, until_ms, sent)

    def on_open(self, holder_id, process):
        self.holders[holder_id].open_in[process] += 1
        was_taken = any(holder_id in item for _, item in [*self._history, (0, self._until_ms)])
        if not was_taken:
            raise Violation("over-admission", f"{process.name} was given a slot that it never took")

    def on_close(self, holder_id, process, *, is_finished):
        holder = self.holders[holder_id]
        holder.open_in[process] -= 1
        holder.closed_ms = self._world.timeline.now_ms
        holder.is_finished |= is_finished

    def on_refusal(self, since_ms, rivals):
        """`rivals` are the other calls of its process, which may have been served ahead of it."""
        self._world.counts["refusals for slots judged"] += 1
        items = [item for ms, item in self._history if ms >= since_ms] + [self._until_ms]
        live = max(sum(until_ms > since_ms for until_ms in item.values()) for item in items)
        if live + rivals < self._cap:
            raise Violation("needless refusal", f"only {live} of {self._cap} slots were held")

    def _check_kept(self, holder_id, was_until_ms, until_ms):
        holder, now_ms = self.holders[holder_id], self._world.timeline.now_ms
        if until_ms is not None and until_ms < was_until_ms:
            raise Violation("over-admission", f"slot {holder_id} was shortened")
        if until_ms is not None or holder.is_finished:
            return
        self._world.counts["slots reclaimed"] += 1
        if was_until_ms > now_ms + self._skew_ms + 1:
            raise Violation("over-admission", f"slot {holder_id} was taken before it had lapsed")
        is_calm = not self._world.scenario.fault_rate and holder.closed_ms < 0
        if is_calm and any(holder.open_in.values()):
            raise Violation("over-admission", f"slot {holder_id} lapsed in a healthy process")

    def _check_expiry(self, holder_id, until_ms, sent):
        holder, alive_ms = self.holders.get(holder_id), sent.at_ms
        process = sent.process  # which may yet be storing the lease that it is to be given
        is_acquiring = process.acquires_since(sent.at_ms)
        is_renewal = holder_id in self._history[-1][1]
        if holder and is_renewal and not (holder.open_in[process] or is_acquiring):
            alive_ms = min(alive_ms, holder.closed_ms)
        if until_ms > alive_ms + self._hold_ms + self._skew_ms + 1:
            raise Violation("leaked slot", f"slot {holder_id} outlives its holder")


class PauseChecks:
    def __init__(self, world):
        self._world = world
        self._asked_until_ms = -math.inf
        self._promised = []  # (from when, until when)

    def on_asked(self, until_ms):
        self._asked_until_ms = max(self._asked_until_ms, until_ms)

    def on_paused(self, until_ms):
        self._promised.append((self._world.timeline.now_ms, until_ms))

    def on_grant(self, job):
        latest_ms = self._world.timeline.now_ms + self._world.scenario.skew_ms + 1
        if any(since < job.first_asked_ms and latest_ms < until for since, until in self._promised):
            raise Violation("over-admission", f"{job.entity_id} was admitted during a pause")

    def on_refusal(self, started_ms, retry_after_ms):
        self._world.counts["refusals by a pause judged"] += 1
        if started_ms + retry_after_ms > self._asked_until_ms + 2:
            raise Violation("needless refusal", "a refusal outlasts every pause")


def is_shard(item):
    return item["SK"]["S"] == BUCKET_SORT_KEY
