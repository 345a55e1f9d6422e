"""Charging a request in Django, where a blocking view or limiter may meet an async one."""

from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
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
    try:
        return answer(charged, get_response())
    except BaseException:
        give_up(charged, request)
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
    try:
        return await answer_async(charged, await get_response())
    except BaseException:
        charged.leave_to_outer_layer(request)
        await charged.end_async()
        raise


def admit(gate: Gate, request: Any) -> Charged | None:
    if gate.needs_event_loop:
        return async_to_sync(gate.admit_async)(request, _call)
    return gate.admit(request)


def refusal(
    request: Any, error: Exception, legacy_headers: bool, on_refusal: OnRefusal | None
) -> Any:
    problem = problem_for(error, legacy_headers)
    if (own := own_response(request, error, on_refusal)) is not None:
        return with_headers(own, problem.limit_headers)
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


def give_up(charged: Charged, request: Any) -> None:
    """The view raised, and only the middleware will see what response that becomes."""
    charged.leave_to_outer_layer(request)
    _end(charged)


def with_headers(response: Any, fields: Mapping[str, str]) -> Any:
    if _is_response(response):
        for name, value in layers.combine(response.items(), fields).items():
            response[name] = value
    return response


def _is_response(result: object) -> bool:
    """Django has a clear error for a view that returns something else."""
    return hasattr(result, "status_code")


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
        self.close = partial(_end, charged)  # which Django does not call after a hang-up

    async def __aiter__(self) -> AsyncIterator[bytes]:
        try:
            async for chunk in self._chunks:
                yield chunk
        finally:
            await self._charged.end_async()
