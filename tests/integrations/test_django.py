"""What only Django has: its setting, its class-based views and its streams."""

import asyncio
import gc
import sys
import threading
import weakref
from types import SimpleNamespace

import httpx
import pytest
from django.core.exceptions import ImproperlyConfigured
from django.core.handlers.asgi import ASGIHandler
from django.core.handlers.wsgi import WSGIHandler
from django.http import Http404, HttpResponse, StreamingHttpResponse
from django.template.response import TemplateResponse
from django.test import RequestFactory, override_settings
from django.utils.decorators import async_only_middleware, method_decorator
from django.views import View

from shardgate import Limit, asgi, rate_limited
from shardgate.django import (
    RateLimitMiddleware,
    client_address,
    rate_limit,
    throttle_class,
    user_key,
)
from tests.support.web_apps import (
    DEFAULTS,
    MIDDLEWARE,
    PEER,
    asgi_get,
    django_site,
    django_view,
    wsgi_get,
)
from tests.support.world import wait_until

SLOTS = {"resource": "r", "consume": {"streams": 1}, "key": lambda request: "e"}


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ({"RESOURCE": "api"}, "Did you mean 'resource'"),
        ({"resource": "api"}, "needs 'consume'"),
        ({"key": "shardgate.django.user_key"}, "needs 'resource' and 'consume'"),
        (DEFAULTS | {"key": "shardgate.django.users_key"}, r"\['key'\].*users_key"),
        (DEFAULTS | {"exempt_paths": "/health"}, "exempt_paths must be a list"),
    ],
    ids=str,
)
def test_a_bad_setting_stops_the_start_and_says_why(sandbox, setting, message):
    with (
        override_settings(SHARDGATE={"limiter": sandbox.limiter(), **setting}),
        pytest.raises(ImproperlyConfigured, match=message),
    ):
        RateLimitMiddleware(django_view)


def test_mistakes_in_wiring_are_named(sandbox):
    with pytest.raises(ImproperlyConfigured, match="pass a limiter"):
        rate_limit(**DEFAULTS)
    with pytest.raises(ImproperlyConfigured, match="AuthenticationMiddleware before"):
        user_key(RequestFactory().get("/"))
    limit = rate_limit(sandbox.limiter(), **DEFAULTS)
    with pytest.raises(TypeError, match="as_view"):
        limit(View)
    with pytest.raises(TypeError, match="method_decorator"):
        limit(lambda self, request: None)(View(), None)
    with pytest.raises(TypeError, match="returned a coroutine"):
        limit(lambda request: asyncio.sleep(0))(RequestFactory().get("/"))


def test_a_view_takes_the_site_s_limiter_and_proxies_but_not_its_exemptions(sandbox):
    charged = []
    with override_settings(SHARDGATE={"limiter": sandbox.limiter()}):
        view = rate_limit(**DEFAULTS, limits=iter([Limit.per_day("rpm", 1)]))(django_view)
    site = {
        "limiter": sandbox.limiter(on_event=lambda event: charged.append(event.entity_id)),
        "trusted_proxies": [PEER],
        "exempt_networks": ["198.51.100.0/24"],
    }
    app = django_site(WSGIHandler, view, SHARDGATE=DEFAULTS | site)
    replies = [wsgi_get(app, [("X-Forwarded-For", "198.51.100.7")]) for _ in range(2)]
    assert ([reply.status_code for reply in replies], charged) == ([200, 429], ["198.51.100.7"] * 2)


def test_class_based_views_and_the_plain_decorator_answer_429(sandbox):
    limiter = sandbox.limiter()

    @method_decorator(rate_limit(limiter, **DEFAULTS, key=lambda request: "a"), name="dispatch")
    class Page(View):
        def get(self, request):
            return HttpResponse()

    plain = rate_limited(limiter, lambda request: "b" * 1100, **DEFAULTS)(django_view)
    for view in (Page.as_view(), plain):
        app = django_site(WSGIHandler, view)
        assert [wsgi_get(app).status_code for _ in range(3)] == [200, 200, 429]


