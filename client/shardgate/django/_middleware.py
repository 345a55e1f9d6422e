"""The middleware."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from asgiref.sync import iscoroutinefunction, markcoroutinefunction

from .._http.charged import UNANSWERED_KEY, Charged
from .._http.problems import REFUSALS
from . import _charging, _ending
from ._settings import read_setting, site_gate, site_proxies


class RateLimitMiddleware:
    """Charges the limit in `settings.SHARDGATE`, if any, and answers the refusals of views."""

    sync_capable = async_capable = True

    def __init__(self, get_response: Callable[[Any], Any]) -> None:
        self._get_response = get_response
        self._gate = site_gate()
        self._setting = read_setting(("legacy_headers", "on_refusal"))
        self._proxies = site_proxies()
        self._is_async = iscoroutinefunction(get_response)
        if self._is_async:
            markcoroutinefunction(self)

    def __call__(self, request: Any) -> Any:
        inner = partial(self._respond_async if self._is_async else self._respond, request)
        if self._gate is None:
            if self._proxies:
                self._proxies.resolve(request)
            return inner()
        respond = _charging.respond_async if self._is_async else _charging.respond
        return respond(self._gate, request, inner)

    def process_exception(self, request: Any, error: Exception) -> Any:
        if not isinstance(error, REFUSALS):
            return None
        legacy_headers = self._setting.get("legacy_headers", False)
        return _charging.refusal(request, error, legacy_headers, self._setting.get("on_refusal"))

    def _respond(self, request: Any) -> Any:
        with _collecting_unanswered(request) as unanswered:
            try:
                response = self._get_response(request)
            except asyncio.CancelledError:
                _ending.after_hang_up(request, unanswered)
                raise
        for charged in unanswered:
            _ending.answer(charged, request, response)
        return response

    async def _respond_async(self, request: Any) -> Any:
        try:
            with _collecting_unanswered(request) as unanswered:
                response = await self._get_response(request)
            for charged in unanswered:
                await _ending.answer_async(charged, request, response)
        except asyncio.CancelledError:
            await _ending.after_hang_up_async(request, unanswered)
            raise
        return response


@contextmanager
def _collecting_unanswered(request: Any) -> Iterator[list[Charged]]:
    """A charge that ends later, as the site's own does, must answer for itself."""
    unanswered: list[Charged] = []
    request.META[UNANSWERED_KEY] = unanswered
    try:
        yield unanswered
    finally:
        request.META.pop(UNANSWERED_KEY, None)
