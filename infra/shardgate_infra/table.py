"""The table of `shardgate_core.schema`, as a CDK resource."""

from aws_cdk import RemovalPolicy
from aws_cdk import aws_dynamodb as dynamodb
from aws_cdk import aws_kms as kms
from constructs import Construct

from shardgate_core import schema
from shardgate_infra.nag import acknowledge


def removal_policy(protect: bool) -> RemovalPolicy:
    return RemovalPolicy.RETAIN if protect else RemovalPolicy.DESTROY


def create_table(
    scope: Construct,
    table_name: str,
    *,
    protect: bool,
    encryption_key: kms.IKey | None,
    warm_read_units_per_second: int | None,
    warm_write_units_per_second: int | None,
    max_read_units_per_second: int | None,
    max_write_units_per_second: int | None,
) -> dynamodb.Table:
    warm_throughput = None
    if warm_read_units_per_second or warm_write_units_per_second:
        warm_throughput = dynamodb.WarmThroughput(
            read_units_per_second=warm_read_units_per_second,
            write_units_per_second=warm_write_units_per_second,
        )
    # Not TableV2, a global table: replicas would settle concurrent debits by dropping some.
    table = dynamodb.Table(
        scope,
        "Table",  # Part of the logical id. Changing it replaces the table.
        table_name=table_name,
        partition_key=_key(schema.PARTITION_KEY),
        sort_key=_key(schema.SORT_KEY),
        billing_mode=dynamodb.BillingMode.PAY_PER_REQUEST,
        time_to_live_attribute=schema.TTL_ATTRIBUTE,
        stream=dynamodb.StreamViewType[schema.STREAM_VIEW_TYPE],
        removal_policy=removal_policy(protect),
        deletion_protection=protect,
        point_in_time_recovery_specification=dynamodb.PointInTimeRecoverySpecification(
            point_in_time_recovery_enabled=protect
        ),
        encryption_key=encryption_key,
        warm_throughput=warm_throughput,
        # The table alone is capped: a cap on an index would throttle the table's writes too.
        max_read_request_units=max_read_units_per_second,
        max_write_request_units=max_write_units_per_second,
    )
    for index_name, partition_key in schema.INDEX_PARTITION_KEYS.items():
        table.add_global_secondary_index(
            index_name=index_name,
            partition_key=_key(partition_key),
            sort_key=_key(schema.SORT_KEY),
            projection_type=dynamodb.ProjectionType[schema.INDEX_PROJECTION],
            # Each new bucket or shard writes both indexes, and a cold one would throttle that.
            warm_throughput=warm_throughput,
        )
    if not protect:
        acknowledge(table, "DDB3", "protect=False declares the table disposable.")
    return table


def _key(name: str) -> dynamodb.Attribute:
    return dynamodb.Attribute(name=name, type=dynamodb.AttributeType.STRING)
