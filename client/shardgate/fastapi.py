"""Rate limiting for single FastAPI routes."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack
from typing import Annotated, Any, Unpack

from fastapi import Depends, FastAPI, HTTPException, Request, Response
from fastapi.requests import HTTPConnection

from ._client.async_limiter import AsyncRateLimiter
from ._client.lease import AsyncLease, Lease
from ._client.limiter import RateLimiter
from ._http.gate import Gate, Options, end
from ._http.keys import api_key, hash_key
from ._http.problems import REFUSALS, Problem, problem_for

__all__ = ["RateLimit", "add_error_handlers", "api_key", "hash_key"]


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
        try:
            lease = await gate.admit_async(request)
        except REFUSALS as error:
            raise _Refusal(problem_for(error, gate.legacy_headers)) from error
        if lease and ending is not None:
            ending.push_async_callback(end, lease)
        if lease:
            response.headers.update(lease.headers(legacy=gate.legacy_headers))
        return lease


def add_error_handlers(app: FastAPI, *, legacy_headers: bool = False) -> None:
    """Answer refusals with problem+json, those from a route's own `acquire` included."""

    async def respond(request: Request, error: Exception) -> Response:
        known = error.problem if isinstance(error, _Refusal) else None
        problem = known or problem_for(error, legacy_headers)
        return Response(problem.body, problem.status.value, problem.headers)

    app.add_exception_handler(_Refusal, respond)
    for kind in REFUSALS:
        app.add_exception_handler(kind, respond)


class _Refusal(HTTPException):
    """An `HTTPException`, so that status and headers are right without `add_error_handlers`."""

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem.status.value, problem.detail, problem.limit_headers)
        self.problem = problem
