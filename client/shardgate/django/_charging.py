"""Charging a request in Django, where a blocking view or limiter may meet an async one."""

import inspect
from collections.abc import Awaitable, Callable
from typing import Any

from asgiref.sync import async_to_sync, sync_to_async
from django.http import HttpResponse

from .._http.charged import Charged
from .._http.functions import call_on_the_loop, evaluate, is_async
from .._http.gate import Gate, OnRefusal
from .._http.problems import REFUSALS, problem_for
from . import _ending


def respond(gate: Gate, request: Any, get_response: Callable[[], Any]) -> Any:
    try:
        charged = admit(gate, request)
    except REFUSALS as error:
        return refusal(request, error, gate.legacy_headers, gate.on_refusal)
    if charged is None:
        return get_response()
    _ending.end_at_the_latest(charged, request)
    try:
        return _ending.after_view(charged, request, _not_a_coroutine(get_response()))
    except BaseException:
        _ending.after_error(charged, request)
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
    _ending.end_at_the_latest(charged, request)
    try:
        return await _ending.after_view_async(charged, request, await get_response())
    except BaseException as error:
        await _ending.after_error_async(charged, request, error)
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
        is_template = getattr(own, "template_name", None)  # Django renders only a view's
        return _ending.with_headers(own.render() if is_template else own, problem.limit_headers)
    return HttpResponse(problem.body, status=problem.status.value, headers=problem.headers)


def own_response(request: Any, error: Exception, on_refusal: OnRefusal | None) -> Any:
    if is_async(on_refusal):
        return async_to_sync(call_on_the_loop)(on_refusal, request, error)
    return evaluate(on_refusal, request, error)


def _not_a_coroutine(response: Any) -> Any:
    """It would run after its slots had been freed."""
    if inspect.iscoroutine(response):
        response.close()
        raise TypeError(
            "a view that is not async returned a coroutine: decorate as_view(), or make "
            "rate_limit the innermost decorator"
        )
    return response


async def _call(option: Any, request: Any) -> Any:
    """A plain function runs off the loop, since `request.user` queries the database."""
    is_plain = callable(option) and not is_async(option)
    value = await sync_to_async(evaluate)(option, request) if is_plain else option
    return await call_on_the_loop(value, request)
