"""ASGI's messages, and the limits' part in those that start a response."""

from collections.abc import Awaitable, Callable, Mapping, MutableMapping
from typing import Any, Final

from . import layers
from .charged import Charged

Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]

_STARTS: Final = ("http.response.start", "websocket.http.response.start", "websocket.accept")
_SWITCHING_PROTOCOLS: Final = 101


def starts_response(message: Message) -> bool:
    return message["type"] in _STARTS


async def answered(message: Message, charged: Charged) -> Message:
    await charged.answer_async(message.get("status", _SWITCHING_PROTOCOLS))
    return with_headers(message, charged.headers())


def with_headers(message: Message, fields: Mapping[str, str]) -> Message:
    present = [
        (name.decode("latin-1"), value.decode("latin-1"))
        for name, value in message.get("headers") or ()
    ]
    headers = [
        (name.lower().encode("latin-1"), value.encode("latin-1"))
        for name, value in layers.combined(present, fields)
    ]
    return {**message, "headers": headers}
