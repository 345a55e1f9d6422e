"""The real SDKs, through the transports, to an upstream on loopback."""

import asyncio
import inspect
from collections import Counter
from contextlib import ExitStack

import anthropic
import httpx2
import openai
import pytest

from shardgate import AsyncRateLimiter, Limit, RateLimitExceeded
from shardgate.httpx import AsyncRateLimitTransport, LLMTokens, RateLimitTransport
from tests.outbound.upstream import INPUT, OUTPUT, Upstream
from tests.support.world import in_threads

TOKENS = LLMTokens(input="in", output="out", requests="calls")
CHARGE = {"entity_id": "e", "resource": "r", "consume": TOKENS.estimate, "settle": TOKENS.used}
PROMPT = [{"role": "user", "content": "Hello"}]
APIS = {
    "chat": (
        openai,
        lambda c: c.chat.completions,
        {"messages": PROMPT, "max_completion_tokens": 50},
    ),
    "responses": (openai, lambda c: c.responses, {"input": "Hello", "max_output_tokens": 50}),
    "messages": (anthropic, lambda c: c.messages, {"messages": PROMPT, "max_tokens": 50}),
}


@pytest.fixture
def w(single):
    quotas = [Limit.quota(name, 10_000, reset="day") for name in ("in", "out")]
    single.admin.set_limits([*quotas, Limit.per_second("calls", 5)])
    single.upstream = Upstream(single.clock)
    yield single
    single.upstream.close()


def sdk_client(w, api, is_async=False, limiter=None, **options):
    sdk, prefix = APIS[api][0], "Async" * is_async
    inner = getattr(httpx2, f"{prefix}HTTPTransport")(verify=False)  # the CAs are slow to load
    if is_async:
        limiter = AsyncRateLimiter(w.table, **w.options())
        transport = AsyncRateLimitTransport(limiter, **CHARGE, transport=inner)
    else:
        transport = RateLimitTransport(limiter or w.limiter, **CHARGE, transport=inner)
    http_client = getattr(sdk, f"Default{prefix}HttpxClient")(transport=transport)
    kind = getattr(sdk, prefix + ("OpenAI" if sdk is openai else "Anthropic"))
    return kind(api_key="testing", base_url=w.upstream.url, http_client=http_client, **options)


def create(client, api, **options):
    _, endpoint, arguments = APIS[api]
    return endpoint(client).create(model="m", **arguments, **options)


def call(client, api, stream):
    """To the last event."""

    async def awaited():
        async with client:
            reply = await create(client, api, stream=stream)
            return [event async for event in reply] if stream else reply

    if inspect.iscoroutinefunction(client.close):
        return asyncio.run(awaited())
    with client:
        reply = create(client, api, stream=stream)
        return list(reply) if stream else reply


@pytest.mark.parametrize("is_async", [False, True], ids=["blocking", "async"])
@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("api", APIS)
def test_a_call_is_charged_what_the_upstream_reports(w, api, stream, is_async):
    assert call(sdk_client(w, api, is_async), api, stream)
    assert [w.balance(name) for name in ("in", "out", "calls")] == [
        10_000 - INPUT,
        10_000 - OUTPUT,
        4,
    ]


@pytest.mark.parametrize("api", APIS)
def test_events_arrive_as_they_are_sent_and_a_stream_cut_short_keeps_its_estimate(w, api):
    w.upstream.may_go_on.clear()
    with sdk_client(w, api) as client, create(client, api, stream=True) as events:
        assert next(events)
    assert w.balance("out") == 10_000 - 50


@pytest.mark.parametrize("is_async", [False, True], ids=["blocking", "async"])
@pytest.mark.parametrize("api", ["chat", "messages"])
def test_a_refusal_is_the_sdk_s_own_error_and_is_not_retried(w, api, is_async):
    w.limiter.acquire("e", "r", {"calls": 5})
    with pytest.raises(APIS[api][0].RateLimitError) as raised:
        call(sdk_client(w, api, is_async, max_retries=5), api, stream=False)
    response = raised.value.response
    assert (response.headers["Retry-After"], w.upstream.log) == ("1", [])
    assert response.request.headers["x-stainless-retry-count"] == "0"
    assert isinstance(response.extensions["shardgate.refusal"], RateLimitExceeded)


def test_eight_workers_stay_within_the_upstream_s_limit_and_all_obey_its_retry_time(w):
    def attempt(worker):
        api, client = worker
        try:
            create(client, api)
        except APIS[api][0].RateLimitError:
            return "refused"
        return "served"

    def rush():
        return Counter(in_threads(attempt, workers))["served"]

    w.upstream.per_second = 5
    with ExitStack() as stack:
        workers = [
            (api, stack.enter_context(sdk_client(w, api, limiter=w.new_limiter(), max_retries=0)))
            for api in ["chat", "messages"] * 4
        ]
        for _ in range(3):
            assert rush() == 5
            w.clock.advance(1)
        assert {status for _, status in w.upstream.log} == {200}

        w.upstream.forced.append((429, {"Retry-After": "20"}))
        assert attempt(workers[0]) == "refused"
        for seconds in (0, 10, 9.5):
            w.clock.advance(seconds)
            assert rush() == 0
        assert len(w.upstream.log) == 16
        w.clock.advance(0.5)
        assert rush() == 5
