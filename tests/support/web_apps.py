"""One small app in each framework, behind each integration.

Every path answers with what its lease consumed. `?status=` sets the status, and `?raises=` makes
the view raise `error`, `refusal` or `not_found`.
"""

import asyncio
from collections.abc import Callable
from types import SimpleNamespace
from typing import Annotated, NamedTuple

import django
import fastapi
import flask
import httpx
from django import http
from django.conf import settings
from django.core.handlers.asgi import ASGIHandler
from django.core.handlers.wsgi import WSGIHandler
from django.template.response import TemplateResponse
from django.test import override_settings
from django.urls import re_path
from fastapi.responses import JSONResponse, PlainTextResponse

import shardgate.django
import shardgate.fastapi
import shardgate.flask
from shardgate import RateLimitExceeded, asgi, wsgi

PEER = "192.0.2.1"
DEFAULTS = {"resource": "api", "consume": {"rpm": 1}}
METHODS = ["GET", "OPTIONS"]
MIDDLEWARE = "shardgate.django.RateLimitMiddleware"

if not settings.configured:
    settings.configure(
        ALLOWED_HOSTS=["*"],
        LOGGING_CONFIG=None,
        REST_FRAMEWORK={
            "DEFAULT_AUTHENTICATION_CLASSES": [],
            "DEFAULT_RENDERER_CLASSES": ["rest_framework.renderers.JSONRenderer"],
            "UNAUTHENTICATED_USER": None,
        },
    )
    django.setup()


def asgi_get(app, headers=(), peer=PEER, url="/", method="GET", mount="", raises=True):
    async def get():
        transport = httpx.ASGITransport(app, raises, mount, client=peer and (peer, 1))
        async with httpx.AsyncClient(transport=transport) as client:
            return await client.request(method, f"http://app{mount}{url}", headers=list(headers))

    return asyncio.run(get())


def wsgi_get(app, headers=(), peer=PEER, url="/", method="GET", mount="", raises=True):
    def as_a_server(environ, start_response):
        environ["PATH_INFO"] = environ["PATH_INFO"].encode().decode("latin-1")
        return app(environ, start_response)

    joined = httpx.Headers(list(headers)).items()
    transport = httpx.WSGITransport(as_a_server, raises, mount, remote_addr=peer or "")
    with httpx.Client(transport=transport) as client:
        return client.request(method, f"http://app{url}", headers=dict(joined))


def outcome(lease, query, not_found):
    errors = {"error": KeyError(), "refusal": RateLimitExceeded(7), "not_found": not_found}
    if "raises" in query:
        raise errors[query["raises"]]
    return lease and lease.consumed, int(query.get("status", 200))


def fastapi_view(request, lease):
    return JSONResponse(*outcome(lease, request.query_params, fastapi.HTTPException(404)))


def asgi_app(limiter, options):
    app = fastapi.FastAPI()
    app.add_middleware(asgi.RateLimitMiddleware, limiter=limiter, **options)

    @app.api_route("/{path:path}", methods=METHODS)
    async def index(request: fastapi.Request):
        return fastapi_view(request, request.scope.get("shardgate.lease"))

    return app


def asgi_app_with_handlers(limiter, options):
    app = asgi_app(limiter, options)
    shardgate.fastapi.add_error_handlers(app)
    return app


def fastapi_app(limiter, options):
    app = fastapi.FastAPI()
    shardgate.fastapi.add_error_handlers(app)
    limit = fastapi.Depends(shardgate.fastapi.RateLimit(limiter, **options))

    @app.api_route("/{path:path}", methods=METHODS)
    async def index(request: fastapi.Request, lease: Annotated[object, limit]):
        return fastapi_view(request, lease)

    return app


def flask_site(decorate):
    app = flask.Flask("test", static_folder=None)
    shardgate.flask.add_error_handlers(app)

    @app.route("/", methods=METHODS)
    @app.route("/<path:path>", methods=METHODS)
    @decorate
    def index(path=""):
        lease, query = flask.request.environ.get("shardgate.lease"), flask.request.args
        body, status = outcome(lease, query, app.aborter.mapping[404]())
        return flask.jsonify(body), status

    return app


def wsgi_app(limiter, options):
    app = flask_site(lambda view: view)
    app.wsgi_app = wsgi.RateLimitMiddleware(app.wsgi_app, limiter=limiter, **options)
    return app


def flask_app(limiter, options):
    return flask_site(shardgate.flask.rate_limit(limiter, **options))


def django_view(request):
    body, status = outcome(request.META.get("shardgate.lease"), request.GET, http.Http404())
    return http.JsonResponse(body, status=status, safe=False)


async def async_django_view(request):
    return django_view(request)


def page(request, render, status=200):
    template = SimpleNamespace(render=lambda context, request: render())
    return TemplateResponse(request, template, status=status)


def django_site(handler, view, **options):
    """Settings are global, so each app's are in force only while it is built or called."""
    urls = type("Urls", (), {"urlpatterns": [re_path("", view)]})
    options = {"ROOT_URLCONF": urls, "MIDDLEWARE": [MIDDLEWARE], **options}
    with override_settings(**options):
        app = handler()

    def blocking(*arguments):
        with override_settings(**options):
            return app(*arguments)

    async def awaited(*arguments):
        with override_settings(**options):
            await app(*arguments)

    return blocking if handler is WSGIHandler else awaited


def django_middleware(handler, view):
    return lambda limiter, options: django_site(
        handler, view, SHARDGATE={"limiter": limiter, **options}
    )


def django_decorator(handler, view):
    return lambda limiter, options: django_site(
        handler, shardgate.django.rate_limit(limiter, **options)(view)
    )


def rest_framework_app(limiter, options):
    from rest_framework.views import APIView

    throttle = shardgate.django.throttle_class(limiter, **options)

    class View(APIView):
        throttle_classes = (throttle,)
        get = options = staticmethod(django_view)

    return django_site(WSGIHandler, View.as_view())


class Kind(NamedTuple):
    make_app: Callable
    limiter: str  # the sandbox's method
    send: Callable
    response: Callable  # from a text and a status, the framework's own
    has_loop: bool = True


def _django_response(text, status):
    return http.HttpResponse(text, status=status)


def _django(make_app, limiter, send):
    return Kind(make_app, limiter, send, _django_response)


KINDS = {
    "asgi": Kind(asgi_app_with_handlers, "async_limiter", asgi_get, PlainTextResponse),
    "asgi-blocking": Kind(asgi_app_with_handlers, "limiter", asgi_get, PlainTextResponse),
    "fastapi": Kind(fastapi_app, "async_limiter", asgi_get, PlainTextResponse),
    "wsgi": Kind(wsgi_app, "limiter", wsgi_get, flask.Response, has_loop=False),
    "flask": Kind(flask_app, "limiter", wsgi_get, lambda *reply: reply, has_loop=False),
    "django": _django(django_middleware(WSGIHandler, django_view), "limiter", wsgi_get),
    "django-asgi": _django(django_middleware(ASGIHandler, django_view), "async_limiter", asgi_get),
    "django-view": _django(django_decorator(WSGIHandler, django_view), "async_limiter", wsgi_get),
    "django-async-view": _django(
        django_decorator(ASGIHandler, async_django_view), "limiter", asgi_get
    ),
    "rest-framework": _django(rest_framework_app, "limiter", wsgi_get),
}
