import unicodedata

from django.contrib import auth
from django.http import JsonResponse
from django.middleware.csrf import get_token
from django.urls import path
from rest_framework.decorators import api_view, throttle_classes
from rest_framework.response import Response

from shardgate.django import rate_limit, throttle_class, user_key


def login_limit(resource, **options):
    """Each try is charged first, so guesses sent at once cannot outrun the limit."""
    return rate_limit(
        resource=lambda request: resource if request.method == "POST" else None,
        consume={"failures": 1},
        refund_if=lambda status: status == 200,
        **options,
    )


def name_tried(request):
    """Every spelling that might be one account shares a bucket."""
    name = unicodedata.normalize("NFKC", request.POST.get("username", ""))
    return "name-" + name.strip().casefold()


@login_limit("login-by-address")
@login_limit("login-by-name", key=name_tried)
def login(request):
    if request.method != "POST":
        return JsonResponse({"csrfmiddlewaretoken": get_token(request)})
    given = {field: request.POST.get(field) for field in ("username", "password")}
    if (user := auth.authenticate(request, **given)) is None:
        return JsonResponse({"detail": "Wrong name or password."}, status=401)
    auth.login(request, user)
    return JsonResponse({"user": user.get_username()})


async def whoami(request):
    return JsonResponse({"user": (await request.auser()).get_username()})


@api_view()
@throttle_classes([throttle_class(resource="reports", consume={"requests": 1}, key=user_key)])
def report(request):
    return Response({"report_for": request.user.get_username()})


urlpatterns = [
    path("health", lambda request: JsonResponse({})),
    path("login", login),
    path("whoami", whoami),
    path("report", report),
]
