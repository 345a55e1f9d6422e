"""One contract for every inbound integration, and what the two middlewares add to it."""

import asyncio
import logging
import threading
from wsgiref.validate import validator

import fastapi
import pytest

from shardgate import ConfigurationError, Limit, asgi, wsgi
from shardgate.asgi import api_key, hash_key
from shardgate.fastapi import RateLimit
from tests.support.web_apps import DEFAULTS, PEER, asgi_get, wsgi_get


def assert_problem(response, status):
    assert response.status_code == status
    if list(response.json()) != ["detail"]:  # as REST framework's own handler writes it
        assert response.json()["status"] == status
        assert response.headers["Content-Type"] == "application/problem+json"
    assert ("Retry-After" in response.headers) == (status == 429)
    assert PEER not in response.text
    assert "sandbox" not in response.text


def test_a_success_hands_over_its_lease_and_describes_the_limit(serve):
    response = serve()()
    assert response.json() == {"rpm": 1}
    assert response.headers["RateLimit-Policy"] == '"rpm";q=2;w=60'
    assert response.headers["RateLimit"] == '"rpm";a=1;w=30'
    assert "X-RateLimit-Limit" not in response.headers


def test_a_refusal_gives_a_true_retry_time(serve, sandbox):
    get = serve(legacy_headers=True)
    assert [get().headers["X-RateLimit-Remaining"] for _ in range(2)] == ["1", "0"]
    sandbox.advance(0.5)
    refusal = get()
    assert_problem(refusal, 429)
    assert serve.name == "rest-framework" or refusal.json()["violated-policies"] == ["rpm"]
    assert refusal.headers["RateLimit"] == '"rpm";a=0;w=30'
    assert refusal.headers["Retry-After"] == refusal.headers["X-RateLimit-Reset"] == "30"
    assert get(peer="192.0.2.2").status_code == 200
    sandbox.advance(30)
    assert get().status_code == 200


def test_each_other_outcome_has_its_status(serve, sandbox):
    assert_problem(serve(consume={"rpm": 3})(), 413)
    with sandbox.outage():
        assert_problem(serve()(), 503)
        assert serve(on_unavailable="allow")().status_code == 200
    sandbox.admin().disable(PEER)
    assert_problem(serve()(), 403)


def test_a_misconfigured_server_admits_nobody_and_says_why(serve, caplog):
    try:
        assert serve(consume={"rmp": 1})().status_code == 500
        told = caplog.text
    except ConfigurationError as error:
        told = str(error)
    assert "Did you mean 'rpm'" in told


def test_functions_choose_the_charge_or_waive_it(serve):
    get = serve(
        resource=lambda _: "x", consume=lambda _: {"n": 3}, limits=iter([Limit.per_day("n", 7)])
    )
    assert [get().status_code for _ in range(3)] == [200, 200, 429]
    exempt = serve(resource=lambda _: None)
    assert "RateLimit" not in exempt().headers
    assert exempt.charged == []


def test_a_charge_out_of_range_is_a_bad_request(serve):
    assert_problem(serve(resource=lambda _: "x" * 600)(), 400)
    assert_problem(serve(resource=lambda _: "*")(), 400)
    assert_problem(serve(consume=lambda _: {"rpm": -1})(), 400)


def test_forwarded_headers_are_ignored_by_default(serve):
    get = serve()
    forged = [get(("X-Forwarded-For", f"198.51.100.{n}")).status_code for n in range(3)]
    assert forged == [200, 200, 429]


ADDRESSES = [  # the peer, its X-Forwarded-For lines, and who is charged
    (PEER, ["198.51.100.7"], PEER),
    ("10.0.0.1", [], "10.0.0.1"),
    ("10.0.0.1", ["198.51.100.7"], "198.51.100.7"),
    ("10.0.0.1", ["203.0.113.9, 198.51.100.7, 10.0.0.2"], "198.51.100.7"),
    ("10.0.0.1", ["203.0.113.9", "198.51.100.7"], "198.51.100.7"),
    ("10.0.0.1", ["10.0.0.5," * 5000 + "198.51.100.7:4711"], "198.51.100.7"),
    ("10.0.0.1", ["203.0.113.9, junk, 10.0.0.2"], "10.0.0.2"),
    ("10.0.0.1", ["203.0.113.9,"], "10.0.0.1"),
    ("10.0.0.1", ["[2001:DB8::5]:443"], "2001:db8::/64"),
    ("::ffff:10.0.0.1", ["::ffff:198.51.100.7"], "198.51.100.7"),
    ("2001:db8::1:2:3:4%eth0", [], "2001:db8::/64"),
    ("testclient", ["198.51.100.7"], "testclient"),
    (None, ["198.51.100.7"], "198.51.100.7"),
    (None, [], "unix"),
]


