"""The parts that the limiter's flows work with."""

from shardgate_core.table import Environment, Table

from .._bucket.bucket import Bucket
from .._bucket.lanes import Lanes
from .._bucket.repository import Repository
from .._model.settings import Settings
from .._policy.cache import PolicyCache, PolicyLoader
from .._policy.spec import BucketSpec
from .outage.breaker import Breaker
from .outage.fallback import Fallback
from .outage.unmetered import UnmeteredUse
from .prepay import Prepay
from .turns import Turns


class Context:
    """What one limiter has learnt, and its work in flight, in one process."""

    def __init__(self, env: Environment, settings: Settings) -> None:
        self.env = env
        self.settings = settings
        self.breaker = Breaker(env.monotonic, settings.timeout)
        self.policies = PolicyCache(settings.namespace, round(settings.config_cache_ttl * 1000))
        self.loader = PolicyLoader(self.policies)
        self.repository = Repository(settings.rejection_cache_ttl, env.rng)
        self.turns = Turns(env.monotonic, settings.budget_seconds)
        self.lanes = Lanes(self.open_bucket, self.new_deadline)
        self.prepay = Prepay(env, settings, self.lanes)
        self.unmetered = UnmeteredUse()
        self.fallback = Fallback(
            env, settings, self.breaker, self.policies, self.repository, self.unmetered
        )
        self.last_guess_held = True

    def new_deadline(self) -> float:
        return self.env.monotonic() + self.settings.budget_seconds

    def new_table(self) -> Table:
        return Table(self.env, self.new_deadline())

    def open_bucket(self, spec: BucketSpec, deadline: float) -> Bucket:
        return Bucket(Table(self.env, deadline), spec, self.settings, self.repository, self.loader)
