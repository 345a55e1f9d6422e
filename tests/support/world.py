"""One table on one emulator, with a frozen clock and either kind of client."""

import asyncio
import inspect
import threading
import time
import types
import uuid
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from functools import cache, cached_property
from unittest import mock

import boto3
import pytest

from shardgate import (
    Admin,
    AsyncLease,
    AsyncRateLimiter,
    RateLimiter,
    RateLimitExceeded,
    Repository,
)
from shardgate._local.stream import StreamReader
from shardgate_aggregator import handler

# A Monday, far enough ahead that no emulator finds an item past its TTL.
START = datetime(2035, 1, 8, 12, 0, tzinfo=UTC)


class Clock:
    def __init__(self):
        self.now = START.timestamp()

    def __call__(self):
        return self.now

    def advance(self, seconds):
        self.now += seconds

    def set(self, text):
        self.now = datetime.fromisoformat(text).timestamp()


class Blocking:
    """An asyncio limiter or lease, driven on a loop of its own and called like a blocking one."""

    def __init__(self, target, loop):
        self.target, self._loop = target, loop

    def __getattr__(self, name):
        value = getattr(self.target, name)
        return (lambda *a, **kw: self._finish(value(*a, **kw))) if callable(value) else value

    def __enter__(self):
        return self._finish(self.target.__aenter__())

    def __exit__(self, *exc_info):
        return self._finish(self.target.__aexit__(*exc_info))

    def _finish(self, result):
        if inspect.isawaitable(result):
            result = asyncio.run_coroutine_threadsafe(result, self._loop).result(120)
        return Blocking(result, self._loop) if isinstance(result, AsyncLease) else result


@cache
def shared_session(kind):
    """Sessions are slow to make, as each reads the service's model again."""
    if kind == "sync":
        return boto3.Session()
    from aiobotocore.session import AioSession

    session = AioSession()
    session.set_config_variable("ca_bundle", False)  # slow to load, and the wire has no TLS
    return session


@cache
def background_loop():
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


class World:
    def __init__(self, wire, kind, through_sdk=False):
        self.wire, self.kind, self._through_sdk = wire, kind, through_sdk
        self.table = f"test-{uuid.uuid4().hex}"
        self.clock = Clock()
        self._limiters = []
        self.admin = self.new_admin()
        self.admin.create_table()

    def options(self, kind="sync", **options):
        session = shared_session(kind) if self._through_sdk else None
        connection = {"endpoint_url": self.wire.url, "session": session}
        return {**connection, "clock": self.clock, "timeout": 20} | options

    def new_admin(self, **options):
        return Admin(self.table, **self.options(**options))

    def new_limiter(self, table=None, **options):
        """Stands for another process: it shares nothing with the others."""
        options = self.options(self.kind, **options)
        if self.kind == "sync":
            limiter = RateLimiter(table or self.table, **options)
        else:
            limiter = Blocking(AsyncRateLimiter(table or self.table, **options), background_loop())
        self._limiters.append(limiter)
        return limiter

    @cached_property
    def limiter(self):
        return self.new_limiter()

    @cached_property
    def dynamodb(self):
        return shared_session("sync").client("dynamodb", endpoint_url=self.wire.url)

    @cached_property
    def stream(self):
        return StreamReader(shared_session("sync"), self.table, self.wire.url)

    def items(self, kind="BUCKET"):
        pages = self.dynamodb.get_paginator("scan").paginate(TableName=self.table)
        return [item for page in pages for item in page["Items"] if f"/{kind}#" in item["PK"]["S"]]

    def aggregate(self, records=None):
        """Invoke the real handler, on the frozen clock, with `records` or what is new."""
        environment = {"SHARDGATE_TABLE": self.table, "AWS_ENDPOINT_URL": self.wire.url}
        frozen = types.SimpleNamespace(time=self.clock, monotonic=time.monotonic)
        event = {"Records": self.stream.read() if records is None else records}
        with mock.patch.dict("os.environ", environment), mock.patch.object(handler, "time", frozen):
            return handler.lambda_handler(event, None)

    def admitted(self, tries, consume, entity="e", resource="r", limiter=None, **options):
        count = 0
        for _ in range(tries):
            try:
                (limiter or self.limiter).acquire(entity, resource, consume, **options)
                count += 1
            except RateLimitExceeded:
                pass
        return count

    def balance(self, name, entity="e", resource="r"):
        return self.admin.status(entity, resource).limits[name].balance

    def close(self):
        self.wire.heal()
        self.wire.released.set()
        for limiter in self._limiters:
            limiter.close()
        self.dynamodb.delete_table(TableName=self.table)


def refusal(limiter, consume, entity="e", resource="r", **options):
    with pytest.raises(RateLimitExceeded) as caught:
        limiter.acquire(entity, resource, consume, **options)
    return caught.value


def steer(monkeypatch, *shards):
    """Make the next draws land on `shards`, and leave later ones to chance."""
    draws, draw = list(shards), Repository.select_shard

    def select_shard(self, count, short=()):
        return draws.pop(0) if draws else draw(self, count, short)

    monkeypatch.setattr(Repository, "select_shard", select_shard)


def in_threads(function, values, threads=None):
    with ThreadPoolExecutor(threads or len(values)) as pool:
        return list(pool.map(function, values))


def wait_until(condition, seconds=30):
    """For work in the background. The bound is there to fail, not to time anything."""
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.005)
