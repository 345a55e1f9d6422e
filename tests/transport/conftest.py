"""Servers of our own on loopback, and a network in which no other name resolves."""

import socket
import socketserver
import ssl
import threading
import types

import pytest
import trustme

from shardgate import Limit
from shardgate._local import in_process
from tests.support.wire import Wire


@pytest.fixture(autouse=True)
def lookups(monkeypatch):
    """Every name that was looked up. Only loopback resolves, so that no call leaves the machine."""
    names, resolve = [], socket.getaddrinfo

    def getaddrinfo(host, *arguments, **options):
        if host not in ("127.0.0.1", "localhost"):
            names.append(host)
            raise socket.gaierror(socket.EAI_NONAME, "blocked by the test")
        return resolve("127.0.0.1", *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)
    for name in "HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY", "ALL_PROXY", "REQUESTS_CA_BUNDLE":
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.lower(), raising=False)
    return names


@pytest.fixture
def w(single):
    single.items()  # so that its own client is made before a test changes the environment
    single.admin.set_limits([Limit.per_day("n", 1000)])
    return single


@pytest.fixture(params=["auto", "sdk"])
def transport(request):
    return request.param


@pytest.fixture
def tls(w, tmp_path, monkeypatch):
    """The same table behind TLS, whose certificate is for localhost and for AWS's names."""
    authority, bundle = trustme.CA(), tmp_path / "bundle.pem"
    authority.cert_pem.write_to_path(bundle)
    monkeypatch.setenv("AWS_CA_BUNDLE", str(bundle))
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    names = "*.us-east-1.amazonaws.com", "*.ddb.us-east-1.amazonaws.com", "*.us-east-1.api.aws"
    authority.issue_cert("localhost", *names).configure_cert(context)
    wire = Wire(in_process.handle, tls=context)
    yield wire
    wire.close()


@pytest.fixture
def proxy():
    """Sends everything to `proxy.upstream_port` on loopback, whatever host it is asked for."""
    state = types.SimpleNamespace(requests=[], upstream_port=None, refusal=None)

    def pump(read, sink):
        try:
            while data := read(65_536):
                sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)
        except OSError:
            pass

    class Handler(socketserver.StreamRequestHandler):
        def handle(self):
            head = b"".join(iter(self.rfile.readline, b"\r\n"))
            state.requests.append(head.decode())
            if state.refusal:
                self.wfile.write(state.refusal)
                return
            with socket.create_connection(("127.0.0.1", state.upstream_port)) as upstream:
                if head.startswith(b"CONNECT"):
                    self.wfile.write(b"HTTP/1.1 200 Connection established\r\n\r\n")
                else:
                    upstream.sendall(head + b"\r\n")
                back = threading.Thread(target=pump, args=(upstream.recv, self.request))
                back.daemon = True
                back.start()
                pump(self.rfile.read1, upstream)

    server = socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler)
    server.daemon_threads = True
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    state.address = f"127.0.0.1:{server.server_address[1]}"
    yield state
    server.shutdown()
    server.server_close()
