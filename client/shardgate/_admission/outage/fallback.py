"""`on_unavailable`: the answer to a request that DynamoDB did not decide in time.

In an outage, `"allow"` lets it pass. While DynamoDB is answering, the request has only lost to this
process's own load, which a tenant can cause: it is then held to what the process knows.

This makes no call and takes no lock, so a caller that its flow has failed can run it for itself.
"""

from collections.abc import Sequence
from itertools import product

from shardgate_core.state import NEVER_MS
from shardgate_core.table import Environment

from ..._bucket.reading import Refusal
from ..._bucket.receipts import less, sum_amounts
from ..._bucket.repository import Repository
from ..._model.settings import Settings
from ..._policy.cache import PolicyCache
from ..._policy.chain import Chain
from ..refusal import check_sizes, refused
from ..request import Grant, Holding, Request, Tally
from .breaker import Breaker
from .local import LocalBuckets
from .unmetered import UnmeteredUse


class Fallback:
    def __init__(
        self,
        env: Environment,
        settings: Settings,
        breaker: Breaker,
        policies: PolicyCache,
        repository: Repository,
        unmetered: UnmeteredUse,
    ) -> None:
        self._env = env
        self._mode = settings.on_unavailable
        self._breaker = breaker
        self._policies = policies
        self._repository = repository
        self._unmetered = unmetered
        self._local = LocalBuckets(settings.local_fraction)

    def admit(self, request: Request, holdings: Sequence[Holding] = ()) -> Grant | None:
        """None if it is to stay unanswered.

        `holdings` are the request's, if it got as far as its policy. Some may be debited.
        """
        if self._mode == "block":
            return None
        self._breaker.check_configuration(request.answers_before)
        request.trace.degraded = True
        is_outage = self._breaker.is_outage(request.answers_before)
        holdings = holdings or self._from_last_known_policy(request, is_outage)
        tallies: list[Tally] = [] if is_outage else [self._unmetered]
        if self._mode == "local":
            if not holdings:
                return None
            tallies.append(self._local)
        owing = [holding for holding in holdings if not holding.receipts]
        if refusals := self._take(owing, tallies):
            if self._mode == "local" and any(r.admits_at_ms == NEVER_MS for r in refusals.values()):
                return None  # too large for this process's fraction, not for the limit
            raise refused(holdings, refusals, self._env.now_ms())
        for holding in owing:
            holding.is_metered, holding.tallies, holding.tallied = False, tallies, holding.amounts
        return Grant(None, list(holdings), request.demand, self._env)

    def tally(self, holding: Holding, answers_before: int) -> None:
        """After an adjustment: keep count here of what a lease holds and the table does not."""
        unpaid = {name: max(0, n) for name, n in less(holding.amounts, holding.paid()).items()}
        if self._mode == "block" or not (holding.tallies or any(unpaid.values())):
            return
        if holding.is_metered and not self._breaker.is_outage(answers_before):
            holding.tallies = [self._unmetered]
        change = sum_amounts([unpaid, {name: -n for name, n in holding.tallied.items()}])
        for tally in holding.tallies:
            tally.take(holding.last_seen(self._env.now_ms()), change, forced=True)
            holding.tallied = unpaid

    def _from_last_known_policy(self, request: Request, is_outage: bool) -> list[Holding]:
        """What was last known still refuses what it would have refused."""
        # Naming a resource or a limit that is new here must be no way round the known ones.
        in_part = self._mode == "allow" and not is_outage
        chain: Chain | None = self._policies.last_known_chain(request.chain_key, in_part=in_part)
        if chain is None:
            return []
        chain.check_enabled()
        if not (in_part or chain.defines(request.demand)):
            return []
        holdings = [
            Holding(link, self._repository._peek(link.spec), link.amounts(request.demand))
            for link in chain.links
        ]
        check_sizes(holdings)
        return holdings

    def _take(self, holdings: list[Holding], tallies: list[Tally]) -> dict[Holding, Refusal]:
        """From every tally of every bucket, or from none."""
        now_ms = self._env.now_ms()
        taken: list[tuple[Holding, Tally]] = []
        refusals: list[tuple[Holding, Refusal]] = []
        for holding, tally in product(holdings, tallies):
            if refusal := tally.take(holding.last_seen(now_ms), holding.amounts, forced=False):
                refusals.append((holding, refusal))
            else:
                taken.append((holding, tally))
        if refusals:
            for holding, tally in taken:
                returned = {name: -amount for name, amount in holding.amounts.items()}
                tally.take(holding.last_seen(now_ms), returned, forced=True)
        # Of two refusals by one bucket, the later one stands.
        return dict(sorted(refusals, key=lambda pair: pair[1].admits_at_ms))
