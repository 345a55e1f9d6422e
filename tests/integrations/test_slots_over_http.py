"""A slot is held until the last byte, and freed however the request ends."""

import asyncio
import socket
import threading
from contextlib import suppress

import httpx
import pytest
from fastapi import BackgroundTasks, Depends, FastAPI
from fastapi.responses import StreamingResponse
from flask import Flask

from shardgate import AsyncRateLimiter, Limit, RateLimiter, asgi, wsgi
from shardgate.fastapi import RateLimit
from shardgate.flask import rate_limit
from tests.support.servers import running
from tests.support.world import wait_until

OPTIONS = {"resource": "r", "consume": {"streams": 1}, "key": lambda request: "e"}


@pytest.fixture
def w(single):
    single.admin.set_limits([Limit.concurrent("streams", 1)])
    return single


def is_free(w):
    return w.balance("streams") == 1


@pytest.fixture(params=["middleware", "blocking middleware", "dependency"])
def served(request, w):
    kind = RateLimiter if request.param == "blocking middleware" else AsyncRateLimiter
    limiter, may_end = kind(w.table, **w.options()), threading.Event()
    if request.param == "dependency":
        app = FastAPI(dependencies=[Depends(RateLimit(limiter, **OPTIONS))])
    else:
        app = FastAPI()
        app.add_middleware(asgi.RateLimitMiddleware, limiter=limiter, **OPTIONS)

    @app.get("/stream")
    async def stream(fails: bool = False):
        async def chunks():
            yield "first"
            while not may_end.is_set():
                await asyncio.sleep(0.005)
            if fails:
                raise TimeoutError("upstream")
            yield "last"

        return StreamingResponse(chunks())

    @app.get("/early")
    async def early():
        raise ValueError

    @app.get("/slow")
    async def slow():
        await asyncio.to_thread(may_end.wait, 30)

    @app.get("/background")
    async def background(tasks: BackgroundTasks):
        tasks.add_task(may_end.wait, 30)

    with running(app) as client:
        client.may_end, client.kind = may_end, request.param
        yield client
        may_end.set()


@pytest.mark.parametrize("ending", ["last byte", "hang-up", "upstream timeout"])
def test_a_stream_holds_its_slot_until_it_ends(served, w, ending):
    with served.stream("GET", "/stream", params={"fails": ending != "last byte"}) as response:
        chunks = response.iter_text()
        assert next(chunks) == "first"
        refused = served.get("/early")
        assert (refused.status_code, refused.headers["Retry-After"]) == (429, "1")
        if ending != "hang-up":
            served.may_end.set()
            with suppress(httpx.RemoteProtocolError):
                list(chunks)
    wait_until(lambda: is_free(w))


def test_an_early_error_frees_it_and_so_does_a_reply_that_work_follows(served, w):
    assert served.get("/early", headers={"Connection": "close"}).status_code == 500
    wait_until(lambda: is_free(w))
    if served.kind != "dependency":  # which FastAPI ends after its background tasks
        assert served.get("/background", headers={"Connection": "close"}).status_code == 200
        wait_until(lambda: is_free(w))


@pytest.mark.parametrize("served", ["middleware"], indirect=True)
def test_a_hang_up_frees_it_though_the_app_never_listens(served, w):
    with socket.create_connection(("127.0.0.1", served.base_url.port)) as client:
        client.sendall(b"GET /slow HTTP/1.1\r\nHost: x\r\n\r\n")
        wait_until(lambda: not is_free(w))
    wait_until(lambda: is_free(w), seconds=20)


def test_a_websocket_s_slot_is_freed_when_the_app_closes_it(w):
    seen = []

    async def app(scope, receive, send):
        seen.extend([await receive(), is_free(w)])
        await send({"type": "websocket.close"})
        seen.append(is_free(w))

    async def connect():
        return {"type": "websocket.connect"}

    middleware = asgi.RateLimitMiddleware(app, w.limiter, **OPTIONS)
    asyncio.run(middleware({"type": "websocket"}, connect, lambda message: asyncio.sleep(0)))
    assert seen == [{"type": "websocket.connect"}, False, True]


def test_a_request_cancelled_while_a_thread_acquires_frees_it(w):
    taking, cancelled = threading.Event(), threading.Event()
    w.wire.on("UpdateItem", lambda call: (taking.set(), cancelled.wait(30), call.forward())[-1])
    middleware = asgi.RateLimitMiddleware(None, w.limiter, **OPTIONS)

    async def cancel():
        task = asyncio.ensure_future(middleware({"type": "http"}, None, None))
        await asyncio.to_thread(taking.wait, 30)
        task.cancel()
        cancelled.set()
        await asyncio.to_thread(wait_until, lambda: w.items("SLOTS") and is_free(w))

    asyncio.run(cancel())


@pytest.mark.parametrize("kind", ["middleware", "decorator"])
def test_wsgi_frees_it_at_the_last_byte_on_close_and_on_an_error(w, kind):
    app, closed = Flask(__name__), []
    app.testing = True
    limit = rate_limit(w.limiter, **OPTIONS) if kind == "decorator" else lambda view: view
    if kind == "middleware":
        app.wsgi_app = wsgi.RateLimitMiddleware(app.wsgi_app, w.limiter, **OPTIONS)

    @app.get("/stream")
    @limit
    def stream():
        response = app.response_class(iter([b"first", b"last"]))
        response.call_on_close(lambda: closed.append(True))
        return response

    app.get("/early")(limit(lambda: 1 / 0))
    client = app.test_client()
    for end in (lambda response: response.data, lambda response: response.close()):
        response = client.get("/stream")
        assert not is_free(w)
        end(response)
        assert is_free(w)
    # Inside the app, only the server closes a response.
    assert len(closed) == {"middleware": 2, "decorator": 1}[kind]
    with pytest.raises(ZeroDivisionError):
        client.get("/early")
    assert is_free(w)
