"""`doctor` and `replay`, on the emulator that `local` runs."""

import json
import time
from types import SimpleNamespace

import boto3
import pytest

from shardgate import Admin, Limit, RateLimiter
from shardgate._cli.options import Options
from shardgate._local.deployment import local_deployment
from shardgate._local.stream import StreamReader
from shardgate_core import schema
from tests.behaviour.test_damage import SHARD_1, damage
from tests.support.wire import error


def results(result):
    return {x["check"]: x["result"] for x in json.loads(result.out) if x["result"] != "ok"}


@pytest.fixture
def doctor(shardgate, single, monkeypatch):
    """With these mappings on the stream. The in-process emulator has no Lambda."""
    mappings = [{"FunctionArn": "arn:aws:lambda:r:0:function:f", "State": "Enabled", "UUID": "u"}]
    functions = SimpleNamespace(
        list_event_source_mappings=lambda **_: {"EventSourceMappings": mappings}
    )
    monkeypatch.setattr(
        Options, "client", lambda _, s: functions if s == "lambda" else single.dynamodb
    )

    def run(table=single.table):
        result = shardgate("doctor --json --table", table)
        assert all(x["remedy"] for x in json.loads(result.out) if x["result"] != "ok")
        return result.code, results(result)

    run.mappings = mappings
    return run


def test_doctor_checks_the_aggregator(doctor):
    assert doctor() == (0, {})
    doctor.mappings[0]["LastProcessingResult"] = "PROBLEM: Function call failed"
    assert doctor() == (1, {"aggregator": "failed"})
    doctor.mappings[0] |= {"LastProcessingResult": "OK", "State": "Disabled"}
    assert doctor() == (1, {"aggregator": "failed"})
    doctor.mappings.clear()
    assert doctor() == (0, {"aggregator": "warning"})


def test_doctor_checks_the_table(doctor, single):
    name = f"{single.table}-bare"
    assert doctor(name) == (1, {"table": "failed"})
    definition = schema.table_definition(name)
    definition["GlobalSecondaryIndexes"][1]["Projection"]["ProjectionType"] = "ALL"
    del definition["StreamSpecification"]
    single.dynamodb.create_table(**definition)
    expected = {"indexes": "failed", "TTL": "warning", "stream": "failed", "aggregator": "warning"}
    assert doctor(name) == (1, expected)


def test_doctor_finds_a_newer_bucket_and_says_what_it_could_not_check(doctor, single):
    single.admin.set_limits([Limit.per_minute("calls", 5)], resource="r")
    single.admitted(1, {"calls": 1})
    [item] = single.items()
    single.dynamodb.put_item(TableName=single.table, Item=item | {"v": {"N": "99"}})
    single.wire.on("DescribeTimeToLive", error("AccessDeniedException"))
    assert doctor() == (1, {"TTL": "warning", "buckets": "failed"})


@pytest.mark.parametrize("may_scan", [True, False])
@pytest.mark.parametrize("how", ["deleted", "no vu"])
def test_doctor_finds_damage_and_reset_mends_it(doctor, shardgate, single, how, may_scan):
    single.admin.set_limits([Limit.per_minute("n", 5)], resource=None if may_scan else "r")
    single.admin.grow_shards("e", "r", 4)
    damage(single, how)
    if not may_scan:
        single.wire.on("Scan", error("AccessDeniedException"), times=None)
    assert doctor() == (1, {"buckets": "failed"})
    assert SHARD_1 in shardgate("doctor --json --all-buckets").out
    assert shardgate("reset e r --yes").code == 0
    assert doctor() == (0, {} if may_scan else {"buckets": "warning"})


@pytest.mark.parametrize("count", [1, 2])
def test_doctor_takes_tombstones_for_neither_damage_nor_shards(doctor, shardgate, single, count):
    single.admin.set_limits([Limit.per_minute("n", 5)])
    single.admin.grow_shards("e", "r", 8)
    single.admin.shrink_shards("e", "r", count)
    assert doctor() == (0, {})
    assert shardgate("doctor --json").json[-1]["detail"].startswith(f"{count} shard")


def test_replay_restores_usage_and_keeps_what_fails(shardgate):
    with local_deployment("live") as emulator:
        session, where = boto3.Session(), f"--table live --endpoint-url {emulator.endpoint_url}"
        assert results(shardgate(f"doctor --json {where}")) == {}
        assert "no SSM parameter" in shardgate(f"replay {where}").err

        s3, ssm, functions = map(session.client, ["s3", "ssm", "lambda"])
        s3.create_bucket(Bucket="failed")
        for name, value in {
            "function-name": "shardgate-aggregator",
            "failure-bucket": "failed",
        }.items():
            ssm.put_parameter(Name=f"/shardgate/live/{name}", Value=value, Type="String")
        [mapping] = functions.list_event_source_mappings()["EventSourceMappings"]
        functions.delete_event_source_mapping(UUID=mapping["UUID"])

        admin, now = Admin("live", session=session), [time.time() - 3600]
        admin.set_limits([Limit.per_day("calls", 100)])
        with RateLimiter("live", session=session, timeout=30, clock=lambda: now[0]) as limiter:
            limiter.acquire("e", "r", {"calls": 5})
            now[0] += 3600
            limiter.acquire("e", "r", {"calls": 7})
        assert [row.consumed["calls"] for row in admin.usage("e")] == [12]

        event = json.dumps({"Records": StreamReader(session, "live").read()}, default=str)
        for key, payload in {"good": event, "crashes": '{"Records": 1}', "other": None}.items():
            s3.put_object(Bucket="failed", Key=key, Body=json.dumps({"payload": payload}))
        result = shardgate(f"replay --json {where}")
        assert (result.code, json.loads(result.out)["replayed"]) == (1, 1)
        assert [x["Key"] for x in s3.list_objects_v2(Bucket="failed")["Contents"]] == [
            "crashes",
            "other",
        ]
        assert [row.consumed["calls"] for row in admin.usage("e")] == [5, 7]
