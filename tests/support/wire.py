"""An HTTP server on loopback in front of an emulator, which records calls and injects faults."""

import json
import socket
import ssl
import sys
import threading
import time
import zlib
from dataclasses import dataclass
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.support import referee

WRITES = {"UpdateItem", "PutItem", "DeleteItem", "TransactWriteItems"}
DROP = object()  # close the connection without a reply

_moto_lock = threading.Lock()  # moto's own dispatch is not atomic


@referee.watched
def moto_handle(target, body):
    from moto.core.request import Request
    from moto.dynamodb.responses import DynamoHandler
    from moto.dynamodbstreams.responses import DynamoDBStreamsHandler

    streams = target.startswith("DynamoDBStreams")
    url = f"https://{'streams.' if streams else ''}dynamodb.us-east-1.amazonaws.com/"
    headers = {"X-Amz-Target": target, "Content-Type": "application/x-amz-json-1.0"}
    request = Request.from_primitives("POST", url, headers, body)
    with _moto_lock:
        handler = DynamoDBStreamsHandler if streams else DynamoHandler
        status, _, reply = handler.dispatch(request, url, request.headers)
    return status, reply.encode() if isinstance(reply, str) else reply


def error(code, status=400, **fields):
    body = {"__type": f"com.amazonaws.dynamodb.v20120810#{code}", "message": "injected", **fields}
    return status, json.dumps(body).encode()


def throttle(reason="TableWriteKeyRangeThroughputExceeded", code="ThrottlingException"):
    field = "throttlingReasons" if code == "ThrottlingException" else "ThrottlingReasons"
    return error(code, **{field: [{"reason": reason, "resource": "table"}]})


def response(status, body, checksum=None, date_seconds=None):
    checksum = zlib.crc32(body) if checksum is None else checksum
    head = f"HTTP/1.1 {status} -\r\nContent-Length: {len(body)}\r\nx-amz-crc32: {checksum}\r\n"
    if date_seconds is not None:
        head += f"Date: {formatdate(date_seconds, usegmt=True)}\r\n"
    return f"{head}\r\n".encode() + body


@dataclass
class Raw:
    """An answer given as the bytes to send."""

    parts: list
    closes: bool = False


@dataclass
class Call:
    operation: str
    params: dict
    forward: object  # applies it, and returns the emulator's (status, body)
    headers: object
    client_port: int  # tells connections apart

    @property
    def key(self):
        item = self.params.get("Key") or self.params.get("Item") or {}
        return item.get("PK", {}).get("S", "")

    @property
    def is_write(self):
        return self.operation in WRITES

    @property
    def read_units(self):
        if self.operation == "GetItem":
            return 1 if self.params.get("ConsistentRead") else 0.5
        requests = self.params.get("RequestItems", {}).values()
        return sum(len(r["Keys"]) * (1 if r.get("ConsistentRead") else 0.5) for r in requests)


class Wire:
    def __init__(self, backend, tls=None):
        self.calls = []
        self.clock = time.time  # for the Date header
        self.closed_ports = set()
        self.released = threading.Event()  # ends every hang
        self._rules = []
        self._lock = threading.Lock()
        wire = self

        class Handler(BaseHTTPRequestHandler):
            protocol_version = "HTTP/1.1"
            disable_nagle_algorithm = True

            def do_POST(self):
                target = self.headers["X-Amz-Target"]
                body = self.rfile.read(int(self.headers["Content-Length"]))
                operation, forward = target.split(".")[1], lambda: backend(target, body)
                origin = self.headers, self.client_address[1]
                reply = wire._answer(Call(operation, json.loads(body), forward, *origin))
                if isinstance(reply, Raw):
                    for part in reply.parts:
                        self.wfile.write(part)
                        wire.released.wait(0.005)  # so that each is read by itself
                elif reply is not DROP:
                    self.wfile.write(response(*reply, date_seconds=wire.clock()))
                self.close_connection = reply is DROP or (isinstance(reply, Raw) and reply.closes)

            def setup(self):
                if tls:
                    self.request = tls.wrap_socket(self.request, server_side=True)
                super().setup()

            def finish(self):
                super().finish()
                self.request.close()
                wire.closed_ports.add(self.client_address[1])

            def log_message(self, *args):
                pass

        class Server(ThreadingHTTPServer):
            request_queue_size = socket.SOMAXCONN

            def handle_error(self, request, address):
                if not isinstance(sys.exception(), ConnectionError | ssl.SSLError):
                    super().handle_error(request, address)

        self._server = Server(("127.0.0.1", 0), Handler)
        self.port = self._server.server_port
        self.url = f"https://localhost:{self.port}" if tls else f"http://127.0.0.1:{self.port}"
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    def on(self, matches, answer, times=1):
        """Answer the next `times` calls that match (None: all) with a reply, or `answer(call)`."""
        if isinstance(matches, str):
            operation, matches = matches, lambda call: call.operation == operation
        self._rules.append([matches, answer, times])

    def hang(self, call):
        self.released.wait(30)
        return DROP

    def heal(self):
        self._rules.clear()

    def take_calls(self):
        calls, self.calls = self.calls, []
        return calls

    def close(self):
        self.released.set()
        self._server.shutdown()
        self._server.server_close()
        referee.assert_no_breach()  # for the programs that run outside pytest

    def _answer(self, call):
        referee.watch_request(call.operation, call.params)  # even if it is never forwarded
        with self._lock:
            self.calls.append(call)
            rule = next((r for r in self._rules if r[2] != 0 and r[0](call)), None)
            if rule and rule[2]:
                rule[2] -= 1
        if rule is None:
            return call.forward()
        return rule[1](call) if callable(rule[1]) else rule[1]


def lose_reply(call):
    call.forward()
    return DROP


def before(action):
    """An answer that lets `action` in first."""

    def answer(call):
        action()
        return call.forward()

    return answer
