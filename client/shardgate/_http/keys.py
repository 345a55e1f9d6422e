"""Who sent a request. Each function takes an ASGI scope, a WSGI environ or a Starlette request."""

import hashlib
import re
from collections.abc import Callable, Iterable, Mapping
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network
from typing import Any, Final

from .problems import BadRequest

Request = Mapping[str, Any]
Address = IPv4Address | IPv6Address

# The peer of a connection that has no address.
_UNIX: Final = "unix"
# One subscriber holds a whole /64, and could send each request from a new address in it.
_IPV6_PREFIX_BITS: Final = 64
_WITH_PORT = re.compile(r"\[(.+)\](?::\d+)?|([^:]+):\d+")


def hash_key(secret: str) -> str:
    """The entity id that `api_key` gives this secret. Use it with `Admin`."""
    return "key-" + hashlib.sha256(secret.encode(errors="surrogatepass")).hexdigest()[:32]


def api_key(header: str = "Authorization") -> Callable[[Request], str | None]:
    """A `key=` that hashes a header, so that the secret reaches neither the table nor the logs."""

    def key(request: Request) -> str | None:
        value = _header(request, header)
        words = value.split()
        if header.lower() == "authorization" and len(words) == 2:
            del words[0]  # the scheme, whose case is free
        # The app might accept one of several values, while their mix hashes to a fresh bucket.
        if len(words) > 1 or "," in value:
            raise BadRequest(f"the {header} header must hold one key")
        return hash_key(words[0]) if words else None

    return key


class ClientAddress:
    """The peer's address or, behind trusted proxies, the last that one of them vouches for."""

    def __init__(self, trusted_proxies: Iterable[str]) -> None:
        if isinstance(trusted_proxies, str):
            raise TypeError("trusted_proxies must be a list, such as ['10.0.0.0/8']")
        proxies = set(trusted_proxies)
        self._trusts_unix = _UNIX in proxies
        self._networks = [ip_network(proxy) for proxy in proxies - {_UNIX}]

    def __call__(self, request: Request) -> str:
        peer = _peer(request) or _UNIX
        address = _parse(peer)
        trusted = self._trusts(address) if address else self._trusts_unix and peer == _UNIX
        # Each proxy appends its own peer, so only the right-hand end cannot be forged.
        hops = _header(request, "X-Forwarded-For").split(",") if trusted else []
        while trusted and hops and (hop := _parse(hops.pop())):
            address, trusted = hop, self._trusts(hop)
        if isinstance(address, IPv6Address):
            return str(ip_network((address.packed, _IPV6_PREFIX_BITS), strict=False))
        return str(address or peer)

    def _trusts(self, address: Address) -> bool:
        return any(address in network for network in self._networks)


def _parse(text: str) -> Address | None:
    match = _WITH_PORT.fullmatch(text.strip())
    try:
        address = ip_address((match[1] or match[2]) if match else text.strip())
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address


def _is_wsgi(request: Request) -> bool:
    return "REQUEST_METHOD" in request


def _peer(request: Request) -> str | None:
    if _is_wsgi(request):
        return request.get("REMOTE_ADDR")
    client = request.get("client")
    return client[0] if client else None


def _header(request: Request, name: str) -> str:
    """Repeated lines are joined by commas, as a WSGI server does."""
    if _is_wsgi(request):
        return str(request.get("HTTP_" + name.upper().replace("-", "_"), ""))
    wanted = name.lower().encode()
    lines = [value for field, value in request["headers"] if field.lower() == wanted]
    return b",".join(lines).decode("latin-1")
