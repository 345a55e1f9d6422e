"""Rate limiting for any WSGI app, such as Flask's or Django's."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from typing import Any, Unpack
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from ._client.limiter import RateLimiter
from ._http.gate import LEASE_KEY, Gate, Options
from ._http.keys import api_key, hash_key
from ._http.problems import REFUSALS, problem_for

__all__ = ["RateLimitMiddleware", "api_key", "hash_key"]


class RateLimitMiddleware:
    """Charges each request. Its lease is `environ["shardgate.lease"]`."""

    def __init__(
        self, app: WSGIApplication, limiter: RateLimiter, **options: Unpack[Options]
    ) -> None:
        if not isinstance(limiter, RateLimiter):
            raise TypeError(f"a WSGI app needs a RateLimiter, not {type(limiter).__name__}")
        self.app = app
        self._gate = Gate(limiter, **options)

    def __call__(self, environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        gate = self._gate
        try:
            lease = gate.admit(environ)
        except REFUSALS as error:
            problem = problem_for(error, gate.legacy_headers)
            status = problem.status
            start_response(f"{status.value} {status.phrase}", list(problem.headers.items()))
            return [] if environ["REQUEST_METHOD"] == "HEAD" else [problem.body]
        if lease is None:
            return self.app(environ, start_response)

        def start(status: str, headers: list[tuple[str, str]], exc_info: Any = None) -> Any:
            added = gate.headers_to_add(lease, (name for name, _ in headers))
            return start_response(status, [*headers, *added.items()], exc_info)

        environ[LEASE_KEY] = lease
        if not lease.has_slots:
            return self.app(environ, start)
        with ExitStack() as ending:
            ending.enter_context(lease)
            body = self.app(environ, start)
            ending.callback(getattr(body, "close", lambda: None))
            return _Body(body, ending.pop_all())


class _Body:
    """Ends a lease after the last byte, or when the server gives up."""

    def __init__(self, chunks: Iterable[bytes], ending: ExitStack) -> None:
        self._chunks = chunks
        self.close = ending.close

    def __iter__(self) -> Iterator[bytes]:
        try:
            for chunk in self._chunks:  # noqa: UP028 (`yield from` would close it a second time)
                yield chunk
        finally:
            self.close()