def test_only_trusted_proxies_say_who_the_client_is(serve):
    get = serve(trusted_proxies=["10.0.0.0/8", "unix"])
    for peer, lines, _ in ADDRESSES:
        get(*[("X-Forwarded-For", line) for line in lines], peer=peer)
    assert get.charged == [expected for *_, expected in ADDRESSES]
    untrusting = serve()
    untrusting(("X-Forwarded-For", "198.51.100.7"), peer=None)
    assert untrusting.charged == ["unix"]


def test_a_key_has_one_bucket_however_it_is_spelt_and_stays_secret(serve, sandbox, caplog):
    caplog.set_level(logging.DEBUG, "shardgate")
    get = serve(key=api_key())
    spellings = ["Bearer s3cret", "bEARER   s3cret", "s3cret"]
    assert [get(("Authorization", text)).status_code for text in spellings] == [200, 200, 429]
    (bucket,) = sandbox.admin().list_buckets(resource="api")
    assert bucket.entity_id == hash_key("s3cret")
    assert hash_key("s3cret") in caplog.text
    assert "s3cret" not in caplog.text + repr(bucket)


def test_the_hash_never_changes_since_tables_hold_it():
    assert hash_key("abc") == "key-ba7816bf8f01cfea414140de5dae2223"


def test_a_key_mixed_with_other_text_gets_no_fresh_bucket(serve):
    get = serve(key=api_key("X-API-Key"))
    assert_problem(get(("X-API-Key", "s3cret"), ("X-API-Key", "1")), 400)
    assert_problem(get(("X-API-Key", "s3cret 2")), 400)
    assert_problem(serve(key=api_key())(("Authorization", "Bearer s3cret 3")), 400)


def test_a_missing_key_is_charged_to_the_address(serve):
    get = serve(key=api_key("X-API-Key"))
    responses = [get(), get(("X-API-Key", "")), get(("X-API-Key", " "))]
    assert [response.status_code for response in responses] == [200, 200, 429]
    assert get.charged == [PEER] * 3


@pytest.mark.parametrize("key", ["k" * 9000, "\udcff", ""], ids=["long", "not unicode", "empty"])
def test_a_key_that_is_no_valid_id_is_still_limited(serve, key):
    get = serve(key=lambda _: key)
    assert [get().status_code for _ in range(3)] == [200, 200, 429]


@pytest.mark.parametrize(
    "options",
    [
        {"consume": {"rpm": -1}},
        {"resource": ""},
        {"key": "X-API-Key"},
        {"trusted_proxies": "10.0.0.1"},
        {"trusted_proxies": ["*"]},
        {"limiter": None},
        {"trusted_proxy": []},
        {"exempt_paths": "/health"},
        {"exempt_paths": ["health"]},
        {"exempt_paths": ["/a*"]},
        {"exempt_networks": "10.0.0.0/8"},
        {"exempt_networks": ["unix"]},
        {"charge_preflights": "no"},
        {"refund_if": 200},
        {"refund_if": asyncio.sleep},
        {"on_refusal": "sorry"},
        {"client_header": "X-Real-IP"},
        {"client_header": "Forwarded", "trusted_proxies": ["unix"]},
        {"client_header": "", "trusted_proxies": ["unix"]},
    ],
    ids=lambda options: "-".join(options),
)
def test_bad_options_fail_at_the_start(sandbox, options):
    with pytest.raises((TypeError, ValueError)):
        asgi.RateLimitMiddleware(None, **{"limiter": sandbox.limiter()} | DEFAULTS | options)


def test_wsgi_needs_the_blocking_limiter(sandbox):
    with pytest.raises(TypeError, match="needs a RateLimiter"):
        wsgi.RateLimitMiddleware(None, sandbox.async_limiter(), **DEFAULTS)


def test_wsgi_conforms_and_reports_what_the_app_settled(sandbox):
    def app(environ, start_response):
        environ["shardgate.lease"].settle({"rpm": 2})
        start_response("200 OK", [("Content-Type", "text/plain")])
        yield from (b"a", b"b")

    limited = validator(wsgi.RateLimitMiddleware(app, sandbox.limiter(), **DEFAULTS))
    response = wsgi_get(limited)
    assert (response.text, response.headers["RateLimit"]) == ("ab", '"rpm";a=0;w=60')
    assert_problem(wsgi_get(limited), 429)


def test_wsgi_reads_a_generator_no_further_than_its_first_chunk_and_closes_it(sandbox):
    events = []

    def app(environ, start_response):
        start_response("200 OK", [])
        try:
            for chunk in (b"a", b"b"):
                events.append(chunk)
                yield chunk
        finally:
            events.append("closed")

    limited = wsgi.RateLimitMiddleware(app, sandbox.limiter(), **DEFAULTS)
    body = limited({"REQUEST_METHOD": "GET", "REMOTE_ADDR": PEER}, lambda *start: None)
    body.close()
    assert events == [b"a", "closed"]
    assert wsgi_get(limited).content == b"ab"


