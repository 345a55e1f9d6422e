"""Seeing a FastAPI app's responses on behalf of its dependencies, which cannot."""

from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.middleware import Middleware
from fastapi.responses import PlainTextResponse
from starlette.types import ASGIApp

from . import layers
from .asgi_messages import Message, Receive, Send, answered, status_of
from .charged import UNANSWERED_KEY, Charged
from .functions import is_async


def answer_for_dependencies(app: FastAPI) -> None:
    """It acts when the stack is built, as the app may gain middleware and handlers until then.

    Nothing is put around the stack, since tracers require its usual outermost layer.
    """
    build = app.build_middleware_stack

    def build_with_ours() -> ASGIApp:
        middleware, handlers = app.user_middleware, app.exception_handlers
        # Inside the app's own, so that it sees the headers; and outside, for its own responses.
        app.user_middleware = [Middleware(_Answering), *middleware, Middleware(_Answering)]
        last_resorts = [handlers[key] for key in handlers if key in (500, Exception)]
        ours = _answering_crashes(last_resorts[-1] if last_resorts else _plain_500)
        app.exception_handlers = {**handlers, 500: ours, Exception: ours}
        try:
            return build()
        finally:
            app.user_middleware, app.exception_handlers = middleware, handlers

    app.build_middleware_stack = build_with_ours  # type: ignore[method-assign]


class _Answering:
    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        unanswered: list[Charged] = scope.setdefault(UNANSWERED_KEY, [])

        async def send_answered(message: Message) -> None:
            while unanswered and status_of(message):
                message = await answered(message, unanswered.pop(0))
            await send(message)

        await self.app(scope, receive, send_answered)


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