@pytest.mark.parametrize("limiter", ["limiter", "async_limiter"])
def test_the_dispatch_of_an_async_class_may_be_decorated(sandbox, limiter):
    @method_decorator(rate_limit(getattr(sandbox, limiter)(), **DEFAULTS), name="dispatch")
    class Page(View):
        async def get(self, request):
            return HttpResponse()

    app = django_site(ASGIHandler, Page.as_view())
    replies = [asgi_get(app) for _ in range(3)]
    assert [reply.status_code for reply in replies] == [200, 200, 429]
    assert "RateLimit" in replies[0].headers


def page(request, render, status=200):
    template = SimpleNamespace(render=lambda context, request: render())
    return TemplateResponse(request, template, status=status)


@pytest.mark.parametrize(("handler", "get"), [(WSGIHandler, wsgi_get), (ASGIHandler, asgi_get)])
def test_a_refusal_may_be_a_template(sandbox, handler, get):
    setting = DEFAULTS | {"limiter": sandbox.limiter(), "consume": {"rpm": 3}}
    setting["on_refusal"] = lambda request, error: page(request, lambda: "sorry", 418)
    assert get(django_site(handler, django_view, SHARDGATE=setting)).text == "sorry"


def test_a_view_is_told_the_client_s_address_though_django_charges_nothing(sandbox):
    def view(request):
        return HttpResponse(client_address(request))

    proxies, hop = {"trusted_proxies": [PEER]}, [("X-Forwarded-For", "198.51.100.7")]
    around = asgi.RateLimitMiddleware(
        django_site(ASGIHandler, view), sandbox.limiter(), **DEFAULTS, **proxies
    )
    for app in (django_site(ASGIHandler, view, SHARDGATE=proxies), around):
        assert asgi_get(app, hop).text == "198.51.100.7"


def test_a_dotted_path_may_name_what_is_defined_below_a_view(sandbox, monkeypatch):
    module = sys.modules["tests.support.web_apps"]
    with override_settings(SHARDGATE={"limiter": f"{module.__name__}.later"}):
        view = rate_limit(**DEFAULTS)(django_view)
        monkeypatch.setattr(module, "later", sandbox.limiter(), raising=False)
        assert "RateLimit" in view(RequestFactory().get("/"))


def test_without_the_middleware_a_view_that_raises_keeps_its_charge(sandbox):
    view = rate_limit(sandbox.limiter(), **DEFAULTS, refund_if=lambda status: True)(django_view)
    with pytest.raises(Http404):
        view(RequestFactory().get("/?raises=not_found", REMOTE_ADDR=PEER))
    assert sandbox.admin().status(PEER, "api").limits["rpm"].balance == 1


def test_a_throttle_that_refuses_spares_the_next_one_s_tokens(sandbox):
    from rest_framework.views import APIView

    limiter = sandbox.limiter()

    class Report(APIView):
        throttle_classes = (
            throttle_class(limiter, resource="api", consume={"rpm": 2}),
            throttle_class(limiter, **DEFAULTS, key=lambda request: "second"),
        )
        get = staticmethod(django_view)

    app = django_site(WSGIHandler, Report.as_view())
    assert [wsgi_get(app).status_code for _ in range(2)] == [200, 429]
    assert sandbox.admin().status("second", "api").limits["rpm"].balance == 1


@pytest.fixture
def free_slots(sandbox):
    admin = sandbox.admin()
    admin.set_limits([Limit.concurrent("streams", 1)], resource="r")
    return lambda: admin.status("e", "r").limits["streams"].balance


@pytest.mark.filterwarnings("ignore:StreamingHttpResponse must consume")
@pytest.mark.parametrize("is_async", [False, True], ids=["iterator", "async iterator"])
@pytest.mark.parametrize("limiter", ["limiter", "async_limiter"])
@pytest.mark.parametrize(("handler", "get"), [(WSGIHandler, wsgi_get), (ASGIHandler, asgi_get)])
def test_a_stream_holds_its_slot_to_the_last_byte_though_it_is_refunded(
    sandbox, free_slots, handler, get, limiter, is_async
):
    def chunks():
        yield f"{free_slots():g}"

    async def async_chunks():
        yield f"{free_slots():g}"

    def view(request):
        return StreamingHttpResponse(async_chunks() if is_async else chunks())

    setting = SLOTS | {"limiter": getattr(sandbox, limiter)(), "refund_if": bool}
    assert get(django_site(handler, view, SHARDGATE=setting)).text == "0"
    assert free_slots() == 1