def test_fastapi_refuses_rightly_even_without_its_handlers(sandbox):
    limit = RateLimit(sandbox.limiter(), resource="api", consume={"rpm": 2})
    app = fastapi.FastAPI(dependencies=[fastapi.Depends(limit)])
    app.get("/")(lambda: None)
    assert asgi_get(app).headers["RateLimit"] == '"rpm";a=0;w=60'
    refusal = asgi_get(app)
    assert (refusal.status_code, refusal.headers["Retry-After"]) == (429, "60")
    assert "parameters" not in app.openapi()["paths"]["/"]["get"]


def drive(app, scope, sent):
    async def send(message):
        sent.append(message)

    return app({"headers": [], "client": (PEER, 1)} | scope, None, send)


def test_asgi_passes_each_chunk_on_at_once_and_a_failure_keeps_the_charge(sandbox):
    sent = []

    async def app(scope, receive, send):
        await send({"type": "http.response.start", "status": 200})
        await send({"type": "http.response.body", "body": b"a", "more_body": True})
        assert sent[-1]["body"] == b"a"
        await scope["shardgate.lease"].settle({"rpm": 2})
        raise ConnectionError

    limited = asgi.RateLimitMiddleware(app, sandbox.async_limiter(), **DEFAULTS)
    with pytest.raises(ConnectionError):
        asyncio.run(drive(limited, {"type": "http"}, sent))
    assert sandbox.admin().status(PEER, "api").limits["rpm"].balance == 0


def test_asgi_charges_websocket_handshakes_but_not_lifespan(sandbox):
    reached, sent = [], []

    async def app(scope, receive, send):
        reached.append(scope["type"])

    limited = asgi.RateLimitMiddleware(app, sandbox.async_limiter(), **DEFAULTS)
    plain = {"type": "websocket"}
    with_denials = plain | {"extensions": {"websocket.http.response": {}}}
    for scope in [{"type": "lifespan"}, plain, plain, plain, with_denials]:
        asyncio.run(drive(limited, scope, sent))
    assert reached == ["lifespan", "websocket", "websocket"]
    assert [(message["type"], message.get("status")) for message in sent] == [
        ("websocket.close", None),
        ("websocket.http.response.start", 429),
        ("websocket.http.response.body", None),
    ]


def test_the_loop_runs_while_a_blocking_limiter_decides(sandbox):
    loop_ran, seen = threading.Event(), []
    limiter = sandbox.limiter(on_event=lambda _: seen.append(loop_ran.wait(20)))

    async def app(scope, receive, send):
        pass

    async def main():
        asyncio.get_running_loop().call_soon(loop_ran.set)
        await drive(asgi.RateLimitMiddleware(app, limiter, **DEFAULTS), {"type": "http"}, [])

    asyncio.run(main())
    assert seen == [True]


def test_headers_list_each_limit_that_can_refuse_at_its_tightest_level(sandbox):
    admin = sandbox.admin()
    limits = [
        Limit.per_minute("rpm", 60),
        Limit.quota("tokens", 1000, reset="day"),
        Limit.per_minute("watched", 5, soft=True),
    ]
    admin.set_limits(limits, resource="api")
    admin.set_limits([Limit.per_minute("rpm", 6)], entity_id="org")
    admin.create_entity("org")
    admin.create_entity("key", parent_id="org", cascade=True)
    lease = sandbox.limiter().acquire("key", "api", {"rpm": 1, "tokens": 10, "watched": 1})
    lease.settle({"tokens": 5000})
    assert lease.headers() == {
        "RateLimit-Policy": '"rpm";q=6;w=60, "tokens";q=1000',
        "RateLimit": '"rpm";a=5;w=10, "tokens";a=0;w=86400',
    }


def test_credits_a_zero_limit_and_a_private_one_each_have_their_answer(serve, sandbox):
    admin = sandbox.admin()
    admin.set_limits([Limit.credits("usd", measures="rpm")], PEER)
    admin.set_limits([Limit.per_minute("rpm", 0)], "192.0.2.2")
    admin.set_limits([Limit.per_hour("secret", 1, measures="rpm", private=True)], "192.0.2.3")
    get = serve(legacy_headers=True)
    assert_problem(get(), 402)
    assert_problem(get(peer="192.0.2.2"), 403)
    responses = [get(peer="192.0.2.3") for _ in range(2)]
    assert_problem(responses[1], 429)
    assert responses[1].headers["Retry-After"] == "3600"
    assert not any("secret" in f"{each.headers} {each.text}" for each in responses)
