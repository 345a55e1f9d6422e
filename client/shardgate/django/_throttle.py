"""The throttle for Django REST framework, whose users only a view knows."""

from functools import partial
from typing import Any, Unpack

from .. import AsyncRateLimiter, RateLimiter, RateLimitExceeded
from .._http.charged import Charged
from .._http.gate import Gate, Options
from .._http.problems import REFUSALS, Problem, problem_for
from .._model.headers import retry_after
from . import _charging, _ending
from ._settings import ViewGate


def throttle_class(
    limiter: RateLimiter | AsyncRateLimiter | None = None, **options: Unpack[Options]
) -> type[Any]:
    """A class for `throttle_classes`. Its lease is `request.META["shardgate.lease"]`."""
    gate = ViewGate(limiter, options)

    class RateLimitThrottle:
        def allow_request(self, request: Any, view: Any) -> bool:
            """A refusal is raised: after a False, the view's other throttles would still charge."""
            try:
                charged = _charging.admit(gate.get(), request)
            except REFUSALS as error:
                raise _refuse(gate.get(), request, view, error) from error
            if charged:
                _watch(view, request, charged)
            return True

    return RateLimitThrottle


def _watch(view: Any, request: Any, charged: Charged) -> None:
    """A throttle has no hook for the response, but each request has a view object of its own."""

    def watched(method: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return method(*args, **kwargs)
        except BaseException:
            _ending.after_error(charged, request)
            raise

    finalize = partial(watched, view.finalize_response)

    def finalize_response(*args: Any, **kwargs: Any) -> Any:
        return _ending.after_view(charged, request, finalize(*args, **kwargs))

    _ending.end_at_the_latest(charged, request)
    view.finalize_response = finalize_response
    view.handle_exception = partial(watched, view.handle_exception)


def _refuse(gate: Gate, request: Any, view: Any, error: Exception) -> Exception:
    """The project's exception handler writes the body, unless `on_refusal` does."""
    problem, handle = problem_for(error, gate.legacy_headers), view.handle_exception

    def handle_exception(raised: Exception) -> Any:
        own = _charging.own_response(request, error, gate.on_refusal)
        return _ending.with_headers(handle(raised) if own is None else own, problem.limit_headers)

    view.handle_exception = handle_exception
    return _api_exception(error, problem)


def _api_exception(error: Exception, problem: Problem) -> Exception:
    from rest_framework import exceptions  # which a plain Django project lacks

    raised: Exception
    if isinstance(error, RateLimitExceeded):
        raised = exceptions.Throttled(int(retry_after(error.retry_after_seconds)))
    else:
        raised = exceptions.APIException(problem.detail, problem.status.name.lower())
        raised.status_code = problem.status.value  # type: ignore[attr-defined]
    return raised
