"""Noticing that something has hooked the SDK's sending: moto, a patch in a test, or a tracer.

Calls must then go through the SDK, or a user's mocked test would reach the network.
"""

from functools import lru_cache
from types import FunctionType
from typing import Any, Final

from botocore.client import BaseClient
from botocore.endpoint import Endpoint
from botocore.handlers import BUILTIN_HANDLERS
from botocore.httpsession import URLLib3Session
from urllib3 import HTTPConnectionPool

# The methods that a call passes through, each with the package that defines it.
_SENDING_METHODS: Final = (
    (vars(BaseClient), "_make_api_call", "botocore."),
    (vars(BaseClient), "_make_request", "botocore."),
    (vars(Endpoint), "make_request", "botocore."),
    (vars(Endpoint), "_send", "botocore."),
    (vars(URLLib3Session), "send", "botocore."),
    (vars(HTTPConnectionPool), "urlopen", "urllib3."),
)


def sdk_is_hooked() -> bool:
    for handler in _added_handlers(len(BUILTIN_HANDLERS)):
        if getattr(handler, "enabled", True):  # moto's is there from its import on, switched off
            return True
    for methods, name, package in _SENDING_METHODS:
        method = methods.get(name)
        if method is not None and not (
            type(method) is FunctionType and method.__globals__["__name__"].startswith(package)
        ):
            return True
    return False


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
