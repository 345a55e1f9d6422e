"""Entity ids made from text that a client chose."""

import hashlib

from .validation import check_entity_id


def hash_key(secret: str) -> str:
    """The entity id that `api_key` gives this secret. Use it with `Admin`."""
    return "key-" + hashlib.sha256(secret.encode(errors="surrogatepass")).hexdigest()[:32]


def as_entity_id(text: str, what: str) -> str:
    """Text that cannot be an id, being empty, too long or not Unicode, is limited by its hash."""
    try:
        return check_entity_id(text, what)
    except ValueError:
        return hash_key(text)
