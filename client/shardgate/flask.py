"""Rate limiting for single Flask views."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, Unpack, cast

from flask import (
    Flask,
    Response,
    after_this_request,
    current_app,
    make_response,
    request,
)

from ._client.limiter import RateLimiter
from ._http import layers
from ._http.addresses import client_address
from ._http.bodies import EndingBody
from ._http.charged import Charged
from ._http.functions import check_function
from ._http.gate import Gate, OnRefusal, Options
from ._http.keys import api_key
from ._http.problems import REFUSALS, problem_for
from ._model.entity_ids import hash_key

__all__ = ["add_error_handlers", "api_key", "client_address", "hash_key", "rate_limit"]

View = TypeVar("View", bound=Callable[..., Any])


def rate_limit(limiter: RateLimiter, **options: Unpack[Options]) -> Callable[[View], View]:
    """Charge each call of a view. Its lease is `request.environ["shardgate.lease"]`."""
    gate = Gate(limiter, **options)
    gate.check_blocking("a Flask view")

    def decorate(view: View) -> View:
        @functools.wraps(view)
        def limited(*args: Any, **kwargs: Any) -> Any:
            try:
                charged = gate.admit(request)
            except REFUSALS as error:
                on_refusal = gate.on_refusal or current_app.extensions.get("shardgate.on_refusal")
                return _refusal(error, gate.legacy_headers, on_refusal)
            if charged is None:
                return current_app.ensure_sync(view)(*args, **kwargs)
            after_this_request(functools.partial(_answer, charged))
            try:
                return current_app.ensure_sync(view)(*args, **kwargs)
            except BaseException:
                charged.end()  # Flask may pass the error on, and make no response
                raise

        return cast(View, limited)

    return decorate


def add_error_handlers(
    app: Flask, *, legacy_headers: bool = False, on_refusal: OnRefusal | None = None
) -> None:
    """Answer the refusals that views raise, as from `acquire` or `rate_limited`."""
    check_function("on_refusal", on_refusal, "the request and the error")
    app.extensions["shardgate.on_refusal"] = on_refusal
    for kind in REFUSALS:
        app.register_error_handler(kind, lambda error: _refusal(error, legacy_headers, on_refusal))


def _refusal(error: Exception, legacy_headers: bool, on_refusal: OnRefusal | None) -> Response:
    problem = problem_for(error, legacy_headers)
    own = current_app.ensure_sync(on_refusal)(request, error) if on_refusal else None
    if own is None:
        return make_response(problem.body, problem.status.value, problem.headers)
    response = make_response(own)
    layers.add_to(response, problem.limit_headers)
    return response


def _answer(charged: Charged, response: Response) -> Response:
    charged.answer(response.status_code)
    if response.is_streamed and charged.lease.has_slots:
        response.response = EndingBody(response.response, charged.end)
    else:
        charged.end()
    layers.add_to(response, charged.headers())
    return response
