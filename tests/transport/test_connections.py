"""What comes back over a connection, and what becomes of the connection."""

import socket
import ssl
import time
import zlib

import pytest

from shardgate import ConfigurationError, RateLimiter, RateLimiterUnavailable
from shardgate._runtime.transports import http
from shardgate_core.replies import http_reply
from tests.support.wire import Raw, error, response, throttle
from tests.support.world import in_threads, wait_until

ONE = {"n": 1}


def chunked(status, body):
    head = f"HTTP/1.1 {status} -\r\nTransfer-Encoding: chunked\r\nX-Amz-Crc32: {zlib.crc32(body)}"
    chunks = [b"%x\r\n%s\r\n" % (len(part), part) for part in (body[:50], body[50:], b"")]
    return Raw([head.encode() + b"\r\n\r\n", *chunks])


def in_pieces(size):
    def split(status, body):
        whole = response(status, body)
        return Raw([whole[:size], whole[size:-9], whole[-9:]])

    return split


SHAPES = {
    "chunked": chunked,
    "split in the head": in_pieces(30),
    "split in the body": in_pieces(200),
    "after a 100": lambda *reply: Raw([b"HTTP/1.1 100 Continue\r\n\r\n", response(*reply)]),
    "ended by closing": lambda _, body: Raw([b"HTTP/1.0 200 OK\r\n\r\n", body], closes=True),
    "the last": lambda *reply: Raw(
        [response(*reply).replace(b"\r\n", b"\r\nConnection: Close\r\n", 1)], closes=True
    ),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_any_shape_of_response_is_read(w, shape):
    w.limiter.acquire("e", "r", ONE)
    w.wire.take_calls()
    w.wire.on("UpdateItem", lambda call: SHAPES[shape](*call.forward()), times=2)
    assert w.admitted(3, ONE) == len(w.wire.calls) == 3
    is_reused = len({call.client_port for call in w.wire.calls}) == 1
    assert is_reused == (shape not in ("ended by closing", "the last"))


def test_a_large_response_is_read_whole(w):
    w.wire.on("BatchGetItem", lambda call: (200, call.forward()[1] + b" " * 1_000_000))
    w.limiter.acquire("e", "r", ONE)
    assert [call.operation for call in w.wire.calls].count("BatchGetItem") == 1


def falsified(call):
    """The balance is changed on the way, under the checksum of the true reply."""
    status, body = call.forward()
    forged = body.replace(b'"998000"', b'"111000"')
    assert forged != body
    return Raw([response(status, forged, zlib.crc32(body))])


DAMAGE = {
    "a wrong checksum": falsified,
    "a checksum that is no number": lambda call: Raw([response(*call.forward(), "x")]),
    "cut short": lambda call: Raw([response(*call.forward())[:-5]], closes=True),
    "not HTTP": lambda call: call.forward() and Raw([b"SSH-2.0\r\n"], closes=True),
    "not an object": lambda call: call.forward() and (200, b"[]"),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_reply_is_an_unknown_outcome(w, transport, damage):
    limiter = w.new_limiter(transport=transport)
    limiter.acquire("e", "r", ONE)
    w.wire.on("UpdateItem", DAMAGE[damage])
    assert limiter.acquire("e", "r", ONE).limits["n"].available == 998
    assert w.balance("n") == 998


def test_bytes_beyond_a_response_are_not_taken_for_the_next(w):
    w.limiter.acquire("e", "r", ONE)
    w.wire.on("UpdateItem", lambda call: Raw([response(*call.forward()) + response(200, b"{}")]))
    assert w.admitted(3, ONE) == 3
    assert w.balance("n") == 996


@pytest.mark.parametrize("code", ["ThrottlingException", "ProvisionedThroughputExceededException"])
def test_a_throttle_s_reason_is_read(w, transport, code):
    limiter = w.new_limiter(transport=transport, wcu_per_second=40)
    w.admitted(10, ONE, limiter=limiter)  # so that the throttle is its own doing
    w.wire.on("UpdateItem", throttle(code=code))
    limiter.acquire("e", "r", ONE)
    assert w.admin.status("e", "r").shard_count == 2


@pytest.mark.parametrize("secure", [False, True], ids=["plain", "TLS"])
def test_a_connection_that_the_server_closed_while_idle_is_not_used(w, tls, secure):
    wire, events = tls if secure else w.wire, []
    limiter = w.new_limiter(endpoint_url=wire.url, on_event=events.append)
    limiter.acquire("e", "r", ONE)
    wire.on("UpdateItem", lambda call: Raw([response(*call.forward())], closes=True))
    limiter.acquire("e", "r", ONE)
    wait_until(lambda: wire.calls[-1].client_port in wire.closed_ports)
    limiter.acquire("e", "r", ONE)
    assert events[-1].calls == 1


def test_a_connection_that_has_long_been_idle_is_not_trusted(w, monkeypatch):
    w.limiter.acquire("e", "r", ONE)
    used = {call.client_port for call in w.wire.take_calls()}
    now = time.time()
    monkeypatch.setattr(http.time, "time", lambda: now + 60)
    w.limiter.acquire("e", "r", ONE)
    assert w.wire.calls[0].client_port not in used


def test_close_drops_the_connections(w, transport):
    w.wire.take_calls()
    with w.new_limiter(transport=transport) as limiter:
        in_threads(lambda number: limiter.acquire(f"e{number}", "r", ONE), range(4))
    wait_until(lambda: {call.client_port for call in w.wire.calls} <= w.wire.closed_ports, 10)


def test_a_name_look_up_that_hangs_is_bounded(w, monkeypatch):
    limiter = w.new_limiter(timeout=0.2)
    with monkeypatch.context() as patch, pytest.raises(RateLimiterUnavailable):
        patch.setattr(socket, "getaddrinfo", lambda *_, **__: w.wire.released.wait(60) and [])
        limiter.acquire("e", "r", ONE)


def test_the_ca_bundle_is_loaded_once(w, tls, monkeypatch):
    loads, load = [], ssl.SSLContext.load_verify_locations
    monkeypatch.setattr(
        ssl.SSLContext, "load_verify_locations", lambda *a, **k: loads.append(a) or load(*a, **k)
    )
    limiter = w.new_limiter(endpoint_url=tls.url)
    limiter.acquire("e", "r", ONE)
    tls.on("PutItem", lambda call: wait_until(lambda: len(tls.calls) > 96) or call.forward(), None)
    in_threads(lambda number: limiter.acquire(f"e{number}", "r", ONE), range(32))
    assert len({call.client_port for call in tls.calls}) >= 31
    assert len(loads) == 1


@pytest.mark.parametrize("fault", ["another authority", "another host"])
def test_a_certificate_that_does_not_verify_is_sent_nothing(w, tls, monkeypatch, transport, fault):
    url = tls.url.replace("localhost", "127.0.0.1") if fault == "another host" else tls.url
    if fault == "another authority":
        monkeypatch.delenv("AWS_CA_BUNDLE")
    limiter = w.new_limiter(endpoint_url=url, transport=transport, timeout=1)

    def says_why():
        with pytest.raises(RateLimiterUnavailable) as caught:
            limiter.peek("e", "r")
        return "certificate" in str(caught.value).lower() or "hostname" in str(caught.value)

    wait_until(says_why)
    assert tls.calls == []


def test_a_ca_bundle_that_cannot_be_read_is_named(w, tls, monkeypatch, tmp_path):
    monkeypatch.setenv("AWS_CA_BUNDLE", str(tmp_path / "missing.pem"))
    limiter = w.new_limiter(endpoint_url=tls.url, on_unavailable="allow")
    with pytest.raises(ConfigurationError, match=r"CA bundle .*missing\.pem"):
        limiter.acquire("e", "r", ONE)


def test_create_table_waits_out_a_table_that_is_not_yet_visible(shardgate_sandbox, monkeypatch):
    box, perform = shardgate_sandbox, shardgate_sandbox._perform
    answers, operations = [http_reply(*error("ResourceNotFoundException"))] * 2, []

    def lagging(call):
        operations.append(call.operation)
        return answers.pop() if call.operation == "DescribeTable" and answers else perform(call)

    monkeypatch.setattr(box, "_perform", lagging)
    box.admin().create_table()
    assert operations[1:] == [*["DescribeTable"] * 3, "DescribeTimeToLive", "UpdateTimeToLive"]


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"transport": "fast"}, ValueError, "transport must be 'auto' or 'sdk'"),
        ({"session": "default"}, TypeError, "session must be a boto3.Session"),
    ],
)
def test_a_wrong_option_is_named(options, kind, message):
    with pytest.raises(kind, match=message):
        RateLimiter("table", **options)
