"""Ending a charged request, though its view raises, its response is replaced or its client goes."""

import asyncio
import threading
from collections.abc import AsyncIterator, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any, Final

from asgiref.sync import async_to_sync, sync_to_async
from django.core.handlers.asgi import ASGIHandler, ASGIRequest
from django.core.signals import request_finished

from .. import Lease
from .._http import layers
from .._http.bodies import EndingBody
from .._http.charged import Charged


class _Holding(threading.local):
    """Under ASGI, each request has a thread of its own for all of its blocking code."""

    def __init__(self) -> None:
        self.charges: set[Charged] = set()


_holding: Final = _Holding()


def end_at_the_latest(charged: Charged, request: Any) -> None:
    """Django closes the request after whichever response it sent, but not after a hang-up."""
    if not charged.lease.has_slots:
        return
    request = getattr(request, "_request", request)  # inside REST framework's
    closing = ExitStack()
    closing.callback(_end, charged)
    closing.callback(request.close)
    request.close = closing.close
    if isinstance(request, ASGIRequest):
        _holding.charges.add(charged)
        closing.callback(_holding.charges.discard, charged)


async def end_at_the_latest_async(charged: Charged, request: Any) -> None:
    if charged.lease.has_slots:
        try:
            await sync_to_async(end_at_the_latest)(charged, request)
        except BaseException:
            await charged.end_async()
            raise


def _after_hang_up(sender: type | None, **_: object) -> None:
    """It runs on the request's thread, and so only once a blocking view has returned."""
    if sender and issubclass(sender, ASGIHandler):  # closing any response sends this signal too
        while _holding.charges:
            _end(_holding.charges.pop())


request_finished.connect(_after_hang_up)


def after_view(charged: Charged, request: Any, response: Any) -> Any:
    """The middleware answers if it can, since rendering or a commit may yet fail."""
    return response if charged.leave_to_outer_layer(request) else answer(charged, response)


async def after_view_async(charged: Charged, request: Any, response: Any) -> Any:
    is_left = charged.leave_to_outer_layer(request)
    return response if is_left else await answer_async(charged, response)


def after_error(charged: Charged, request: Any) -> None:
    charged.leave_to_outer_layer(request)
    _end(charged)


async def after_error_async(charged: Charged, request: Any, error: BaseException) -> None:
    """A blocking view runs on after a hang-up, so its slots are left to `_after_hang_up`."""
    charged.leave_to_outer_layer(request)
    if not (isinstance(error, asyncio.CancelledError) and isinstance(request, ASGIRequest)):
        await charged.end_async()


def answer(charged: Charged, response: Any) -> Any:
    if not isinstance(charged.lease, Lease):
        return async_to_sync(answer_async)(charged, response)
    if _is_response(response):
        charged.answer(response.status_code)
    if not _ends_with_its_stream(charged, response):
        charged.end()
    return with_headers(response, charged.headers())


async def answer_async(charged: Charged, response: Any) -> Any:
    if _is_response(response):
        await charged.answer_async(response.status_code)
    if not _ends_with_its_stream(charged, response):
        await charged.end_async()
    return with_headers(response, charged.headers())


def with_headers(response: Any, fields: Mapping[str, str]) -> Any:
    if _is_response(response):
        layers.add_to(response, fields)
    return response


def _is_response(result: object) -> bool:
    """Django has a clear error for a view that returns something else."""
    return hasattr(result, "status_code")


def _end(charged: Charged) -> None:
    if isinstance(charged.lease, Lease):
        charged.end()
    elif charged.lease.has_slots:
        async_to_sync(charged.end_async)()


def _ends_with_its_stream(charged: Charged, response: Any) -> bool:
    if not (charged.lease.has_slots and getattr(response, "streaming", False)):
        return False
    chunks = response.streaming_content
    if response.is_async:
        response.streaming_content = _AsyncEndingBody(chunks, charged)
    else:
        response.streaming_content = EndingBody(chunks, partial(_end, charged))
    return True


class _AsyncEndingBody:
    def __init__(self, chunks: AsyncIterator[bytes], charged: Charged) -> None:
        self._chunks = chunks
        self._charged = charged
        self.close = partial(_end, charged)

    async def __aiter__(self) -> AsyncIterator[bytes]:
        try:
            async for chunk in self._chunks:
                yield chunk
        finally:
            await self._charged.end_async()
