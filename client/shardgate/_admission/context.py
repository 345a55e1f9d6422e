"""The parts of a limiter that live as long as its process."""

from shardgate_core.table import Environment

from .._bucket.buckets import Buckets
from .._model.settings import Settings
from .._policy.cache import PolicyCache, PolicyLoader
from .early_debit import EarlyDebits
from .outage.breaker import Breaker
from .outage.fallback import Fallback
from .prepay import Prepay
from .refusal_log import RefusalLog
from .turns import Turns


class Context:
    def __init__(self, env: Environment, settings: Settings) -> None:
        self.env = env
        self.settings = settings
        self.policies = PolicyCache(settings.namespace, round(settings.config_cache_ttl * 1000))
        self.loader = PolicyLoader(self.policies)
        self.buckets = Buckets(env, settings, self.loader)
        self.turns = Turns(env.monotonic, settings.budget_seconds)
        self.breaker = Breaker(env, settings)
        self.early_debits = EarlyDebits(env, settings, self.policies, self.loader, self.buckets)
        self.prepay = Prepay(env, settings, self.buckets)
        self.refusals = RefusalLog(env, settings, self.breaker)
        self.fallback = Fallback(env, settings, self.breaker, self.policies, self.buckets)
