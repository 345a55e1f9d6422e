"""Telling clients apart by a secret that they send."""

from collections.abc import Callable
from typing import Any

from .._model.entity_ids import hash_key
from . import requests
from .problems import BadRequest


def api_key(header: str = "Authorization") -> Callable[[Any], str | None]:
    """A `key=` that hashes a header, so that the secret reaches neither the table nor the logs."""

    def key(request: Any) -> str | None:
        value = requests.header(request, header)
        words = value.split()
        if header.lower() == "authorization" and len(words) == 2:
            del words[0]  # the scheme, whose case is free
        # The app might accept one of several values, while their mix hashes to a fresh bucket.
        if len(words) > 1 or "," in value:
            raise BadRequest(f"the {header} header must hold one key")
        return hash_key(words[0]) if words else None

    return key
