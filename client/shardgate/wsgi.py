"""Rate limiting for any WSGI app."""

from collections.abc import Iterable
from typing import Any, Unpack
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from ._client.limiter import RateLimiter
from ._http import layers
from ._http.addresses import client_address
from ._http.bodies import EndingBody, started
from ._http.functions import evaluate
from ._http.gate import Gate, Options
from ._http.keys import api_key
from ._http.problems import REFUSALS, problem_for
from ._model.entity_ids import hash_key

__all__ = ["RateLimitMiddleware", "api_key", "client_address", "hash_key"]

_Headers = list[tuple[str, str]]


class RateLimitMiddleware:
    """Charges each request. Its lease is `environ["shardgate.lease"]`."""

    def __init__(
        self, app: WSGIApplication, limiter: RateLimiter, **options: Unpack[Options]
    ) -> None:
        self.app = app
        self._gate = Gate(limiter, **options)
        self._gate.check_blocking("a WSGI app")

    def __call__(self, environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        try:
            charged = self._gate.admit(environ)
        except REFUSALS as error:
            return self._refuse(environ, start_response, error)
        if charged is None:
            return self._run_app(environ, start_response)

        def start(status: str, headers: _Headers, exc_info: Any = None) -> Any:
            code = int(status[:3])
            charged.answer(code)
            return start_response(status, layers.merged(code, headers, charged.headers()), exc_info)

        try:
            body = self._run_app(environ, start)
        except BaseException as error:
            if isinstance(error, Exception):
                charged.answer(500)
            charged.end()
            raise
        return EndingBody(body, charged.end) if charged.lease.has_slots else body

    def _run_app(self, environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        has_started = False

        def start(status: str, headers: _Headers, exc_info: Any = None) -> Any:
            nonlocal has_started
            has_started = True
            return start_response(status, headers, exc_info)

        try:
            body = self.app(environ, start)
            return body if has_started else started(body)
        except REFUSALS as error:  # of the app's own `acquire`
            if has_started:
                raise
            return self._refuse(environ, start_response, error)

    def _refuse(
        self, environ: WSGIEnvironment, start_response: StartResponse, error: Exception
    ) -> Iterable[bytes]:
        problem = problem_for(error, self._gate.legacy_headers)

        def start(status: str, headers: _Headers, exc_info: Any = None) -> Any:
            headers = layers.merged(int(status[:3]), headers, problem.limit_headers)
            return start_response(status, headers, exc_info)

        own: WSGIApplication | None = evaluate(self._gate.on_refusal, environ, error)
        if own is not None:
            return own(environ, start)
        status = problem.status
        start_response(f"{status.value} {status.phrase}", list(problem.headers.items()))
        return [] if environ["REQUEST_METHOD"] == "HEAD" else [problem.body]
