"""The export of a whole namespace's usage, at two sizes."""

import time
import tracemalloc

import boto3

from shardgate import Admin
from shardgate_core import usage
from shardgate_core.keys import BucketKey
from shardgate_core.state import HOUR_MS, OWN_USE
from shardgate_core.units import TOKEN

from .subjects import RESOURCE

HOURS = 10
_BATCH_ITEMS = 25


def _items(namespace, entities):
    """What the aggregator would have written: a snapshot for each entity and hour."""
    now_ms = int(time.time() * 1000)
    first = now_ms // HOUR_MS - HOURS
    for number in range(entities):
        key = BucketKey(namespace, f"key-{number}", RESOURCE)
        for hours in range(HOURS):
            counters = {OWN_USE + "tokens": (hours + 1) * TOKEN}
            totals = usage.Totals(key, "0.bench", first, first + hours, counters, 400)
            yield usage.closing_snapshot(totals, None)
    yield usage.resource_item(key, now_ms, 400)


def _count_rows(admin):
    return sum(1 for _ in admin.iter_usage(by=["entity"]))


def run(meter, rows):
    """CPU is this process's alone: the emulator searches its whole table for each query."""
    admin, dynamodb = Admin("export", timeout=600), boto3.client("dynamodb")
    admin.create_table()
    puts = [{"PutRequest": {"Item": item}} for item in _items("default", rows // HOURS)]
    for at in range(0, len(puts), _BATCH_ITEMS):
        dynamodb.batch_write_item(RequestItems={"export": puts[at : at + _BATCH_ITEMS]})
    meter.take()
    started = time.process_time()
    exported = _count_rows(admin)
    cpu_seconds, units = time.process_time() - started, meter.take()
    tracemalloc.start()
    _count_rows(admin)
    peak_mb = tracemalloc.get_traced_memory()[1] / 1e6
    tracemalloc.stop()
    figures = {"calls": units["calls"], "reads": units["reads"], "cpu_seconds": cpu_seconds}
    return {"rows": exported, **figures, "peak_mb": peak_mb}
