"""Creating the table, for local use and tests."""

from typing import Final

from shardgate_core.effects import Flow, Sleep
from shardgate_core.errors import ConfigurationError, RateLimiterUnavailable
from shardgate_core.schema import TTL_ATTRIBUTE, table_definition

from .context import AdminContext

_POLL_SECONDS: Final = 1
_MOST_POLLS: Final = 120  # AWS takes some seconds


def create_table(context: AdminContext) -> Flow[None]:
    """Does nothing to a table that is already set up."""
    try:
        yield from context.table().call("CreateTable", table_definition(context.env.table_name))
    except ConfigurationError as error:
        if error._aws_code != "ResourceInUseException":
            raise
    yield from _await_table(context)
    table = context.table()
    ttl = (yield from table.request("DescribeTimeToLive", {})).body["TimeToLiveDescription"]
    if ttl["TimeToLiveStatus"] == "DISABLED":
        specification = {"Enabled": True, "AttributeName": TTL_ATTRIBUTE}
        yield from table.request("UpdateTimeToLive", {"TimeToLiveSpecification": specification})


def _await_table(context: AdminContext) -> Flow[None]:
    for _ in range(_MOST_POLLS):
        try:
            described = yield from context.table().request("DescribeTable", {})
            if described.body["Table"]["TableStatus"] != "CREATING":
                return
        except ConfigurationError as error:
            # Descriptions are eventually consistent, so a new table may not be there yet.
            if error._aws_code != "ResourceNotFoundException":
                raise
        yield Sleep(_POLL_SECONDS)
    raise RateLimiterUnavailable(
        f"table {context.env.table_name!r} is not ready after {_MOST_POLLS * _POLL_SECONDS} s"
    )
