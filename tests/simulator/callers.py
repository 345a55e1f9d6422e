"""A client process, and the callers in it."""

from collections import deque
from functools import partial
from itertools import islice

from shardgate._admission import leases
from shardgate._admission.engine import Engine
from shardgate._admission.request import make_chain_key, make_request
from shardgate._model.amounts import less
from shardgate._model.errors import OutOfCredits, RateLimitExceeded
from shardgate._model.settings import Settings
from shardgate._runtime.connection import Connection
from shardgate_core.errors import RateLimiterUnavailable
from shardgate_core.state import Writer
from shardgate_core.table import Environment
from tests.simulator.oracle.calls import Claim
from tests.simulator.process import Process
from tests.simulator.scenario import (
    CREDITS,
    CREDITS_SCALE,
    INLINE,
    LOCAL_FRACTION,
    OTHER_RESOURCE,
    RESOURCE,
)
from tests.simulator.units import TOKEN


class Client(Process):
    def __init__(self, world, name):
        scenario = world.scenario
        connection = Connection(world.store.name, scenario.timeout_seconds)
        super().__init__(world, name, scenario.timeout_seconds, scenario.most_calls)
        settings = Settings(
            timeout=scenario.timeout_seconds,
            on_unavailable=scenario.on_unavailable,
            local_fraction=LOCAL_FRACTION,
            config_cache_ttl=scenario.config_cache_ttl,
            rejection_cache_ttl=scenario.rejection_cache_ttl,
            speculative_writes=self.rng.random() >= scenario.read_first_rate,
            wcu_per_second=scenario.wcu_per_second,
            prepay_seconds=scenario.prepay_seconds,
        )
        timing = self.clock, self.monotonic, connection.attempt_seconds
        env = Environment(world.store.name, Writer.CLIENT, *timing, self.rng)
        self.engine = Engine(env, settings)
        self._oracle = world.oracle.calls
        self._calls = deque()  # oldest first
        self._adjustments = []
        self._thawing = []  # work that goes on with the next caller, as in a Lambda

    def on_reply(self, reply):
        self.engine.context.breaker.on_reply(reply)

    def claims(self):
        return (*islice(self._calls, 1), *self._adjustments)

    def call(self, entity_id):
        """One caller arrives."""
        rng, scenario = self.rng, self._world.scenario
        while self._thawing:
            self._later(rng.random() * scenario.latency_ms / 1000, self._thawing.pop())
        if rng.random() < 0.02:
            chain_key = make_chain_key(entity_id, (RESOURCE,), self._inline(entity_id))
            self._run(
                "peek", self.engine.peek(chain_key, self.monotonic()), self._claim(entity_id, {})
            )
            return
        resources = [RESOURCE, OTHER_RESOURCE][: 1 + (rng.random() < scenario.also_rate)]
        demand = {resource: self._draw_amounts() for resource in resources}
        wait_seconds = rng.choice([0.3, 3]) if rng.random() < scenario.wait_rate else 0
        self._acquire(entity_id, demand, wait_seconds)

    def _inline(self, entity_id):
        return self._world.inline_limits if entity_id == INLINE else None

    def _draw_amounts(self):
        rng, scenario = self.rng, self._world.scenario
        fraction = scenario.request_fraction if rng.random() < 0.97 else rng.choice([0.3, 0.7])
        limits = [limit for limit in scenario.limits if rng.random() < 0.9] or scenario.limits
        sizes = {limit.name: limit.burst or limit.amount for limit in limits}
        if scenario.has_credits and rng.random() < 0.9:
            sizes[CREDITS.name] = CREDITS_SCALE
        return {
            name: scenario.rounded(size * TOKEN * fraction * rng.uniform(0.5, 1.5))
            for name, size in sizes.items()
        }

    def _claim(self, entity_id, demand, **fields):
        now_ms = self._timeline.now_ms
        if self.engine.context.buckets.is_idle:
            # A prepaid block goes back on its own, after the call that ordered it has returned.
            prepay_ms = self._world.scenario.prepay_seconds * 1000
            over_ms = now_ms - (prepay_ms and prepay_ms + self.timeout_ms)
            while self._calls and max(self._calls[0].ended_ms, self.thawed_ms) < over_ms:
                self._calls.popleft()
            self._adjustments = [claim for claim in self._adjustments if claim.is_open]
        claim = Claim(self, entity_id, demand, now_ms, **fields)
        (self._adjustments if claim.lease else self._calls).append(claim)
        return claim

    def _run(self, what, flow, claim, then=lambda result: None):
        world = self._world
        world.counts["operations"] += 1
        world.log(self.name, what, claim.entity_id, claim.demand)

        def ended(result):
            claim.ended_ms = self._timeline.now_ms
            world.counts[f"{what}: {type(result).__name__.replace('NoneType', 'done')}"] += 1
            world.log(self.name, what, "gives", result if isinstance(result, Exception) else "ok")
            self._oracle.on_return(claim, result)
            then(result)

        self.start(flow, ended)

    def _later(self, seconds, action):
        self._timeline.after(seconds, lambda: self.when_running(action))

    def _acquire(self, entity_id, demand, wait_seconds=0, retry_of=None):
        rng, scenario = self.rng, self._world.scenario
        tokens = {
            r: {name: n / TOKEN for name, n in amounts.items()} for r, amounts in demand.items()
        }
        consume = tokens.pop(RESOURCE)
        inline = self._inline(entity_id)
        request = make_request(entity_id, RESOURCE, consume, inline, tokens or None, wait_seconds)
        claim = self._claim(entity_id, demand, wait_ms=wait_seconds * 1000, retry_of=retry_of)
        claim.request = request

        def cancel():
            if claim.is_open:
                self._run("cancel", self.engine.abandon(request), self._claim(entity_id, {}))

        def then(result):
            self._world.counts[f"route: {request.cost.route}"] += 1
            if request.is_degraded:
                self._oracle.on_degraded(claim)
            if request.is_abandoned:
                return
            if isinstance(result, RateLimitExceeded) and not wait_seconds:
                self._oracle.on_refusal(claim, result.retry_after_seconds * 1000)
                if result.retry_after_seconds < 100 and rng.random() < 0.1:
                    retry = partial(self._acquire, entity_id, demand, retry_of=claim)
                    self._later(result.retry_after_seconds, retry)
            elif isinstance(result, OutOfCredits):
                self._oracle.on_out_of_credits(claim)
            elif not isinstance(result, Exception):
                self._oracle.on_grant(claim, result)
                self._plan_follow_up(claim, result)

        if rng.random() < scenario.cancel_rate:
            self._later(rng.random() * scenario.latency_ms / 500, cancel)
        self._run("acquire", self._acquiring(request), claim, then)

    def _acquiring(self, request):
        return self.engine.begin(request, self.start) or (yield from self.engine.acquire(request))

    def _plan_follow_up(self, lease, ledger):
        rng, scenario = self.rng, self._world.scenario
        if scenario.follow_ups and rng.random() < scenario.follow_up_rate:
            follow_up = partial(self._follow_up, lease, ledger)
            if rng.random() < 0.3:
                self._thawing.append(follow_up)
            else:
                self._later(rng.choice([0.01, 0.3, 0.3, 3, 30]) * rng.random(), follow_up)

    def _follow_up(self, lease, ledger):
        rng, context, scenario = self.rng, self.engine.context, self._world.scenario
        kind = rng.choice(scenario.follow_ups)
        if kind == "release":
            demand = {r: dict.fromkeys(amounts, 0) for r, amounts in lease.demand.items()}
            flow = leases.release(context, ledger)
        else:
            most = {"settle_lower": 1, "settle_higher": 2, "adjust_into_debt": 6}[kind]
            held = lease.demand[RESOURCE]
            totals = {name: scenario.rounded(n * most * rng.random()) for name, n in held.items()}
            demand = {**lease.demand, RESOURCE: totals}
            relative = kind == "adjust_into_debt"
            amounts = {name: n - held[name] * relative for name, n in totals.items()}
            flow = leases.adjust(context, ledger, RESOURCE, amounts, relative=relative)
        claim = self._claim(lease.entity_id, demand, lease=lease)
        self._oracle.before_adjustment(claim)

        def then(result):
            unpaid = (less(a.amounts, a.paid()) for a in ledger.accounts if a.is_metered)
            if result is None and any(n > 0 for amounts in unpaid for n in amounts.values()):
                self._oracle.on_degraded(claim)
                result = RateLimiterUnavailable()  # which these modes do not raise
            self._oracle.after_adjustment(claim, result)
            if result is None:  # one that failed may still be writing
                self._adjustments.remove(claim)
            elif not claim.forced:
                self._later(rng.choice([0, 0.3, 10]) * rng.random(), repeat)

        def repeat():
            totals = demand[RESOURCE]
            again = leases.adjust(context, ledger, RESOURCE, totals, relative=False)
            self._run("repeat", again, self._claim(lease.entity_id, demand, lease=lease))

        self._run(kind, flow, claim, then)
