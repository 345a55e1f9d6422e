"""Noticing that something has hooked the SDK's sending: moto, a patch in a test, or a tracer.

Calls must then go through the SDK, or a user's mocked test would reach the network.
"""

import http.client
import operator
import sys
from functools import lru_cache
from types import FunctionType
from typing import Any, Final

from botocore.client import BaseClient
from botocore.endpoint import Endpoint
from botocore.handlers import BUILTIN_HANDLERS
from botocore.httpsession import URLLib3Session
from urllib3 import HTTPConnectionPool

_PACKAGES: Final = ("boto3.", "botocore.", "aiobotocore.", "urllib3.", "http.client")
_AIO_SENDING: Final = (
    ("session", "AioSession", "create_client"),
    ("client", "AioBaseClient", "_make_api_call"),
    ("endpoint", "AioEndpoint", "_send"),
    ("httpsession", "AIOHTTPSession", "send"),
)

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


def aio_sdk_is_hooked() -> bool:
    if "aiobotocore.session" not in sys.modules:
        return False
    for module, kind, name in _AIO_SENDING:
        found = getattr(getattr(sys.modules.get(f"aiobotocore.{module}"), kind, None), name, None)
        if found is not None and not _is_original(found):
            return True
    return False


def mocked_session() -> Any:
    """A session from boto3, if a test has patched that."""
    boto3 = sys.modules.get("boto3")
    return boto3.Session() if boto3 and not _is_original(boto3.Session.client) else None


def _is_original(method: object) -> bool:
    module = method.__globals__.get("__name__", "") if type(method) is FunctionType else ""
    return str(module).startswith(_PACKAGES)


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
