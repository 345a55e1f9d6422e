"""Rate limiting for any ASGI app. Bodies pass through untouched, so streaming works."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Final, Unpack

from ._client.async_limiter import AsyncRateLimiter
from ._client.limiter import RateLimiter
from ._http.addresses import client_address
from ._http.asgi_messages import Message, Receive, Send, answered, starts_response, with_headers
from ._http.charged import Charged
from ._http.functions import call_on_the_loop
from ._http.gate import Gate, Options
from ._http.keys import api_key
from ._http.problems import REFUSALS, problem_for
from ._model.entity_ids import hash_key

__all__ = ["RateLimitMiddleware", "api_key", "client_address", "hash_key"]

_LAST_WORDS: Final = ("http.response.body", "http.response.pathsend", "websocket.close")
_HANG_UPS: Final = ("http.disconnect", "websocket.disconnect")
_DENIAL: Final = "websocket.http.response"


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

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        if scope["type"] not in ("http", "websocket"):
            return await self.app(scope, receive, send)
        try:
            charged = await self._gate.admit_async(scope)
        except REFUSALS as error:
            return await self._refuse(scope, receive, send, error)
        reply = _Reply(send, charged)
        if charged is None:
            return await self._run_app(scope, receive, reply)
        listener = _Listener(receive, charged.end_async) if charged.lease.has_slots else None
        try:
            return await self._run_app(scope, listener.receive if listener else receive, reply)
        except Exception:
            if not (reply.has_started or charged.leave_to_outer_layer(scope)):
                await charged.answer_async(500)
            raise
        finally:
            if listener:
                listener.stop()
            await charged.end_async()

    async def _run_app(self, scope: Message, receive: Receive, reply: "_Reply") -> None:
        try:
            await self.app(scope, receive, reply.send)
        except REFUSALS as error:  # of the app's own `acquire`
            if reply.has_started:
                raise
            await self._refuse(scope, receive, reply.send, error)

    async def _refuse(self, scope: Message, receive: Receive, send: Send, error: Exception) -> None:
        kind = "http.response" if scope["type"] == "http" else _DENIAL
        if kind == _DENIAL and kind not in (scope.get("extensions") or ()):
            return await send({"type": "websocket.close"})  # which the server turns into a 403
        problem = problem_for(error, self._gate.legacy_headers)

        async def send_with_limits(message: Message) -> None:
            is_start = starts_response(message)
            await send(with_headers(message, problem.limit_headers) if is_start else message)

        if (own := await call_on_the_loop(self._gate.on_refusal, scope, error)) is not None:
            await own(scope, receive, send_with_limits)
        else:
            start = {"type": f"{kind}.start", "status": problem.status.value}
            await send(with_headers(start, problem.headers))
            await send({"type": f"{kind}.body", "body": problem.body})
        return None


class _Reply:
    """What the app sends, on its way to the server."""

    def __init__(self, send: Send, charged: Charged | None) -> None:
        self._send = send
        self._charged = charged
        self.has_started = False

    async def send(self, message: Message) -> None:
        message = await answered(message, self._charged) if self._charged else message
        self.has_started |= starts_response(message)
        await self._send(message)
        if self._charged and message["type"] in _LAST_WORDS and not message.get("more_body"):
            await self._charged.end_async()  # the client does not wait for the app's later work


class _Listener:
    """Reads a message ahead of the app, and so hears a hang-up that the app would not."""

    def __init__(self, receive: Receive, on_hang_up: Callable[[], Awaitable[None]]) -> None:
        self._messages: asyncio.Queue[Message | Exception] = asyncio.Queue(1)
        self.stop = asyncio.ensure_future(self._listen(receive, on_hang_up)).cancel

    async def receive(self) -> Message:
        if isinstance(message := await self._messages.get(), Exception):
            raise message
        return message

    async def _listen(self, receive: Receive, on_hang_up: Callable[[], Awaitable[None]]) -> None:
        while True:
            try:
                message = await receive()
            except Exception as error:
                await self._messages.put(error)
                continue
            if message["type"] in _HANG_UPS:
                await on_hang_up()
            await self._messages.put(message)
