"""ministack's DynamoDB, called in this process: real expressions, with no server."""

import importlib
import json
import threading
from functools import cache
from types import ModuleType

from shardgate_core.effects import Call
from shardgate_core.extras import require
from shardgate_core.replies import Reply, http_reply

_lock = threading.Lock()


def handle(target: str, body: bytes) -> tuple[int, bytes]:
    """Answer one request to DynamoDB or its streams, named by its `X-Amz-Target` header."""
    service = "dynamodb_streams" if target.startswith("DynamoDBStreams") else "dynamodb"
    module = _service(service)
    with _lock:
        # The handler is a coroutine that never awaits anything.
        handler = module.handle_request("POST", "/", {"x-amz-target": target}, body, {})
        try:
            handler.send(None)
        except StopIteration as stop:
            status, _, reply = stop.value
            return status, reply if isinstance(reply, bytes) else reply.encode()
    raise RuntimeError("this version of ministack cannot be called in process")


def perform(call: Call) -> Reply:
    target = f"DynamoDB_20120810.{call.operation}"
    return http_reply(*handle(target, json.dumps(call.params).encode()))


@cache
def _service(name: str) -> ModuleType:
    require("local", "ministack")
    return importlib.import_module(f"ministack.services.{name}")
