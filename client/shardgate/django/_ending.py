"""Ending a charged request, though its view raises, its response is replaced or its client goes."""

import asyncio
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from typing import Any, Final

from asgiref.sync import async_to_sync

from .. import Lease
from .._http import layers
from .._http.charged import Charged
from . import _freeing, _streams

_HUNG_UP_KEY: Final = "shardgate.hung_up"


def end_at_the_latest(charged: Charged, request: Any) -> None:
    """Django closes the request after whichever response it sent."""
    if charged.lease.has_slots:
        request = getattr(request, "_request", request)  # inside REST framework's
        closing = ExitStack()
        closing.callback(_freeing.end, charged)
        closing.callback(request.close)
        request.close = closing.close


def after_view(charged: Charged, request: Any, response: Any) -> Any:
    """The headers are left to the middleware, if any, so that no view's cache keeps them."""
    if not charged.leave_to_outer_layer(request):
        answer(charged, request, response)
    elif _is_final(response):
        _conclude(charged, request, response)
    if request.META.get(_HUNG_UP_KEY):
        _freeing.end(charged)
    return response


async def after_view_async(charged: Charged, request: Any, response: Any) -> Any:
    if not charged.leave_to_outer_layer(request):
        await answer_async(charged, request, response)
    elif _is_final(response):
        await _conclude_async(charged, request, response)
    return response


def after_error(charged: Charged, request: Any) -> None:
    charged.leave_to_outer_layer(request)
    _freeing.end(charged)


async def after_error_async(charged: Charged, request: Any, error: BaseException) -> None:
    charged.leave_to_outer_layer(request)
    if isinstance(error, asyncio.CancelledError):
        await _freeing.end_after_cancellation(charged)
    else:
        await charged.end_async()


def after_hang_up(request: Any, returned: Iterable[Charged]) -> None:
    """Django closes nothing then. A view that is still running frees its slots when it returns."""
    request.META[_HUNG_UP_KEY] = True
    for charged in list(returned):
        _freeing.end(charged)


async def after_hang_up_async(request: Any, returned: Iterable[Charged]) -> None:
    request.META[_HUNG_UP_KEY] = True
    await _freeing.end_after_cancellation(*returned)


def answer(charged: Charged, request: Any, response: Any) -> Any:
    _conclude(charged, request, response)
    return with_headers(response, charged.headers())


async def answer_async(charged: Charged, request: Any, response: Any) -> Any:
    await _conclude_async(charged, request, response)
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


def _conclude(charged: Charged, request: Any, response: Any) -> None:
    if not isinstance(charged.lease, Lease):
        async_to_sync(_conclude_async)(charged, request, response)
        return
    if _is_response(response):
        charged.answer(response.status_code)
    if not _streams.ends_with_its_stream(charged, request, response):
        charged.end()


async def _conclude_async(charged: Charged, request: Any, response: Any) -> None:
    if _is_response(response):
        await charged.answer_async(response.status_code)
    if _streams.ends_with_its_stream(charged, request, response):
        _streams.end_if_this_task_fails(charged)
    else:
        await charged.end_async()
