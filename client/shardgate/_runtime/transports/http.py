"""Keep-alive connections to one URL. The standard library's client opens them."""

import http.client
import ssl
import time
from collections import deque
from functools import lru_cache
from typing import Final, NamedTuple
from urllib.parse import urlsplit

from botocore.httpsession import ProxyConfiguration, get_cert_path
from urllib3.util import wait_for_read

from shardgate_core.replies import Outcome, Reply, http_reply

from ..process import ProcessId, process_id
from ..workers import TOO_LATE
from .exchange import exchange, header_lines

# Load balancers and NAT gateways forget a connection without a word, some after a minute.
_LONGEST_IDLE_SECONDS: Final = 50.0


class Unsupported(Exception):
    """Only the SDK can reach this URL."""


class _Idle(NamedTuple):
    connection: http.client.HTTPConnection
    since: float  # by the wall clock, as the monotonic one may stand still in a frozen Lambda


class ConnectionPool:
    """Any number of threads may post at once. Each takes the connection that was used last."""

    def __init__(
        self, url: str, ca_bundle: str | None, proxy_urls: dict[str, str], timeout_seconds: float
    ) -> None:
        self.url = url
        self._idle: deque[_Idle] = deque()
        self._parts = urlsplit(url)
        self._timeout_seconds = timeout_seconds
        proxies = ProxyConfiguration(proxy_urls)
        proxy_url = proxies.proxy_url_for(url)
        self._proxy = urlsplit(proxy_url) if proxy_url else None
        self._proxy_headers = proxies.proxy_headers_for(proxy_url) if proxy_url else {}
        if self._parts.query or (self._proxy and self._proxy.scheme != "http"):
            raise Unsupported
        self._tls = None
        if self._parts.scheme == "https":
            self._tls = _tls_context(get_cert_path(ca_bundle or True), process_id())
        # A proxy tunnels TLS, and forwards anything else.
        is_forwarded = self._proxy and not self._tls
        target = url if is_forwarded else self._parts.path or "/"
        headers = {"User-Agent": "shardgate", "Accept-Encoding": "identity"}
        headers |= self._proxy_headers if is_forwarded else {}
        self._request_start = f"POST {target} HTTP/1.1\r\n{header_lines(headers)}"

    def post(self, body: bytes, headers: str, deadline: float) -> Reply:
        """`headers` are whole lines."""
        try:
            connection = self._take_idle() or self._connect()
        except (OSError, http.client.HTTPException) as error:
            return self._failure(Outcome.UNREACHABLE, error)
        if time.monotonic() >= deadline:  # the flow has moved on
            self._idle.append(_Idle(connection, time.time()))
            return TOO_LATE
        head = f"{self._request_start}{headers}Content-Length: {len(body)}\r\n\r\n"
        try:
            response = exchange(connection.sock, head.encode() + body)
        except (OSError, http.client.HTTPException) as error:
            connection.close()
            self.close()  # whatever killed this connection has probably killed the idle ones too
            return self._failure(Outcome.UNKNOWN, error)
        if response.is_last:
            connection.close()
        else:
            self._idle.append(_Idle(connection, time.time()))
        return http_reply(response.status, response.content, response.checksum)

    def close(self) -> None:
        while idle := self._pop_idle():
            idle.connection.close()

    def __del__(self) -> None:
        self.close()

    def _pop_idle(self) -> _Idle | None:
        try:
            return self._idle.pop()
        except IndexError:
            return None

    def _take_idle(self) -> http.client.HTTPConnection | None:
        while idle := self._pop_idle():
            is_recent = abs(time.time() - idle.since) < _LONGEST_IDLE_SECONDS
            # An idle connection has nothing to read, unless the server has closed it.
            if is_recent and not wait_for_read(idle.connection.sock, timeout=0):
                return idle.connection
            idle.connection.close()
        return None

    def _connect(self) -> http.client.HTTPConnection:
        host, port = self._parts.hostname or "", self._parts.port or (443 if self._tls else 80)
        via = (self._proxy.hostname or "", self._proxy.port or 80) if self._proxy else (host, port)
        connection: http.client.HTTPConnection
        if self._tls:
            connection = http.client.HTTPSConnection(
                *via, timeout=self._timeout_seconds, context=self._tls
            )
            if self._proxy:
                connection.set_tunnel(host, port, self._proxy_headers)
        else:
            connection = http.client.HTTPConnection(*via, timeout=self._timeout_seconds)
        try:
            connection.connect()
        except BaseException:
            connection.close()
            raise
        return connection

    def _failure(self, outcome: Outcome, error: Exception) -> Reply:
        route = f" through the proxy {self._proxy.hostname}" if self._proxy else ""
        return Reply(outcome, {}, f"{self.url}{route}: {type(error).__name__}: {error}")


@lru_cache(maxsize=8)
def _tls_context(ca_bundle: str, process: ProcessId) -> ssl.SSLContext:
    """Loading a bundle takes some 50 ms. A child loads its own, as gevent may patch `ssl` there."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.load_verify_locations(ca_bundle)
    return context
