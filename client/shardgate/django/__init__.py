"""Rate limiting for Django: middleware, a view decorator and a REST framework throttle."""

from .._http.addresses import client_address
from .._http.keys import api_key
from .._model.entity_ids import hash_key
from ._middleware import RateLimitMiddleware
from ._throttle import throttle_class
from ._users import user_key
from ._views import rate_limit

__all__ = [
    "RateLimitMiddleware",
    "api_key",
    "client_address",
    "hash_key",
    "rate_limit",
    "throttle_class",
    "user_key",
]
