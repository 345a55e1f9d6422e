"""Noticing that something has hooked the SDK's sending: moto, a patch in a test, or a tracer.

Calls must then go through the SDK, or a user's mocked test would reach the network.
"""

import http.client
import operator
from functools import lru_cache
from types import FunctionType
from typing import Any

from botocore.client import BaseClient
from botocore.endpoint import Endpoint
from botocore.handlers import BUILTIN_HANDLERS
from botocore.httpsession import URLLib3Session
from urllib3 import HTTPConnectionPool

_found_unpatched: tuple[object, ...] = ()


def sdk_is_hooked() -> bool:
    global _found_unpatched
    for handler in _added_handlers(len(BUILTIN_HANDLERS)):
        if getattr(handler, "enabled", True):  # moto's is there from its import on, switched off
            return True
    on_the_way = (
        BaseClient._make_api_call,
        BaseClient._make_request,
        Endpoint.make_request,
        Endpoint._send,
        URLLib3Session.send,
        HTTPConnectionPool.urlopen,
        http.client.HTTPConnection.connect,  # vcrpy replaces the whole class
    )
    # By identity, as a tracer's wrapper equals what it wraps.
    if _found_unpatched and all(map(operator.is_, on_the_way, _found_unpatched)):
        return False
    if not all(map(_is_original, on_the_way)):
        return True
    _found_unpatched = on_the_way
    return False


def _is_original(method: object) -> bool:
    packages = "botocore.", "urllib3.", "http.client"
    return type(method) is FunctionType and method.__globals__["__name__"].startswith(packages)


def count_sdk_handlers() -> int:
    """A client has only the handlers that there were when its session was made."""
    return len(BUILTIN_HANDLERS)


@lru_cache(maxsize=1)
def _added_handlers(count: int) -> list[Any]:
    """Those that can answer in DynamoDB's place. `count` shows when to look again."""
    return [
        handler
        for event, handler, *_ in BUILTIN_HANDLERS
        if event.startswith(("before-send", "before-call"))
        and not (getattr(handler, "__module__", None) or "").startswith("botocore.")
    ]
