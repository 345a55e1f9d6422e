"""What only Django has: its setting and its class-based views."""

import asyncio
import sys

import pytest
from django.core.exceptions import ImproperlyConfigured
from django.core.handlers.asgi import ASGIHandler
from django.core.handlers.wsgi import WSGIHandler
from django.http import Http404, HttpResponse
from django.test import RequestFactory, override_settings
from django.utils.decorators import method_decorator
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
    PEER,
    asgi_get,
    django_site,
    django_view,
    page,
    wsgi_get,
)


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
