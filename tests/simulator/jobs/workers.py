"""A process that starts jobs, repeats them, and finishes those that others started."""

from functools import partial

from shardgate import Lease
from shardgate._admission import adjustment, leases
from shardgate._admission.engine import Engine
from shardgate._admission.request import make_chain_key, make_request
from shardgate._model.errors import PAUSE, RateLimitExceeded, UnknownLease, cause_of
from shardgate._model.settings import Settings
from shardgate._runtime.connection import Connection
from shardgate_core.errors import RateLimiterUnavailable
from shardgate_core.state import Writer
from shardgate_core.table import Environment
from tests.simulator.jobs.oracle import ORG, QUOTA_NAME
from tests.simulator.oracle.violation import Violation
from tests.simulator.process import Process
from tests.simulator.units import TOKEN

RESOURCE = "llm"


class Worker(Process):
    def __init__(self, world, name):
        scenario = world.scenario
        super().__init__(world, name, scenario.timeout_seconds, 64)
        settings = Settings(
            timeout=scenario.timeout_seconds,
            config_cache_ttl=scenario.config_cache_ttl,
            rejection_cache_ttl=scenario.rejection_cache_ttl,
            record_refusals=False,
        )
        attempt_seconds = Connection(world.store.name, scenario.timeout_seconds).attempt_seconds
        timing = self.clock, self.monotonic, attempt_seconds
        self.engine = Engine(
            Environment(world.store.name, Writer.CLIENT, *timing, self.rng), settings
        )
        self._leases = {}  # the only references to them, so that one can be dropped
        self._acquires = []  # [when it began, when it ended]

    def on_reply(self, reply):
        self.engine.context.breaker.on_reply(reply)

    def acquires_since(self, since_ms):
        return sum(ended_ms >= since_ms for _, ended_ms in self._acquires)

    def acquire(self, job):
        consume = {QUOTA_NAME: job.amount / TOKEN, "streams": 1}
        wait = self.rng.choice([0, 0, 0, 2])
        request = make_request(job.entity_id, RESOURCE, consume, None, None, wait, job.lease_id)
        span = [self.true_ms(), float("inf")]
        self._acquires.append(span)

        def flow():
            return self.engine.begin(request, self.start) or (
                yield from self.engine.acquire(request)
            )

        def then(result):
            span[1], request.ledger = self.true_ms(), None
            if isinstance(result, RateLimitExceeded):
                self._on_refusal(result, span, wait)
            elif not isinstance(result, Exception):
                self._on_grant(job, result)

        self._run("acquire", job, flow(), then, wait_ms=wait * 1000)

    def pick_up(self, job):
        def then(result):
            if isinstance(result, UnknownLease) and was_admitted:
                raise Violation("lost lease", f"{job.entity_id} has no lease")
            if not isinstance(result, Exception):
                self._on_grant(job, result)
                self.start(self.engine.context.slots.adopt(result.holdings))

        was_admitted = job.is_admitted
        self._run("lease", job, self.engine.find_lease(job.entity_id, job.lease_id), then)

    def pause_org(self):
        pauses, seconds = self._world.pauses, self.rng.uniform(0.2, 3)
        until_ms = round((self.clock() + seconds) * 1000)
        pauses.on_asked(until_ms)
        flow = self.engine.pause(make_chain_key(ORG, (RESOURCE,), None), until_ms)
        self._run("pause", None, flow, lambda error: error or pauses.on_paused(until_ms))

    def _on_grant(self, job, ledger):
        world, (holding,) = self._world, ledger.holdings
        world.slots.on_open(holding.holder_id, self)
        if not job.is_admitted:
            job.is_admitted = True
            world.pauses.on_grant(job)
            world.jobs.expect(job, job.amount)
        self._leases[key := object()] = Lease(ledger, False, None)
        seconds = self.rng.choice([0.05, 0.5, 2 * world.hold_seconds]) * self.rng.random()
        self._timeline.after(seconds, lambda: self.when_running(partial(self._report, job, key)))

    def _on_refusal(self, error, span, wait):
        since_ms = span[0] - self.timeout_ms
        if cause_of(error).limit_name == PAUSE:
            self._world.pauses.on_refusal(span[0], 0 if wait else error.retry_after_seconds * 1000)
        elif self.troubled_ms < since_ms:
            rivals = self.acquires_since(span[0]) - 1
            self._world.slots.on_refusal(span[0] - 3 * self._world.scenario.latency_ms, rivals)

    def _report(self, job, key):
        """A credit counts from when it is asked for, and a debit from when it is answered."""
        jobs, is_relative = self._world.jobs, job.settles_to is None
        amount = self.rng.choice([-3, -1, 2, 5]) * TOKEN if is_relative else job.settles_to
        jobs.expect(job, job.least + min(0, amount) if is_relative else min(job.least, amount))

        def then(error):
            if error is None:
                jobs.expect(job, job.least + max(0, amount) if is_relative else amount)
            self._let_go(job, key)

        ledger, amounts = self._leases[key]._ledger, {QUOTA_NAME: amount}
        flow = leases.adjust(self.engine.context, ledger, RESOURCE, amounts, relative=is_relative)
        self._run("adjust" if is_relative else "settle", job, flow, then)

    def _let_go(self, job, key):
        ledger, is_finished = self._leases.pop(key)._ledger, self.rng.random() < 0.7
        self._world.slots.on_close(ledger.holdings[0].holder_id, self, is_finished=is_finished)
        if is_finished:
            self._run("finish", job, adjustment.finish(self.engine.context, ledger))

    def _run(self, what, job, flow, then=lambda result: None, wait_ms=0):
        world, started_ms = self._world, self.true_ms()
        world.counts["operations"] += 1
        world.log(self.name, what, job)

        def ended(result):
            world.counts[f"{what}: {type(result).__name__.replace('NoneType', 'done')}"] += 1
            world.log(
                self.name, what, job, "gives", result if isinstance(result, Exception) else "ok"
            )
            took_ms = self.true_ms() - started_ms
            if took_ms > self.timeout_ms + wait_ms and self.thawed_ms < started_ms:
                raise Violation("slow", f"{what} of {self.name} took {took_ms:.0f} ms")
            if isinstance(result, RateLimiterUnavailable):
                if job:
                    job.is_in_doubt = True
            elif isinstance(result, Exception) and not isinstance(result, _ANSWERS):
                raise Violation("error", f"{what} raised {result!r}") from result
            then(result)

        self.start(flow, ended)


_ANSWERS = RateLimitExceeded, UnknownLease
