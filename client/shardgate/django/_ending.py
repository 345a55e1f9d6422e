"""Ending a charged request, though its view raises, its response is replaced or its client goes."""

import asyncio
from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, Final

from asgiref.sync import async_to_sync, sync_to_async

from .. import Lease
from .._http import layers
from .._http.bodies import EndingBody
from .._http.charged import Charged

_HUNG_UP_KEY: Final = "shardgate.hung_up"
_ending_tasks: Final[set[asyncio.Task[None]]] = set()  # the loop alone would not keep them


def end_at_the_latest(charged: Charged, request: Any) -> None:
    """Django closes the request after whichever response it sent."""
    if charged.lease.has_slots:
        request = getattr(request, "_request", request)  # inside REST framework's
        closing = ExitStack()
        closing.callback(_end, charged)
        closing.callback(request.close)
        request.close = closing.close


def after_view(charged: Charged, request: Any, response: Any) -> Any:
    """The headers are left to the middleware, if any, so that no view's cache keeps them."""
    if not charged.leave_to_outer_layer(request):
        answer(charged, response)
    elif _is_final(response):
        _conclude(charged, response)
    if request.META.get(_HUNG_UP_KEY):
        _end(charged)
    return response


async def after_view_async(charged: Charged, request: Any, response: Any) -> Any:
    if not charged.leave_to_outer_layer(request):
        await answer_async(charged, response)
    elif _is_final(response):
        await _conclude_async(charged, response)
    return response


def after_error(charged: Charged, request: Any) -> None:
    charged.leave_to_outer_layer(request)
    _end(charged)


async def after_error_async(charged: Charged, request: Any, error: BaseException) -> None:
    charged.leave_to_outer_layer(request)
    if isinstance(error, asyncio.CancelledError):
        _end_after_blocking_code(charged)
        await asyncio.sleep(0)  # so that it queues while a blocking middleware still takes work
    else:
        await charged.end_async()


def after_hang_up(request: Any, returned: Iterable[Charged]) -> None:
    """Django closes nothing then. A view that is still running frees its slots when it returns."""
    request.META[_HUNG_UP_KEY] = True
    for charged in list(returned):
        _end(charged)


def after_hang_up_on_the_loop(request: Any, returned: Iterable[Charged]) -> None:
    request.META[_HUNG_UP_KEY] = True
    for charged in list(returned):
        _end_after_blocking_code(charged)


def answer(charged: Charged, response: Any) -> Any:
    _conclude(charged, response)
    return with_headers(response, charged.headers())


async def answer_async(charged: Charged, response: Any) -> Any:
    await _conclude_async(charged, response)
    return with_headers(response, charged.headers())


def with_headers(response: Any, fields: Mapping[str, str]) -> Any:
    if _is_response(response):
        layers.add_to(response, fields)
    return response


def _is_response(result: object) -> bool:
    """Django has a clear error for a view that returns something else."""
    return hasattr(result, "status_code")


def _is_final(response: object) -> bool:
    """Rendering runs the view's lazy queries, and may yet fail."""
    return bool(getattr(response, "is_rendered", True))


def _conclude(charged: Charged, response: Any) -> None:
    if not isinstance(charged.lease, Lease):
        async_to_sync(_conclude_async)(charged, response)
        return
    if _is_response(response):
        charged.answer(response.status_code)
    if not _ends_with_its_stream(charged, response):
        charged.end()


async def _conclude_async(charged: Charged, response: Any) -> None:
    if _is_response(response):
        await charged.answer_async(response.status_code)
    if not _ends_with_its_stream(charged, response):
        await charged.end_async()
    elif task := asyncio.current_task():
        task.add_done_callback(partial(_end_if_cancelled, charged))


def _end_if_cancelled(charged: Charged, task: asyncio.Task[Any]) -> None:
    """A hang-up while an outer middleware has the stream leaves it unsent and unclosed."""
    if task.cancelled():
        _end_after_blocking_code(charged)


def _end_after_blocking_code(charged: Charged) -> None:
    """The request's thread works on after a cancellation, which must not wait for it."""

    async def end() -> None:
        try:
            with suppress(RuntimeError):  # the thread has gone
                await sync_to_async(lambda: None)()
        finally:
            await charged.end_async()

    if charged.lease.has_slots:
        _ending_tasks.add(task := asyncio.create_task(end()))
        task.add_done_callback(_ending_tasks.discard)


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
