"""The options that every HTTP integration takes, and the charge that they make of a request."""

import asyncio
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, Final, NotRequired, TypedDict

from .. import AsyncLease, AsyncRateLimiter, Lease, RateLimiter
from .._model.limit import Limit, check_limits
from .._model.validation import check_amounts, check_entity_id, check_flag, check_resource
from .keys import ClientAddress, hash_key
from .problems import BadRequest

# Where middleware leaves the lease, in the scope or the environ.
LEASE_KEY: Final = "shardgate.lease"

Consume = Mapping[str, float]


class Options(TypedDict):
    """The functions are given the framework's own request: a scope, an environ or a `Request`."""

    resource: str | Callable[[Any], str | None]  # None lets a request pass uncharged
    consume: Consume | Callable[[Any], Consume]
    key: NotRequired[Callable[[Any], str | None] | None]  # None stands for the client's address
    limits: NotRequired[Iterable[Limit] | None]
    trusted_proxies: NotRequired[Iterable[str]]
    legacy_headers: NotRequired[bool]


class Gate:
    def __init__(
        self,
        limiter: RateLimiter | AsyncRateLimiter,
        *,
        resource: str | Callable[[Any], str | None],
        consume: Consume | Callable[[Any], Consume],
        key: Callable[[Any], str | None] | None = None,
        limits: Iterable[Limit] | None = None,
        trusted_proxies: Iterable[str] = (),
        legacy_headers: bool = False,
    ) -> None:
        if not isinstance(limiter, RateLimiter | AsyncRateLimiter):
            raise TypeError(f"limiter must be a shardgate limiter, not {type(limiter).__name__}")
        if not (key is None or callable(key)):
            raise TypeError("key must be a function of the request, such as api_key()")
        if not callable(resource):
            check_resource(resource, may_span=False)
        if not callable(consume):
            check_amounts("consume", consume)
        self._limiter = limiter
        self._resource = resource
        self._consume = consume
        self._key = key
        self._limits = None if limits is None else check_limits(limits)
        self._address = ClientAddress(trusted_proxies)
        self.legacy_headers = check_flag("legacy_headers", legacy_headers)

    def admit(self, request: Any) -> Lease | None:
        assert isinstance(self._limiter, RateLimiter)
        charge = self._charge(request)
        return self._limiter.acquire(*charge, limits=self._limits) if charge else None

    async def admit_async(self, request: Any) -> Lease | AsyncLease | None:
        limiter, charge = self._limiter, self._charge(request)
        if charge is None:
            return None
        if isinstance(limiter, RateLimiter):
            return await _acquire_in_thread(partial(limiter.acquire, *charge, limits=self._limits))
        return await limiter.acquire(*charge, limits=self._limits)

    def headers_to_add(self, lease: Lease | AsyncLease, present: Iterable[str]) -> dict[str, str]:
        """A limiter nearer the app has the last word, as it may be the one that refused."""
        if any(name.lower() == "ratelimit" for name in present):
            return {}
        return lease.headers(legacy=self.legacy_headers)

    def _charge(self, request: Any) -> tuple[str, str, Consume] | None:
        resource = self._resource(request) if callable(self._resource) else self._resource
        if resource is None:
            return None
        consume = self._consume(request) if callable(self._consume) else self._consume
        try:
            check_resource(resource, may_span=False)
            check_amounts("consume", consume)
        except ValueError as error:  # fixed values were checked at the start
            raise BadRequest("The request's resource or size is out of range.") from error
        return self._entity_id(request), resource, consume

    def _entity_id(self, request: Any) -> str:
        key = self._key(request) if self._key else None
        entity_id = self._address(request) if key is None or key == "" else key
        try:
            return check_entity_id(entity_id, "the result of key")
        except ValueError:  # too long, or not Unicode
            return hash_key(entity_id)


async def end(lease: Lease | AsyncLease) -> None:
    """Free its slots, even if this task is being cancelled. A failure leaves them to lapse."""
    if not lease.has_slots:
        return
    if isinstance(lease, AsyncLease):
        await lease.__aexit__(None, None, None)
    else:
        await asyncio.shield(_end_in_thread(lease))


def _end_in_thread(lease: Lease) -> asyncio.Future[None]:
    return asyncio.get_running_loop().run_in_executor(None, lease.__exit__, None, None, None)


async def _acquire_in_thread(acquire: Callable[[], Lease]) -> Lease:
    def end_unwanted(done: asyncio.Future[Lease]) -> None:
        if not (done.cancelled() or done.exception()):
            _end_in_thread(done.result())

    acquiring = asyncio.ensure_future(asyncio.to_thread(acquire))
    try:
        return await asyncio.shield(acquiring)
    except asyncio.CancelledError:  # which does not stop the thread
        acquiring.add_done_callback(end_unwanted)
        raise