def test_a_slot_is_freed_by_an_error_a_close_and_a_hang_up(sandbox, free_slots):
    limit, request = rate_limit(sandbox.limiter(), **SLOTS), RequestFactory().get("/")
    with pytest.raises(ZeroDivisionError):
        limit(lambda request: 1 / 0)(request)
    assert free_slots() == 1
    response = limit(lambda request: StreamingHttpResponse(iter("ab")))(request)
    assert free_slots() == 0
    response.close()
    assert free_slots() == 1

    async def hang_up():
        async def view(request):
            asyncio.current_task().cancel()
            await asyncio.Event().wait()

        await rate_limit(sandbox.async_limiter(), **SLOTS)(view)(request)

    with pytest.raises(asyncio.CancelledError):
        asyncio.run(hang_up())
    assert free_slots() == 1


def test_a_template_is_rendered_within_its_slot_and_its_failure_is_the_status(sandbox, free_slots):
    statuses = []
    limit = rate_limit(sandbox.limiter(), **SLOTS, refund_if=statuses.append)
    shown = limit(lambda request: page(request, lambda: f"{free_slots():g}"))
    assert wsgi_get(django_site(WSGIHandler, shown)).text == "0"
    wsgi_get(django_site(WSGIHandler, limit(lambda request: page(request, lambda: 1 / 0))))
    assert (statuses, free_slots()) == ([200, 500], 1)


@pytest.mark.parametrize("ours", [[], [MIDDLEWARE]], ids=["decorator", "and middleware"])
def test_a_stream_that_is_never_sent_frees_its_slot(sandbox, free_slots, ours):
    @rate_limit(sandbox.limiter(), **SLOTS)
    def view(request):
        return StreamingHttpResponse(iter("ab"), headers={"ETag": '"1"'})

    middleware = ["django.middleware.http.ConditionalGetMiddleware", *ours]
    app = django_site(WSGIHandler, view, MIDDLEWARE=middleware)
    assert (wsgi_get(app, [("If-None-Match", '"1"')]).status_code, free_slots()) == (304, 1)


def test_a_throttled_view_that_returns_no_response_frees_its_slot(sandbox, free_slots):
    from rest_framework.views import APIView

    class Report(APIView):
        throttle_classes = (throttle_class(sandbox.limiter(), **SLOTS),)

        def get(self, request):
            return None

    response = wsgi_get(django_site(WSGIHandler, Report.as_view()))
    assert (response.status_code, "RateLimit" in response.headers, free_slots()) == (500, True, 1)


def limited(kind, view, limiter, options):
    """The view behind that kind of limit, and the setting that it needs."""
    from rest_framework.views import APIView

    if kind == "site":
        return view, {"limiter": limiter, **options}
    if kind == "decorator":
        return rate_limit(limiter, **options)(view), {}

    class Report(APIView):
        throttle_classes = (throttle_class(limiter, **options),)
        get = staticmethod(view)

    return Report.as_view(), {}


@pytest.mark.parametrize("kind", ["decorator", "throttle"])
def test_a_view_that_another_calls_ends_by_its_own_response(sandbox, free_slots, kind):
    statuses = []
    options = SLOTS | {"refund_if": statuses.append}
    view, _ = limited(kind, lambda request: HttpResponse(status=401), sandbox.limiter(), options)

    def outer(request):
        assert "RateLimit" not in view(request)  # or a cache would show it to others
        return HttpResponse(f"{free_slots():g}", status=302)

    response = wsgi_get(django_site(WSGIHandler, outer))
    assert (statuses, response.text, "RateLimit" in response.headers) == ([401], "1", True)


def blocking_middleware(get_response):
    return lambda request: get_response(request)


