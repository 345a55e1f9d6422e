"""How an AWS SDK client must be set up and called. Whoever has an SDK makes the client."""

from typing import Any

from .effects import Call
from .replies import Outcome, Reply, exception_reply, parse_for_sdk


def sdk_options(attempt_seconds: float, most_connections: int) -> dict[str, Any]:
    """The arguments of its `Config`."""
    return {
        # The SDK's own retries would repeat a write that may have landed.
        "retries": {"mode": "standard", "total_max_attempts": 1},
        "connect_timeout": attempt_seconds,
        "read_timeout": attempt_seconds,
        "max_pool_connections": most_connections,
        "parameter_validation": False,
        "user_agent": "shardgate",  # the SDK would build its own twice for every call
    }


class SdkOperations:
    """A client's methods, by API name."""

    def __init__(self, client: Any) -> None:
        client.meta.events.register("before-parse.dynamodb", parse_for_sdk)
        self._client = client
        self._names = {api: name for name, api in client.meta.method_to_api_mapping.items()}

    def perform(self, call: Call) -> Reply:
        try:
            return Reply(Outcome.OK, self._invoke(call))
        except Exception as error:
            return exception_reply(error)

    async def perform_async(self, call: Call) -> Reply:
        try:
            return Reply(Outcome.OK, await self._invoke(call))
        except Exception as error:
            return exception_reply(error)

    def _invoke(self, call: Call) -> Any:
        return getattr(self._client, self._names[call.operation])(**call.params)
