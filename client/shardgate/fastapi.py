"""Rate limiting for single FastAPI routes."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack
from typing import Annotated, Any, Unpack

from fastapi import Depends, FastAPI, HTTPException, Request, Response
from fastapi.requests import HTTPConnection

from shardgate_core.errors import ConfigurationError

from ._client.async_limiter import AsyncRateLimiter
from ._client.lease import AsyncLease, Lease
from ._client.limiter import RateLimiter
from ._http import layers
from ._http.addresses import client_address
from ._http.fastapi_stack import answer_for_dependencies
from ._http.functions import call_on_the_loop, check_function
from ._http.gate import Gate, OnRefusal, Options
from ._http.keys import api_key
from ._http.problems import REFUSALS, problem_for
from ._model.entity_ids import hash_key

__all__ = ["RateLimit", "add_error_handlers", "api_key", "client_address", "hash_key"]


async def _after_the_response() -> AsyncIterator[AsyncExitStack]:
    async with AsyncExitStack() as ending:
        yield ending


class RateLimit:
    """A dependency that charges the request and hands the route its lease."""

    def __init__(self, limiter: AsyncRateLimiter | RateLimiter, **options: Unpack[Options]) -> None:
        self._gate = Gate(limiter, **options)

    async def __call__(
        self,
        request: HTTPConnection,
        response: Response,
        ending: Annotated[Any, Depends(_after_the_response)] = None,
    ) -> AsyncLease | Lease | None:
        gate = self._gate
        if (gate.refund_if or gate.on_refusal) and _Refusal not in request.app.exception_handlers:
            raise ConfigurationError("refund_if and on_refusal need add_error_handlers(app)")
        try:
            charged = await gate.admit_async(request)
        except REFUSALS as error:
            raise _Refusal(error, gate) from error
        if charged is None:
            return None
        if ending is not None:
            ending.push_async_callback(charged.end_async)
        if not charged.leave_to_outer_layer(request):
            layers.add_to(response, charged.headers())
        return charged.lease


def add_error_handlers(
    app: FastAPI, *, legacy_headers: bool = False, on_refusal: OnRefusal | None = None
) -> None:
    """Answer refusals with problem+json, and put the limits' headers on every charged response."""
    check_function("on_refusal", on_refusal, "the request and the error")

    async def respond(request: Request, error: Exception) -> Response:
        if isinstance(error, _Refusal):
            problem, make_own = error.problem, error.on_refusal or on_refusal
            error = error.error
        else:
            problem, make_own = problem_for(error, legacy_headers), on_refusal
        own: Response | None = await call_on_the_loop(make_own, request, error)
        if own is None:
            return Response(problem.body, problem.status.value, problem.headers)
        layers.add_to(own, problem.limit_headers)
        return own

    app.add_exception_handler(_Refusal, respond)
    for kind in REFUSALS:
        app.add_exception_handler(kind, respond)
    answer_for_dependencies(app)


class _Refusal(HTTPException):
    """An `HTTPException`, so that status and headers are right without `add_error_handlers`."""

    def __init__(self, error: Exception, gate: Gate) -> None:
        self.error, self.on_refusal = error, gate.on_refusal
        self.problem = problem = problem_for(error, gate.legacy_headers)
        super().__init__(problem.status.value, problem.detail, problem.limit_headers)
