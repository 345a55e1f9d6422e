"""The workloads. Each gives the figures of one limiter; costs are per request offered."""

import asyncio
import contextlib
import io
import random
import statistics
import time
import types
from itertools import pairwise

import boto3

from shardgate._local.stream import StreamReader

from . import billing
from .subjects import RESOURCE

BOTH = {"rpm": 1, "tpm": 500}
ONE = {"rps": 1}
MOST_REQUESTS = 500_000
LAMBDA_CONTEXT = types.SimpleNamespace(
    function_name="bench",
    memory_limit_in_mb=256,
    invoked_function_arn="arn",
    aws_request_id="bench",
    get_remaining_time_in_millis=lambda: 600_000,
)


def roomy(subject):
    return [subject.Limit.per_minute("rpm", 10**7), subject.Limit.per_minute("tpm", 10**10)]


async def request(subject, client, entity, consume=BOTH, adjustment=None):
    """(outcome, seconds)"""
    started = time.perf_counter()
    try:
        async with client.acquire(entity, RESOURCE, consume) as lease:
            if adjustment:
                await subject.adjust(lease, adjustment)
        outcome = "admitted"
    except subject.refusal:
        outcome = "refused"
    except Exception:
        outcome = "error"
    return outcome, time.perf_counter() - started


def figures(units, results, **more):
    count, seconds = len(results), sorted(seconds for _, seconds in results)
    return {
        "cost": billing.cost(units) / count,
        **{kind: units[kind] / count for kind in ("table_writes", "index_writes", "reads")},
        "median_ms": 1000 * statistics.median(seconds),
        "p99_ms": 1000 * seconds[int(0.99 * count)],
        "requests": count,
        "errors": sum(outcome == "error" for outcome, _ in results),
        **more,
    }


async def in_turn(subject, meter, client, entities):
    await request(subject, client, "warm-up")
    meter.take()
    results = [await request(subject, client, entity) for entity in entities]
    return figures(meter.take(), results)


async def flat_out(meter, callers, seconds=5):
    """Each caller makes its next request as soon as it has an answer."""
    results = []

    async def loop(caller):
        while time.monotonic() < end and len(results) < MOST_REQUESTS:
            results.append(await caller())

    await asyncio.gather(*(caller() for caller in callers))
    meter.take()
    started = time.monotonic()
    end = started + seconds
    await asyncio.gather(*map(loop, callers))
    return results, len(results) / (time.monotonic() - started)


async def offer(subject, clients, per_second, seconds, consume):
    """Poisson arrivals at clients drawn at random, whatever the answers."""
    rng, started, at, tasks = random.Random(1), time.monotonic(), 0.0, []
    while (at := at + rng.expovariate(per_second)) < seconds:
        await asyncio.sleep(started + at - time.monotonic())
        tasks.append(asyncio.create_task(request(subject, rng.choice(clients), "hot", consume)))
    return await asyncio.gather(*tasks)


async def one_caller(subject, meter):
    await subject.create(roomy(subject))
    return await in_turn(subject, meter, await subject.client(), ["warm-up"] * 1200)


async def known_entities(subject, meter):
    await subject.create(roomy(subject))
    entities = [f"key-{number}" for number in range(300)]
    await in_turn(subject, meter, await subject.client(), entities)
    return await in_turn(subject, meter, await subject.client(), entities)


async def first_request(subject, meter):
    await subject.create(roomy(subject))
    entities = [f"key-{number}" for number in range(300)]
    return await in_turn(subject, meter, await subject.client(), entities)


async def with_aggregator(subject, meter):
    await subject.create(roomy(subject))
    client, stream = await subject.client(), StreamReader(boto3.Session(), subject.table)
    results = []
    for batch in range(6):
        if batch == 1:  # every bucket exists by now
            meter.take()
            results.clear()
        results += [await request(subject, client, f"key-{number}") for number in range(50)]
        with contextlib.redirect_stdout(io.StringIO()):
            subject.aggregate(stream.read(), LAMBDA_CONTEXT)
    return figures(meter.take(), results)


