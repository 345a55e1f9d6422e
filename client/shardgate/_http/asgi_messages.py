"""ASGI's messages, and the limits' part in those that start a response."""

from collections.abc import Awaitable, Callable, Mapping, MutableMapping
from typing import Any, Final

from . import layers
from .charged import Charged

Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]

_STARTS: Final = ("http.response.start", "websocket.http.response.start", "websocket.accept")
_IMPLIED_STATUSES: Final = {"websocket.accept": 101, "websocket.close": 403}


def starts_response(message: Message) -> bool:
    return message["type"] in _STARTS


def status_of(message: Message) -> int | None:
    """That of a close holds only if the handshake has had no answer yet."""
    status: int | None = message.get("status") if starts_response(message) else None
    return status or _IMPLIED_STATUSES.get(message["type"])


async def answered(message: Message, charged: Charged) -> Message:
    if status := status_of(message):
        await charged.answer_async(status)
    return with_headers(message, charged.headers()) if starts_response(message) else message


def with_headers(message: Message, fields: Mapping[str, str]) -> Message:
    present = [
        (name.decode("latin-1"), value.decode("latin-1"))
        for name, value in message.get("headers") or ()
    ]
    headers = [
        (name.lower().encode("latin-1"), value.encode("latin-1"))
        for name, value in layers.merged(status_of(message) or 0, present, fields)
    ]
    return {**message, "headers": headers}
