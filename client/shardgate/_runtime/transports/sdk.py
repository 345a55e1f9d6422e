"""Calls through botocore, with all of its hooks, at several times the CPU of the direct way."""

from typing import Any, NamedTuple

from shardgate_core.effects import Call
from shardgate_core.replies import Reply
from shardgate_core.sdk import SdkOperations

from .hooks import count_sdk_handlers
from .sessions import Opened, Renewable, Sessions


class _Built(NamedTuple):
    client: Any
    operations: SdkOperations
    handler_count: int


class SdkClient:
    def __init__(self, sessions: Sessions) -> None:
        self._built = Renewable(sessions, _build)

    def perform(self, call: Call) -> Reply:
        built = self._built.get()
        if built.handler_count != count_sdk_handlers():  # moto has been imported since
            built = self._built.replace(built)
        reply = built.operations.perform(call)
        self._built.note(built, reply)
        return reply

    def close(self) -> None:
        if self._built.current:
            self._built.current.client.close()


def _build(opened: Opened) -> _Built:
    return _Built(opened.client, SdkOperations(opened.client), count_sdk_handlers())
