"""Choosing a way to DynamoDB."""

import time
from collections.abc import Callable

from shardgate_core.effects import Call
from shardgate_core.replies import Reply

from ..connection import Connection
from ..interface import Runtime
from ..threaded import ThreadedRuntime
from ..workers import Client
from .aio_sdk import AioSdkClient, aio_session_of
from .direct import DirectClient
from .hooks import sdk_is_hooked
from .sdk import SdkClient
from .sessions import Sessions


class AwsBackend:
    def __init__(self, connection: Connection) -> None:
        """Raises at once if the SDK's configuration cannot work."""
        self._connection = connection
        self._aio_session = aio_session_of(connection.session)
        self._sessions = None if self._aio_session else Sessions(connection)

    def monotonic(self) -> float:
        return time.monotonic()

    def new_runtime(self, most_calls: int, on_reply: Callable[[Reply], None]) -> Runtime:
        return ThreadedRuntime(self._new_client(), most_calls, on_reply)

    def _new_client(self) -> Client:
        connection = self._connection
        if self._sessions is None:
            return AioSdkClient(connection, self._aio_session)
        sdk = SdkClient(self._sessions)
        if connection.session is not None or connection.transport == "sdk":
            return sdk
        return _DirectUnlessHooked(DirectClient(self._sessions, connection.attempt_seconds), sdk)


class _DirectUnlessHooked:
    """Decides for each call, because a limiter is often made long before a test's mock starts."""

    def __init__(self, direct: DirectClient, sdk: SdkClient) -> None:
        self._direct = direct
        self._sdk = sdk

    def perform(self, call: Call) -> Reply:
        reply = None if sdk_is_hooked() else self._direct.perform(call)
        return self._sdk.perform(call) if reply is None else reply

    def close(self) -> None:
        self._direct.close()
        self._sdk.close()
