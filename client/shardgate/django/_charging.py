"""Charging a request in Django, where a blocking view or limiter may meet an async one."""

from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

from asgiref.sync import async_to_sync, sync_to_async
from django.http import HttpResponse

from .. import Lease
from .._http import layers
from .._http.bodies import EndingBody
from .._http.charged import Charged
from .._http.functions import call_on_the_loop, evaluate, is_async
from .._http.gate import Gate, OnRefusal
from .._http.problems import REFUSALS, problem_for


def respond(gate: Gate, request: Any, get_response: Callable[[], Any]) -> Any:
    try:
        charged = admit(gate, request)
    except REFUSALS as error:
        return refusal(request, error, gate.legacy_headers, gate.on_refusal)
    if charged is None:
        return get_response()
    has_middleware = see_out(charged, request)
    try:
        response = get_response()
        return (
            response if has_middleware and _is_unrendered(response) else answer(charged, response)
        )
    except BaseException:
        _end(charged)
        raise


async def respond_async(
    gate: Gate, request: Any, get_response: Callable[[], Awaitable[Any]]
) -> Any:
    try:
        charged = await gate.admit_async(request, _call)
    except REFUSALS as error:
        return await sync_to_async(refusal)(request, error, gate.legacy_headers, gate.on_refusal)
    if charged is None:
        return await get_response()
    has_middleware = see_out(charged, request)
    try:
        response = await get_response()
        is_left = has_middleware and _is_unrendered(response)
        return response if is_left else await answer_async(charged, response)
    except BaseException:
        await charged.end_async()
        raise


def see_out(charged: Charged, request: Any) -> bool:
    """A view may raise, or its response be replaced. True if the middleware will answer for it."""
    if charged.lease.has_slots:
        request = getattr(request, "_request", request)  # inside REST framework's
        closing = ExitStack()
        closing.callback(_end, charged)
        closing.callback(request.close)
        request.close = closing.close  # which Django calls after whichever response it sent
    return charged.leave_to_outer_layer(request)


def admit(gate: Gate, request: Any) -> Charged | None:
    if gate.needs_event_loop:
        return async_to_sync(gate.admit_async)(request, _call)
    return gate.admit(request)


def refusal(
    request: Any, error: Exception, legacy_headers: bool, on_refusal: OnRefusal | None
) -> Any:
    problem = problem_for(error, legacy_headers)
    if (own := own_response(request, error, on_refusal)) is not None:
        is_template = getattr(own, "template_name", None)  # Django renders only a view's
        return with_headers(own.render() if is_template else own, problem.limit_headers)
    return HttpResponse(problem.body, status=problem.status.value, headers=problem.headers)


def own_response(request: Any, error: Exception, on_refusal: OnRefusal | None) -> Any:
    if is_async(on_refusal):
        return async_to_sync(call_on_the_loop)(on_refusal, request, error)
    return evaluate(on_refusal, request, error)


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


def _is_unrendered(response: object) -> bool:
    """Rendering runs the view's lazy queries, and may yet fail."""
    return not getattr(response, "is_rendered", True)


async def _call(option: Any, request: Any) -> Any:
    """A plain function runs off the loop, since `request.user` queries the database."""
    is_plain = callable(option) and not is_async(option)
    value = await sync_to_async(evaluate)(option, request) if is_plain else option
    return await call_on_the_loop(value, request)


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
