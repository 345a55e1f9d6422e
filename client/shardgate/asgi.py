"""Rate limiting for any ASGI app. Bodies pass through untouched, so streaming works."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping, MutableMapping
from functools import partial
from typing import Any, Final, Unpack

from ._client.async_limiter import AsyncRateLimiter
from ._client.limiter import RateLimiter
from ._http.gate import LEASE_KEY, Gate, Options, end
from ._http.keys import api_key, hash_key
from ._http.problems import REFUSALS, Problem, problem_for

__all__ = ["RateLimitMiddleware", "api_key", "hash_key"]

_LAST_WORDS: Final = ("http.response.body", "http.response.pathsend", "websocket.close")
_HANG_UPS: Final = ("http.disconnect", "websocket.disconnect")

_Message = MutableMapping[str, Any]
_Receive = Callable[[], Awaitable[_Message]]
_Send = Callable[[_Message], Awaitable[None]]


class RateLimitMiddleware:
    """Charges each request and WebSocket handshake. Its lease is `scope["shardgate.lease"]`."""

    def __init__(
        self,
        app: Callable[..., Awaitable[None]],
        limiter: AsyncRateLimiter | RateLimiter,
        **options: Unpack[Options],
    ) -> None:
        self.app = app
        self._gate = Gate(limiter, **options)

    async def __call__(self, scope: _Message, receive: _Receive, send: _Send) -> None:
        gate, is_request = self._gate, scope["type"] in ("http", "websocket")
        try:
            lease = await gate.admit_async(scope) if is_request else None
        except REFUSALS as error:
            return await _refuse(scope, send, problem_for(error, gate.legacy_headers))
        if lease is None:
            return await self.app(scope, receive, send)

        async def send_with_headers(message: _Message) -> None:
            if message["type"] == "http.response.start":
                headers = list(message.get("headers", ()))
                added = gate.headers_to_add(lease, (name.decode("latin-1") for name, _ in headers))
                message = {**message, "headers": headers + _encode(added)}
            await send(message)
            if message["type"] in _LAST_WORDS and not message.get("more_body"):
                await end(lease)  # the app may go on to work that the client does not wait for

        # Not a copy: middleware further out reads the route that the app notes in the scope.
        scope[LEASE_KEY] = lease
        if not lease.has_slots:
            return await self.app(scope, receive, send_with_headers)
        listener = _Listener(receive, partial(end, lease))
        try:
            return await self.app(scope, listener.receive, send_with_headers)
        finally:
            listener.stop()
            await end(lease)


class _Listener:
    """Reads a message ahead of the app, and so hears a hang-up that the app would not."""

    def __init__(self, receive: _Receive, on_hang_up: Callable[[], Awaitable[None]]) -> None:
        self._messages: asyncio.Queue[_Message | Exception] = asyncio.Queue(1)
        self.stop = asyncio.ensure_future(self._listen(receive, on_hang_up)).cancel

    async def receive(self) -> _Message:
        if isinstance(message := await self._messages.get(), Exception):
            raise message
        return message

    async def _listen(self, receive: _Receive, on_hang_up: Callable[[], Awaitable[None]]) -> None:
        while True:
            try:
                message = await receive()
            except Exception as error:
                await self._messages.put(error)
                continue
            if message["type"] in _HANG_UPS:
                await on_hang_up()
            await self._messages.put(message)


async def _refuse(scope: _Message, send: _Send, problem: Problem) -> None:
    kind = "http.response"
    if scope["type"] == "websocket":
        kind = "websocket.http.response"
        if kind not in (scope.get("extensions") or ()):
            await send({"type": "websocket.close"})  # which the server turns into a 403
            return
    headers = _encode(problem.headers)
    await send({"type": f"{kind}.start", "status": problem.status.value, "headers": headers})
    await send({"type": f"{kind}.body", "body": problem.body})


def _encode(headers: Mapping[str, str]) -> list[tuple[bytes, bytes]]:
    return [(name.lower().encode(), value.encode()) for name, value in headers.items()]