@async_only_middleware
def outlasting_middleware(get_response):
    """Its client hangs up once the response has left the inner layers."""

    async def respond(request):
        await get_response(request)
        request.scope["hung_up"].set()
        await asyncio.Event().wait()

    return respond


BLOCKING, OUTLASTING = f"{__name__}.blocking_middleware", f"{__name__}.outlasting_middleware"


@pytest.mark.parametrize(
    "middleware",
    [[MIDDLEWARE], [BLOCKING, MIDDLEWARE], [MIDDLEWARE, BLOCKING], [OUTLASTING, MIDDLEWARE]],
    ids=["alone", "inside blocking", "outside blocking", "after the view"],
)
@pytest.mark.parametrize("limiter", ["limiter", "async_limiter"])
@pytest.mark.parametrize("kind", ["site", "decorator", "throttle"])
def test_after_a_hang_up_a_blocking_view_holds_its_slot_just_while_it_runs(
    sandbox, free_slots, kind, limiter, middleware
):
    hung_up, seen, statuses, leases = asyncio.Event(), [], [], weakref.WeakSet()
    messages = iter([{"type": "http.request"}])

    async def receive():
        return next(messages, None) or (await hung_up.wait() and {"type": "http.disconnect"})

    async def hang_up():
        hung_up.set()
        for _ in range(50):  # turns of the loop, for the cancellation to reach every layer
            await asyncio.sleep(0)

    def work(request):
        if OUTLASTING not in middleware:
            asyncio.run_coroutine_threadsafe(hang_up(), loop).result(30)
        seen.append(free_slots())
        leases.add(request.META["shardgate.lease"])
        return StreamingHttpResponse(iter("a"))  # which nothing will close

    options = SLOTS | {"refund_if": statuses.append}
    view, setting = limited(kind, work, getattr(sandbox, limiter)(), options)
    app = django_site(ASGIHandler, view, MIDDLEWARE=middleware, SHARDGATE=setting)
    scope = {"type": "http", "method": "GET", "path": "/", "hung_up": hung_up}
    with asyncio.Runner() as runner:
        loop = runner.get_loop()
        runner.run(app(scope, receive, None))
    assert seen == [0]
    if (kind, limiter, middleware) == ("site", "async_limiter", [MIDDLEWARE, BLOCKING]):
        gc.collect()
        assert not leases  # asgiref tells no layer of this hang-up, so the slot has to lapse
    else:
        wait_until(lambda: free_slots() == 1)
    assert kind == "site" or statuses == [200]


def test_the_end_of_another_request_on_its_thread_frees_no_slot(sandbox, free_slots):
    other = django_site(ASGIHandler, lambda request: HttpResponse())

    @rate_limit(sandbox.async_limiter(), **SLOTS)
    async def view(request):
        async with httpx.AsyncClient(transport=httpx.ASGITransport(other)) as client:
            await client.get("http://app/")
        return HttpResponse(f"{free_slots():g}")

    assert (asgi_get(django_site(ASGIHandler, view)).text, free_slots()) == ("0", 1)


@async_only_middleware
def impatient_middleware(get_response):
    """It gives up once the view has begun."""

    async def respond(request):
        request.began, request.has_answered = threading.Event(), threading.Event()
        responding = asyncio.ensure_future(get_response(request))
        await asyncio.to_thread(request.began.wait, 30)
        responding.cancel()
        await asyncio.wait([responding])
        request.has_answered.set()
        return HttpResponse(status=504)

    return respond


def test_a_time_limit_does_not_wait_for_the_view_that_keeps_its_slot(sandbox, free_slots):
    seen = []

    def view(request):
        request.began.set()
        seen.append((request.has_answered.wait(10), free_slots()))
        return HttpResponse()

    middleware = [f"{__name__}.impatient_middleware", MIDDLEWARE]
    setting = SLOTS | {"limiter": sandbox.limiter()}
    response = asgi_get(django_site(ASGIHandler, view, MIDDLEWARE=middleware, SHARDGATE=setting))
    assert (response.status_code, seen, free_slots()) == (504, [(True, 0)], 1)
