"""Every operation of a limiter: as a flow, or where it needs no call, on the caller's thread."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from shardgate_core.effects import Flow, Sleep, Spawn, run_all
from shardgate_core.errors import RateLimiterUnavailable, ShardgateError
from shardgate_core.table import Environment, Table

from .._bucket.inspection import status_of
from .._model.lru import Lru
from .._model.settings import Settings
from .._model.status import Status
from .._policy.chain import ChainKey, Link
from . import adjustment
from .admission import Admission
from .context import Context
from .refusal import Refused, too_large
from .request import Grant, Holding, Request
from .turns import OVERLOADED
from .waiting import WaitingRoom


class Engine:
    def __init__(self, env: Environment, settings: Settings) -> None:
        self.context = Context(env, settings)
        self._waiting = WaitingRoom(self.context)
        self._refused: Lru[ChainKey, Refused] = Lru()

    def begin(self, request: Request, start: Callable[[Flow[Any]], None]) -> Grant | None:
        """On the caller's thread. Note the time, and answer if that needs no flow.

        Handing a request to the flows' thread costs more than any of these answers does.
        """
        context = self.context
        request.arrived, request.answers_before = context.env.monotonic(), context.breaker.answers
        if request.wait_seconds:
            return None
        if refused := self._refused.peek(request.chain_key):
            self._refuse_again(request, refused)
        if context.settings.prepay_seconds:
            request.grant = self._grant_prepaid(request, start)
        if request.grant is None and context.turns.is_hopeless(request.chain_key):
            request.grant = self.answer_alone(request, OVERLOADED)
        return request.grant

    def acquire(self, request: Request) -> Flow[Grant]:
        """For a request that `begin` did not answer."""
        try:
            if request.wait_seconds:
                request.grant = yield from self._waiting.admit(request)
            else:
                request.grant = yield from Admission(self.context, request).run()
        except Refused as refused:
            if len(refused.holdings) == 1 and not (request.wait_seconds or request.trace.degraded):
                self._refused.put(request.chain_key, replace(refused))  # without its traceback
            raise refused.public(refused.now_ms) from None
        if request.abandoned:
            yield Spawn(self.release_quietly(request.grant))
        return request.grant

    def answer_alone(self, request: Request, reason: str) -> Grant:
        """On the caller's thread, with no flow or once it has given up on its flow."""
        try:
            grant = self.context.fallback.admit(request)
        except Refused as refused:
            raise refused.public(refused.now_ms) from None
        if grant is None:
            raise RateLimiterUnavailable(reason) from None
        return grant

    def abandon(self, request: Request) -> Flow[None]:
        """Its caller left before it had the lease, so nothing is owed."""
        request.abandoned = True
        if request.nudge:
            request.nudge.set(None)
        if request.grant:
            yield from self.release_quietly(request.grant)

    def release_quietly(self, grant: Grant) -> Flow[None]:
        with suppress(ShardgateError):  # the charge stands, which errs on the safe side
            yield from adjustment.release(self.context, grant)

    def peek(self, chain_key: ChainKey, arrived: float) -> Flow[Status]:
        context = self.context
        table = Table(context.env, arrived + context.settings.budget_seconds)
        context.breaker.check()
        yield from context.turns.take(chain_key, arrived, table.deadline)
        chain = yield from context.loader.resolve(table, chain_key)

        def read(link: Link) -> Flow[Status]:
            bucket = context.open_bucket(link.spec, table.deadline)
            family = yield from bucket.survey()
            yield from bucket.catch_up(family.values())
            return status_of(
                bucket.spec, family, bucket.now_ms(), disabled=bucket.spec.policy.disabled
            )

        own, *others = yield from run_all([read(link) for link in chain.links])
        return replace(
            own,
            statuses=tuple(status for each in (own, *others) for status in each.statuses),
            disabled=bool(chain.disabled) or any(each.disabled for each in (own, *others)),
        )

    def drain(self) -> Flow[None]:
        """Return prepaid tokens, and let writes in flight finish, within one timeout."""
        context = self.context
        deadline = context.new_deadline()
        while context.env.monotonic() < deadline:
            yield from context.prepay.return_all(deadline)
            if context.lanes.is_idle:
                return
            yield Sleep(0.005)

    def _refuse_again(self, request: Request, refused: Refused) -> None:
        """A short cut for a flood: the rejection cache's last answer, if it would give it again."""
        context, holding = self.context, refused.slowest
        spec, now_ms = holding.link.spec, context.env.now_ms()
        chain = context.policies.fresh_chain(request.chain_key, now_ms)
        if (
            chain is not None
            and chain.links[0] is holding.link
            and request.demand.get(spec.key.resource) == holding.amounts
            and holding.view.last_refusal(spec, holding.amounts, now_ms) is refused.refusal
            and not context.breaker.is_open()
        ):
            raise refused.public(now_ms)

    def _grant_prepaid(self, request: Request, start: Callable[[Flow[Any]], None]) -> Grant | None:
        """Only if blocks cover every bucket, and nothing else about the request needs judging."""
        context = self.context
        now_ms = context.env.now_ms()
        chain = context.policies.fresh_chain(request.chain_key, now_ms)
        if chain is None or chain.disabled or not chain.defines(request.demand):
            return None
        holdings = [
            Holding(link, context.repository._peek(link.spec), link.amounts(request.demand))
            for link in chain.links
        ]
        for holding in holdings:
            if too_large(holding) or context.unmetered.bears_on(holding.link.spec.key):
                return None
        owing = [holding for holding in holdings if holding.amounts]
        if context.breaker.is_open() or not context.prepay.cover_all(owing, now_ms):
            return None
        for holding in owing:
            if restock := context.prepay.note_demand(holding, now_ms):
                start(restock)
        request.trace.route = "prepaid"
        return Grant(chain, holdings, request.demand, context.env)
