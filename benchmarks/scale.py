"""One parent offered 20 times a partition's write limit by 200 clients, in virtual time.

It is scaled down: a partition takes 50 writes a second here, not 1,000. There is no aggregator.
"""

import random
from collections import Counter

from shardgate import Limit
from shardgate._admin import buckets, entities, policies, table_setup
from shardgate._admin.context import AdminContext
from shardgate._admission.engine import Engine
from shardgate._admission.request import make_request
from shardgate._local import in_process
from shardgate._model.settings import Settings
from shardgate._policy.documents import Scope
from shardgate._runtime.connection import Connection
from shardgate_core.replies import error_reply
from shardgate_core.scheduler import Scheduler
from shardgate_core.state import Writer
from shardgate_core.table import Environment
from shardgate_core.timers import TimerQueue

from . import billing
from .meter import DELAY_SECONDS

KEY_CAP = 50
CLIENTS = 200
SECONDS = 30
START = 2_051_222_400  # far enough ahead that the emulator finds nothing past its TTL
CONNECTION = Connection("scale", Settings.timeout)


class VirtualTime:
    """The timers and the transport of every process."""

    def __init__(self):
        self.now = 0.0
        self.writes, self.throttles = Counter(), Counter()  # by second
        self._caps = billing.KeyCaps(KEY_CAP)
        self._timers = TimerQueue(self.monotonic)

    def monotonic(self):
        return self.now

    def finish(self, flow=None):
        results = []
        if flow:
            Scheduler(self, self, CONNECTION.most_calls).start(flow, results.append)
        while (seconds := self._timers.seconds_to_next()) is not None:
            self.now += max(seconds, 1e-9)
            self._timers.run_due()
        return results

    def call_later(self, seconds, callback):
        return self._timers.call_later(max(seconds, 1e-6), callback)

    def send(self, call, deliver):
        def arrive():
            self.writes[int(self.now)] += call.operation in billing.WRITES
            if self._caps.throttles(call.operation, call.params, self.now):
                self.throttles[int(self.now)] += 1
                reply = error_reply(400, "ThrottlingException", "", billing.THROTTLED)
            else:
                reply = in_process.perform(call)
            self.call_later(DELAY_SECONDS / 2, lambda: deliver(reply))

        self.call_later(DELAY_SECONDS / 2, arrive)


def run():
    world, rng = VirtualTime(), random.Random(1)
    settings = Settings(wcu_per_second=KEY_CAP)

    def new_env():
        timing = lambda: START + world.now, world.monotonic, CONNECTION.attempt_seconds
        return Environment("scale", Writer.CLIENT, *timing, rng)

    def new_client():
        engine = Engine(new_env(), settings)
        on_reply = engine.context.breaker.on_reply
        return engine, Scheduler(world, world, CONNECTION.most_calls, on_reply)

    admin = AdminContext(new_env(), "default", "bench", 60)
    world.finish(table_setup.create_table(admin))
    limits = (Limit.per_minute("rpm", 10**7),)
    world.finish(
        policies.change_level(admin, "set_limits", Scope(), lambda x: x._replace(limits=limits))
    )
    world.finish(entities.create(admin, entities.Entity("org")))
    for number in range(CLIENTS):
        world.finish(entities.create(admin, entities.Entity(f"key-{number}", "org", True)))
    clients, origin = [new_client() for _ in range(CLIENTS)], int(world.now) + 1
    results = {"hot": [], "quiet": []}

    def arrivals(kind, per_second):
        at = 0.0
        while (at := at + rng.expovariate(per_second)) < SECONDS:
            world.call_later(origin + at - world.now, lambda at=at: arrive(kind, at))

    def arrive(kind, at):
        number = rng.randrange(CLIENTS)
        request = make_request(f"key-{number}" if kind == "hot" else "neighbour", "llm", {"rpm": 1})

        def done(result):
            results[kind].append((at, world.now - origin - at, isinstance(result, Exception)))

        def acquire(engine, start):
            return engine.begin(request, start) or (yield from engine.acquire(request))

        engine, scheduler = clients[number]
        scheduler.start(acquire(engine, scheduler.start), done)

    arrivals("hot", 20 * KEY_CAP)
    arrivals("quiet", 5)
    world.finish()

    def throttled_share(seconds):
        throttles, writes = (
            sum(c[origin + s] for s in seconds) for c in (world.throttles, world.writes)
        )
        return throttles / writes

    def p99_ms(rows):
        return 1000 * sorted(seconds for _, seconds, _ in rows)[int(0.99 * len(rows))]

    hot, quiet = results["hot"], results["quiet"]
    unsettled = [at for at, _, failed in hot if failed]
    unsettled += [second for second in range(SECONDS) if throttled_share([second]) > 0.01]
    settled = int(max(unsettled, default=-1)) + 1
    ((status,),) = world.finish(buckets.statuses(admin, Scope("org", "llm")))
    return {
        "seconds_to_settle": settled,
        "shards": status.shard_count,
        "throttled_share_before": throttled_share(range(settled)),
        "failed_share_before": len([1 for *_, failed in hot if failed]) / (settled * 20 * KEY_CAP),
        "throttled_share_after": throttled_share(range(settled, SECONDS + 1)),
        "p99_ms_after": p99_ms([row for row in hot if row[0] >= min(settled, SECONDS - 1)]),
        "neighbour_errors": sum(failed for *_, failed in quiet),
        "neighbour_p99_ms": p99_ms(quiet),
    }
