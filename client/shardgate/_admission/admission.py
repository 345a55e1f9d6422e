"""One attempt to admit a request: every bucket of its chain, or none."""

from typing import Any, cast

from shardgate_core.effects import Flow, attempt_all, run_all
from shardgate_core.errors import RateLimiterUnavailable
from shardgate_core.shards import HotKey
from shardgate_core.state import Delta
from shardgate_core.table import Table
from shardgate_core.writes import debit_would_pass

from .._bucket.reading import Refusal
from .._bucket.receipts import Order, counters_of
from .._policy.chain import Chain, Link, disabled_error
from .._policy.documents import SYSTEM, Subject
from .context import Context
from .refusal import check_sizes, refused, too_large
from .request import CallerLeft, Grant, Holding, Request


class Admission:
    __slots__ = ("_began", "_context", "_deadline", "_early", "_holdings", "_request")

    def __init__(self, context: Context, request: Request) -> None:
        self._context = context
        self._request = request
        self._began = self._deadline = 0.0  # until its turn
        self._holdings: list[Holding] = []
        self._early: Holding | None = None  # debited before its policy was known

    def run(self) -> Flow[Grant]:
        context, request = self._context, self._request
        try:
            try:
                chain = yield from self._admit()
                return Grant(chain, self._holdings, request.demand, context.env)
            except RateLimiterUnavailable:
                if request.abandoned:
                    raise
                probe_key = SYSTEM.item_key(context.settings.namespace)
                yield from context.breaker.on_timeout(
                    request.answers_before, context.new_table, probe_key
                )
                if grant := context.fallback.admit(request, self._holdings):
                    return grant
                raise
            finally:
                if request.trace.calls and self._deadline:
                    context.turns.note_duration(context.env.monotonic() - self._began)
        except Exception:
            held = [h for h in (*self._holdings, self._early) if h and h.receipts]
            if held:
                give_back = context.lanes.give_back_quietly
                yield from attempt_all(
                    [give_back(h.link.spec, h.receipts, self._deadline) for h in held]
                )
                for holding in held:
                    holding.reading = holding.last_seen(context.env.now_ms())
            raise

    def _take_turn(self) -> Flow[None]:
        """A request with `wait=` may spend that time in the queue, and still has its budget."""
        context, request = self._context, self._request
        budget_seconds = context.settings.budget_seconds
        context.breaker.check()
        yield from context.turns.take(
            request.chain_key, request.arrived, request.waits_until + budget_seconds
        )
        if request.abandoned:
            raise CallerLeft
        context.breaker.check()
        if request.wait_seconds:
            request.answers_before = context.breaker.answers
        self._began = context.env.monotonic()
        self._deadline = min(self._began, request.waits_until) + budget_seconds

    def _admit(self) -> Flow[Chain]:
        context, request = self._context, self._request
        yield from self._take_turn()
        chain = context.policies.fresh_chain(request.chain_key, context.env.now_ms())
        has_only_waited = False
        if chain is None or not chain.defines(request.demand):
            calls_before = request.trace.calls
            has_only_waited = context.loader.is_busy
            chain = yield from self._resolve(chain)
            has_only_waited &= request.trace.calls == calls_before
        chain.check_enabled()
        chain.check_names(request.demand)
        holdings = [self._holding(link) for link in chain.links]
        check_sizes(holdings)
        self._holdings = holdings
        if self._early:
            yield from self._use_early_debit(self._early)
        elif has_only_waited:
            # Any number may have waited for another's read of the policy, as they made no call.
            yield from self._take_turn()
        yield from self._debit_all()
        return chain

    def _debit_all(self) -> Flow[None]:
        context = self._context
        now_ms = context.env.now_ms()
        owing = []
        for holding in self._holdings:
            if holding.amounts and not holding.receipts:
                if context.settings.prepay_seconds and (
                    yield from context.prepay.cover(holding, now_ms)
                ):
                    self._request.trace.took("prepaid")
                else:
                    owing.append(holding)
        refusals = {
            holding: refusal
            for holding in owing
            if (refusal := holding.view.refusal(holding.link.spec, holding.amounts, now_ms))
        }
        refusals |= self._unmetered_refusals(owing)
        if not refusals and len(owing) > 1:
            # An empty child must not keep draining and refilling its parent.
            for holding in [h for h in owing if h.view.looks_short(h.amounts)][:1]:
                owing.remove(holding)
                refusals = yield from self._debit([holding])
        if not refusals and owing:
            refusals, owing = (yield from self._debit(owing)), []
        refusals = refusals or self._unmetered_refusals(self._holdings)
        if refusals:
            untried = [holding for holding in owing if holding not in refusals]
            if untried:
                refusals |= yield from self._inspect(untried)
            raise refused(self._holdings, refusals, context.env.now_ms())

    def _unmetered_refusals(self, holdings: list[Holding]) -> dict[Holding, Refusal]:
        """The table's tokens include those that this process handed out under overload."""
        unmetered, refusals = self._context.unmetered, {}
        for holding in holdings:
            if not unmetered.bears_on(holding.link.spec.key):
                continue
            now_ms, is_paid = self._context.env.now_ms(), bool(holding.receipts)
            if is_paid or holding.view.trusted(holding.link.spec, now_ms):
                seen = holding.last_seen(now_ms)
                if refusal := unmetered.refusal(seen, holding.amounts, is_paid=is_paid):
                    refusals[holding] = refusal
        return refusals

    def _holding(self, link: Link) -> Holding:
        view = self._context.repository._view(link.spec)
        return Holding(link, view, link.amounts(self._request.demand))

    def _resolve(self, chain: Chain | None) -> Flow[Chain]:
        """Read the policy, beside a debit under the one that it most likely is."""
        context, request = self._context, self._request
        table = Table(context.env, self._deadline)
        guess = None if chain else self._guess()
        try:
            if chain is None:
                flows: list[Flow[Any]] = [context.loader.resolve(table, request.chain_key)]
                flows += [self._debit_early(guess)] if guess else []
                chain = cast(Chain, (yield from run_all(flows))[0])
            # A limit stored a moment ago may not have reached an eventually consistent read.
            unknown = not chain.defines(request.demand)
            if unknown and not context.policies.was_read_consistently(request.chain_key):
                chain = yield from context.loader.resolve(table, request.chain_key, afresh=True)
        finally:
            request.trace.calls += table.calls
        if guess:
            context.last_guess_held = _same_bucket(guess.link, chain.links[0])
        elif not chain.links[0].spec.policy.has_entity_levels:
            context.last_guess_held = True
        return chain

    def _guess(self) -> Holding | None:
        context, request = self._context, self._request
        if (
            not (context.settings.speculative_writes and context.last_guess_held)
            or context.settings.prepay_seconds
            or context.loader.is_loading(Subject("entity", request.chain_key.entity_id))
            or context.policies.is_known(request.chain_key.entity_id, context.env.now_ms())
        ):
            return None
        chain = context.policies.last_known_chain(request.chain_key)
        if chain is None or chain.disabled or not chain.defines(request.demand):
            return None
        holdings = [self._holding(link) for link in chain.links]
        doubtful = any(h.view.looks_short(h.amounts) or too_large(h) for h in holdings)
        return None if doubtful else holdings[0]

    def _debit_early(self, holding: Holding) -> Flow[None]:
        """The fast path and no more. It admits nobody until the policy read confirms it."""
        link, trace = holding.link, self._request.trace
        bucket = self._context.open_bucket(link.spec, self._deadline)
        shard, now_ms = bucket.repository.select_shard(bucket.view.count) or 0, bucket.now_ms()
        delta = Delta(holding.amounts, counters_of(holding.amounts, link.counter_prefix))
        target, hint = bucket.target(shard, now_ms), bucket.view.last.get(shard)
        if hint and not debit_would_pass(hint, target, delta, now_ms):
            return
        try:
            written = yield from bucket.debit_blind(target, delta, now_ms)
        except HotKey:
            return
        finally:
            trace.calls += bucket.table.calls
        if written.state is None and not shard:
            bucket.note(bucket.unused())
        elif written.applied:
            trace.took("fast")
            holding.receipts.append(written.receipt(holding.amounts, link.counter_prefix))
            holding.reading = bucket.view.reading(link.spec, now_ms)
            self._early = holding

    def _use_early_debit(self, early: Holding) -> Flow[None]:
        self._early = None
        if _same_bucket(early.link, self._holdings[0].link):
            self._holdings[0] = early
        else:
            lanes = self._context.lanes
            yield from lanes.give_back_quietly(early.link.spec, early.receipts, self._deadline)

    def _debit(self, holdings: list[Holding]) -> Flow[dict[Holding, Refusal]]:
        refusals, errors = {}, []
        outcomes = yield from attempt_all([self._debit_one(holding) for holding in holdings])
        for holding, outcome in zip(holdings, outcomes, strict=True):
            if isinstance(outcome, Exception):
                errors.append(outcome)
            elif outcome is not None:
                refusals[holding] = outcome
        if not errors:
            return refusals
        # A definite answer from one bucket outranks another's silence, which might fail open.
        definite = [error for error in errors if not isinstance(error, RateLimiterUnavailable)]
        if definite or not refusals:
            raise (definite or errors)[0]
        return refusals

    def _debit_one(self, holding: Holding) -> Flow[Refusal | Exception | None]:
        link = holding.link
        order = Order(holding.amounts, link.counter_prefix, self._deadline, self._request.trace)
        outcome = yield from self._context.lanes.debit(link.spec, order)
        if outcome is None:
            holding.receipts, holding.reading = order.receipts, order.reading
        return outcome

    def _inspect(self, holdings: list[Holding]) -> Flow[dict[Holding, Refusal]]:
        """A retry time must hold for the buckets that were not tried too, and none be disabled."""
        results = yield from attempt_all([self._inspect_one(holding) for holding in holdings])
        for result in results:
            if isinstance(result, Exception) and not isinstance(result, RateLimiterUnavailable):
                raise result
        return {h: r for h, r in zip(holdings, results, strict=True) if isinstance(r, Refusal)}

    def _inspect_one(self, holding: Holding) -> Flow[Refusal | None]:
        bucket = self._context.open_bucket(holding.link.spec, self._deadline)
        known, refusal = bucket.known(), None
        if not bucket.reading(known.values()).covering_shards(holding.amounts):
            family = yield from bucket.survey(known)
            yield from bucket.catch_up(family.values())
            self._request.trace.calls += bucket.table.calls
            if bucket.spec.policy.disabled:
                raise disabled_error(bucket.spec.key)
            refusal = bucket.judge(family, holding.amounts)
        holding.reading = bucket.view.reading(bucket.spec, bucket.now_ms())
        return refusal


def _same_bucket(a: Link, b: Link) -> bool:
    return a.spec.policy.sizing.stamp == b.spec.policy.sizing.stamp
