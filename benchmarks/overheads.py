"""What the code itself costs: a cached refusal, import time, and the aggregator's work."""

import asyncio
import contextlib
import io
import statistics
import subprocess
import sys
import time
import tracemalloc

import boto3

from shardgate._local.stream import StreamReader

from .subjects import RESOURCE
from .workloads import LAMBDA_CONTEXT, ONE, request


async def cached_refusal(subject, meter):
    await subject.create([subject.Limit.per_minute("rps", 1)])
    client, seconds = subject.blocking_client(), []
    for _ in range(20_000):
        started = time.perf_counter()
        try:
            with client.acquire("e", RESOURCE, ONE):
                pass
        except subject.refusal:
            seconds.append(time.perf_counter() - started)
    return {"median_us": 1e6 * statistics.median(seconds)}


async def import_time(subject, meter):
    """shardgate imports the SDK only once a limiter is made, so that is timed too."""

    def median_ms(modules):
        code = f"from time import perf_counter as t; a = t(); import {modules}; print(t() - a)"
        runs = [subprocess.check_output([sys.executable, "-c", code]) for _ in range(7)]
        return 1000 * statistics.median(map(float, runs))

    return {
        "ms": median_ms(subject.package),
        "with_boto3_ms": median_ms(f"{subject.package}, boto3"),
    }


async def aggregator_batches(subject, meter):
    """Batches of ten debits on each of many buckets, a tenth of which need a refill."""
    if subject.name != "shardgate":
        return None
    await subject.create([subject.Limit.per_minute("rps", 60)])
    client, stream = await subject.client(), StreamReader(boto3.Session(), subject.table)

    async def debit(entity, amount):
        for _ in range(10):
            await request(subject, client, entity, {"rps": amount})

    results = {}
    for size in 1000, 10_000:
        for first in range(0, size // 10, 20):
            numbers = range(first, first + 20)
            await asyncio.gather(*(debit(f"{size}-{n}", 1 if n % 10 else 6) for n in numbers))
        records = stream.read()
        await asyncio.sleep(16)  # until there is something to refill with
        with contextlib.redirect_stdout(io.StringIO()):
            subject.aggregate([], LAMBDA_CONTEXT)
            meter.take()
            started = time.perf_counter()
            subject.aggregate(records, LAMBDA_CONTEXT)
            seconds, calls = time.perf_counter() - started, meter.take()["calls"]
            tracemalloc.start()
            subject.aggregate(records, LAMBDA_CONTEXT)
        megabytes = tracemalloc.get_traced_memory()[1] / 1e6
        tracemalloc.stop()
        results |= {
            f"{len(records)}_seconds": seconds,
            f"{len(records)}_calls": calls,
            f"{len(records)}_peak_mb": megabytes,
        }
    return results


OVERHEADS = [cached_refusal, import_time, aggregator_batches]
