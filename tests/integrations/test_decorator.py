import asyncio
import inspect

import pytest

from shardgate import Limit, RateLimitExceeded
from shardgate._client.decorator import rate_limited
from shardgate.asgi import hash_key

LIMITS = [Limit.per_minute("chars", 6)]


@pytest.fixture(params=["plain", "async"])
def limited(request, shardgate_sandbox):
    """Decorates a function, or its asyncio twin, and returns something to call either way."""

    def limited(function, **options):
        charge = (lambda user, text: user), "r", lambda user, text: {"chars": len(text)}
        options["limits"] = iter(LIMITS)
        if request.param == "plain":
            return rate_limited(shardgate_sandbox.limiter(), *charge, **options)(function)

        @rate_limited(shardgate_sandbox.async_limiter(), *charge, **options)
        async def twin(user, text):
            return function(user, text)

        assert inspect.iscoroutinefunction(twin)
        assert (twin.__name__, str(inspect.signature(twin))) == ("twin", "(user, text)")
        return lambda *args, **kwargs: asyncio.run(twin(*args, **kwargs))

    return limited


def shout(user, text):
    return text.upper()


def fail(user, text):
    raise LookupError


def test_the_charge_comes_from_the_arguments(limited):
    call = limited(shout)
    assert call("ada", text="hello") == "HELLO"
    with pytest.raises(RateLimitExceeded):
        call("ada", "hi")
    assert call("bob", "hi") == "HI"


@pytest.mark.parametrize("user", ["u" * 1100, "", "\udcff"], ids=["long", "empty", "not unicode"])
def test_a_name_that_is_no_valid_id_is_limited_by_its_hash(limited, shardgate_sandbox, user):
    call = limited(shout)
    assert call(user, "hello") == "HELLO"
    with pytest.raises(RateLimitExceeded, match=hash_key(user)):
        call(user, "hi")


def test_it_waits(limited, shardgate_sandbox):
    call, start = limited(shout, wait=60), shardgate_sandbox.clock()
    assert [call("ada", "hello"), call("ada", "hi")] == ["HELLO", "HI"]
    assert shardgate_sandbox.clock() - start == 10


@pytest.mark.parametrize(("refund", "second"), [(False, RateLimitExceeded), (True, LookupError)])
def test_a_failed_call_is_refunded_only_on_request(limited, refund, second):
    call = limited(fail, refund_on_error=refund)
    for error in (LookupError, second):
        with pytest.raises(error):
            call("ada", "hello")


def test_what_it_cannot_limit_is_refused_when_decorated(shardgate_sandbox):
    async def coroutine(): ...

    def generator():
        yield

    blocking, awaited = shardgate_sandbox.limiter(), shardgate_sandbox.async_limiter()
    for limiter, function, message in [
        (blocking, coroutine, "needs AsyncRateLimiter"),
        (awaited, shout, "needs RateLimiter"),
        (blocking, generator, "generator"),
    ]:
        with pytest.raises(TypeError, match=message):
            rate_limited(limiter, "e", "r", {"chars": 1})(function)
