"""The gateway under uvicorn, with a real HTTP client and the real asyncio limiter."""

import asyncio
import threading
from contextlib import ExitStack
from pathlib import Path

import httpx
import pytest

from examples.llm_gateway import accounts
from examples.llm_gateway import app as gateway
from examples.llm_gateway.model import Chunk
from shardgate import Admin, AsyncRateLimiter
from shardgate.limits_file import apply_file
from tests.support.servers import running
from tests.support.world import wait_until

LIMITS_FILE = Path(gateway.__file__).with_name("limits.yaml")
LEVELS = ("key-ada", "search", "acme")
PATH = "/v1/completions"


def ask(max_tokens=100, key="ada", prompt=""):
    return {
        "json": {"prompt": prompt, "max_tokens": max_tokens},
        "headers": {"Authorization": f"Bearer sk-demo-{key}"},
    }


def set_up(admin):
    apply_file(admin, LIMITS_FILE)
    accounts.make_demo_accounts(admin)


@pytest.fixture
def serve(single):
    set_up(single.admin)

    def serve(model, **options):
        limiter = AsyncRateLimiter(single.table, **single.options("async", **options))
        return running(gateway.create_app(limiter, model))

    return serve


def charged(world):
    """In tokens: by the key, the project and the organisation, and of the monthly budget."""
    tpm = [world.admin.status(entity, "llm").limits["tpm"] for entity in LEVELS]
    budget = world.admin.status("acme", "*").limits["usd"]
    spent = round((budget.capacity - budget.balance) / gateway.USD_PER_TOKEN, 6)
    return [*(status.capacity - status.balance for status in tpm), spent]


async def uses_all(prompt, max_tokens):
    yield Chunk("done", max_tokens)


def test_as_shipped_it_echoes_and_gives_back_what_the_estimate_overstated(single, monkeypatch):
    monkeypatch.setenv("SHARDGATE_TABLE", single.table)
    monkeypatch.setenv("AWS_ENDPOINT_URL", single.wire.url)
    admin = Admin(single.table)
    set_up(admin)
    with running(gateway.create_app()) as client:
        response = client.post(PATH, **ask(prompt="one two three"))
    assert response.text == "one two three \n"
    assert '"tpm";q=2000' in response.headers["RateLimit-Policy"]
    assert "usd" not in response.headers["RateLimit"]  # which would show as none left
    assert admin.status("acme", "*").limits["usd"].balance == 0.149991


@pytest.mark.parametrize(("reported", "kept"), [(900, 900), (10, 100)])
def test_a_hang_up_keeps_the_larger_of_estimate_and_report(serve, single, reported, kept):
    cancelled = threading.Event()

    async def stalls(prompt, max_tokens):
        yield Chunk("first", reported)
        try:
            await asyncio.Event().wait()
        finally:
            cancelled.set()

    with serve(stalls) as client:
        with client.stream("POST", PATH, **ask()) as response:
            assert next(response.iter_text()) == "first"
        wait_until(cancelled.is_set)
    assert charged(single) == [kept] * 4


def test_a_hang_up_during_the_write_does_not_stop_it(serve, single):
    writing, cancelled = threading.Event(), threading.Event()

    def held(call):
        writing.set()
        cancelled.wait(30)
        return call.forward()

    async def reports(prompt, max_tokens):
        asyncio.current_task().add_done_callback(lambda _: cancelled.set())
        single.wire.on("UpdateItem", held, times=3)
        yield Chunk("first", 900)

    with serve(reports) as client:
        with client.stream("POST", PATH, **ask()):
            wait_until(writing.is_set)
        wait_until(cancelled.is_set)
    assert charged(single) == [900] * 4


def test_an_upstream_failure_keeps_what_was_reported(serve, single):
    async def fails(prompt, max_tokens):
        yield Chunk("first", 900)
        raise ConnectionError

    with serve(fails) as client, pytest.raises(httpx.RemoteProtocolError):
        client.post(PATH, **ask())
    assert charged(single) == [900] * 4


def test_the_key_the_project_and_the_organisation_each_refuse(serve):
    steps = [
        ("ada", 2000, 200),
        ("ada", 1, 429),  # the key
        ("bob", 1001, 429),  # its project
        ("bob", 1000, 200),
    ]
    with serve(uses_all) as client:
        for key, tokens, status in steps:
            assert client.post(PATH, **ask(tokens, key)).status_code == status
        assert client.post(PATH, **ask(1001, "eve")).status_code == 429  # the organisation
        assert client.post(PATH, **ask(1000, "eve")).status_code == 200


def test_the_monthly_budget_refuses_until_the_next_month(serve, single):
    async def overruns(prompt, max_tokens):
        yield Chunk("done", 100_000)

    with serve(overruns) as client:
        client.post(PATH, **ask())
        single.clock.set("2035-01-31T23:00:00Z")
        refusal = client.post(PATH, **ask(key="eve"))
        assert refusal.json()["violated-policies"] == ["usd"]
        assert refusal.headers["Retry-After"] == "3600"
        single.clock.advance(3600)
        assert client.post(PATH, **ask(key="eve")).status_code == 200


def test_credits_pay_until_they_run_out_and_outlast_a_new_apply(serve, single):
    for _ in range(2):  # as a payment provider may call
        accounts.buy_credits(single.admin, "acme", 0.00015, "order-1")
    assert apply_file(single.admin, LIMITS_FILE, prune=True) == 0
    accounts.make_demo_accounts(single.admin)
    with serve(uses_all) as client:
        statuses = [client.post(PATH, **ask(tokens)).status_code for tokens in (60, 41, 40, 1)]
    assert statuses == [200, 402, 200, 402]
    [row] = single.admin.usage(by=["entity"])
    assert (row.entity_id, row.consumed) == (
        "key-ada",
        {"requests": 2, "tokens": 100, "usd": 0.00015},
    )


def test_the_limit_on_trial_refuses_nobody_and_says_whom_it_would(serve, single):
    with serve(uses_all) as client:
        for _ in range(12):
            response = client.post(PATH, **ask(2000))
            assert response.status_code == 200 and "daily" not in response.headers["RateLimit"]
            single.clock.advance(60)
    rows = single.admin.refusals("key-ada")
    assert sorted((x.limited_entity_id, x.limit_name, x.shadow, x.count) for x in rows) == sorted(
        (level, "daily", True, 2) for level in LEVELS
    )


def test_requests_that_are_turned_away_cost_nothing(serve, single):
    with serve(uses_all) as client:
        assert client.post(PATH, **ask(key="mallory")).status_code == 401
        assert client.post(PATH, **ask(-5)).status_code == 422
        assert client.post(PATH, **ask(2001)).status_code == 413
        single.admin.disable("search")
        single.clock.advance(11)
        assert client.post(PATH, **ask()).status_code == 403
    assert charged(single) == [0] * 4


def test_an_outage_lets_a_reply_finish_and_admits_no_more(shardgate_sandbox):
    set_up(shardgate_sandbox.admin())
    with ExitStack() as stack:

        async def outlasts_the_table(prompt, max_tokens):
            stack.enter_context(shardgate_sandbox.outage())
            yield Chunk("done", 900)

        app = gateway.create_app(shardgate_sandbox.async_limiter(), outlasts_the_table)
        client = stack.enter_context(running(app))
        assert client.post(PATH, **ask()).text == "done"
        assert client.post(PATH, **ask()).status_code == 503
