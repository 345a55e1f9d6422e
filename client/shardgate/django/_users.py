"""Telling clients apart by who has logged in."""

from typing import Any

from django.core.exceptions import ImproperlyConfigured


def user_key(request: Any) -> str | None:
    """A `key=` that charges `user-<pk>`, or the address of someone who has not logged in."""
    if not hasattr(request, "user"):
        raise ImproperlyConfigured(
            "user_key needs request.user: in MIDDLEWARE, put AuthenticationMiddleware before "
            "shardgate.django.RateLimitMiddleware"
        )
    user = request.user
    return f"user-{user.pk}" if user is not None and user.is_authenticated else None