async def hot_entity(subject, meter, **options):
    await subject.create(roomy(subject))
    client = await subject.client(**options)
    await request(subject, client, "hot")
    results, per_second = await flat_out(meter, [lambda: request(subject, client, "hot")] * 64)
    await subject.close()  # so that returning prepaid tokens is billed
    return figures(meter.take(), results, per_second=per_second)


async def hot_entity_prepaid(subject, meter):
    return (
        await hot_entity(subject, meter, prepay_seconds=1) if subject.name == "shardgate" else None
    )


async def children_adjusting(subject, meter):
    await subject.create(roomy(subject))
    await subject.add_entity("org")
    client, rng, callers = await subject.client(), random.Random(1), []
    for key in (f"key-{number}" for number in range(32)):
        await subject.add_entity(key, "org")
        await request(subject, client, key)
        callers.append(
            lambda key=key: request(subject, client, key, BOTH, {"tpm": rng.choice([-120, 120])})
        )
    results, per_second = await flat_out(meter, callers)
    return figures(meter.take(), results, per_second=per_second)


async def gateway(subject, meter):
    """A key, its project, its organisation and a root, and a budget on "*"."""
    if subject.name != "shardgate":
        return None
    await subject.create(roomy(subject))
    for parent, entity in pairwise([None, "root", "org", "project", "key"]):
        await subject.add_entity(entity, parent)
    subject.add_budget("org", subject.Limit.quota("usd", 10**6, reset="month"))
    client, rng, results = await subject.client(), random.Random(1), []
    await request(subject, client, "key", {**BOTH, "usd": 0.00075})
    meter.take()
    for tokens in (rng.choice([-120, 120]) for _ in range(200)):
        adjustment = {"tpm": tokens, "usd": tokens * 0.0000015}
        results.append(await request(subject, client, "key", {**BOTH, "usd": 0.00075}, adjustment))
    return figures(meter.take(), results)


async def over_the_limit(subject, meter, allowed, offered, client_count, seconds=20):
    await subject.create([subject.Limit.per_second("rps", allowed)])
    clients = [await subject.client() for _ in range(client_count)]
    for client in clients:
        await request(subject, client, "hot", ONE)
    await asyncio.sleep(1)  # full again
    meter.take()
    results = await offer(subject, clients, offered, seconds, ONE)
    admitted = sum(outcome == "admitted" for outcome, _ in results)
    return figures(meter.take(), results, allowance_used=admitted / (allowed * (seconds + 1)))


async def twice_the_limit(subject, meter):
    return await over_the_limit(subject, meter, 20, 40, 8)


async def twenty_times_the_limit(subject, meter):
    return await over_the_limit(subject, meter, 3, 60, 30)


async def throttled_keys(subject, meter):
    await subject.create(roomy(subject))
    clients = [await subject.client() for _ in range(20)]
    for client in clients:
        await request(subject, client, "hot")
    meter.take(cap=30)
    settling = await offer(subject, clients, 90, 10, BOTH)
    meter.take(cap=30)
    results = await offer(subject, clients, 90, 10, BOTH)
    units = meter.take()
    pages = boto3.client("dynamodb").get_paginator("scan").paginate(TableName=subject.table)
    shards = sum("BUCKET#hot#" in item["PK"]["S"] for page in pages for item in page["Items"])
    errors = sum(outcome == "error" for outcome, _ in settling)
    return figures(units, results, shards=shards, errors_while_settling=errors)


WORKLOADS = {
    one_caller: "One caller, under its limits",
    known_entities: "Known entities, each new to this client",
    first_request: "An entity's first request",
    with_aggregator: "One request per entity per stream batch",
    hot_entity: "64 concurrent callers on one entity",
    hot_entity_prepaid: "The same, with prepay",
    children_adjusting: "32 children of one parent, each adjusting",
    gateway: "Four levels and a budget, reserve then settle",
    twice_the_limit: "20 a second allowed, 40 offered",
    twenty_times_the_limit: "3 a second allowed, 60 offered",
    throttled_keys: "Keys throttled at 30 a second, 90 offered",
}
