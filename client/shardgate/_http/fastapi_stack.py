"""Seeing a FastAPI app's responses on behalf of its dependencies, which cannot."""

from typing import Any, Final

from fastapi import FastAPI, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.middleware import Middleware
from fastapi.responses import PlainTextResponse
from starlette.types import ASGIApp

from . import layers
from .asgi_messages import (
    Message,
    Receive,
    Send,
    answered,
    starts_response,
    status_of,
    with_headers,
)
from .charged import UNANSWERED_KEY, Charged
from .functions import is_async

_SHOWN_KEY: Final = "shardgate.shown"


def answer_for_dependencies(app: FastAPI) -> None:
    """It acts when the stack is built, as the app may gain middleware and handlers until then.

    Nothing is put around the stack, since tracers require its usual outermost layer.
    """
    build = app.build_middleware_stack

    def build_with_ours() -> ASGIApp:
        middleware, handlers = app.user_middleware, app.exception_handlers
        app.user_middleware = [Middleware(_Answering), *middleware, Middleware(_Showing)]
        last_resorts = [handlers[key] for key in handlers if key in (500, Exception)]
        ours = _answering_crashes(last_resorts[-1] if last_resorts else _plain_500)
        app.exception_handlers = {**handlers, 500: ours, Exception: ours}
        try:
            return build()
        finally:
            app.user_middleware, app.exception_handlers = middleware, handlers

    app.build_middleware_stack = build_with_ours  # type: ignore[method-assign]


class _Answering:
    """Outside the app's own middleware, where the status is the one that is sent."""

    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        unanswered: list[Charged] = scope.setdefault(UNANSWERED_KEY, [])
        shown: set[Charged] = scope.setdefault(_SHOWN_KEY, set())

        async def send_answered(message: Message) -> None:
            while unanswered and status_of(message):
                if (charged := unanswered.pop(0)) not in shown:
                    message = await answered(message, charged)
            await send(message)

        await self.app(scope, receive, send_answered)


class _Showing:
    """Inside it, so that it may read or strip the headers that no refund can change."""

    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            for charged in scope.get(UNANSWERED_KEY, ()) if starts_response(message) else ():
                if not charged.awaits_status:
                    message = with_headers(message, charged.headers())
                    scope[_SHOWN_KEY].add(charged)
            await send(message)

        await self.app(scope, receive, send_with_headers)


def _answering_crashes(handler: Any) -> Any:
    """The response to an unhandled error passes through no middleware."""

    async def handle(request: Request, error: Exception) -> Any:
        if is_async(handler):
            response = await handler(request, error)
        else:
            response = await run_in_threadpool(handler, request, error)
        unanswered: list[Charged] = request.scope.get(UNANSWERED_KEY, [])
        while unanswered and isinstance(response, Response):
            charged = unanswered.pop(0)
            await charged.answer_async(response.status_code)
            layers.add_to(response, charged.headers())
        return response

    return handle


async def _plain_500(request: Request, error: Exception) -> Response:
    return PlainTextResponse("Internal Server Error", 500)
