"""One request and its response, on an open connection.

`http.client` would spend more CPU on the headers than all the rest of a call takes. So the one
shape of response that DynamoDB gives is read here, and any other is left to it.
"""

import http.client
import io
import re
import socket
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any, Final, NamedTuple, cast

from shardgate_core.replies import CHECKSUM_HEADER

_READ_BYTES: Final = 65_536
_STATUS = re.compile(rb"http/1\.1 ([245]\d\d) ")
_LENGTH = re.compile(rb"\r\ncontent-length: *(\d{1,9})\r\n")
_CHECKSUM = re.compile(rb"\r\n%s: *([^\r]*)\r\n" % CHECKSUM_HEADER.encode())


class Response(NamedTuple):
    status: int
    content: bytes
    checksum: str | None
    is_last: bool  # on its connection


def header_lines(headers: Mapping[str, str]) -> str:
    """White space is folded, as it is for a signature, so that no value can end its line."""
    return "".join(f"{name}: {' '.join(value.split())}\r\n" for name, value in headers.items())


def exchange(sock: socket.socket, request: bytes) -> Response:
    """Raises `OSError` or `HTTPException`, after which the connection is of no more use."""
    sock.sendall(request)
    received = sock.recv(_READ_BYTES)
    head, separator, content = received.partition(b"\r\n\r\n")
    head = head.lower() + b"\r\n"
    status, length = _STATUS.match(head), _LENGTH.search(head)
    if not (separator and status and length) or b"close" in head or b"transfer-encoding" in head:
        return _read_unusual(sock, received)
    parts, missing = [content], int(length[1]) - len(content)
    while missing > 0:
        parts.append(sock.recv(min(missing, _READ_BYTES)))
        if not parts[-1]:
            raise http.client.IncompleteRead(b"", missing)
        missing -= len(parts[-1])
    checksum = _CHECKSUM.search(head)
    # With more than it announced, the next response could not be told from the excess.
    return Response(
        int(status[1]), b"".join(parts), checksum[1].decode() if checksum else None, missing < 0
    )


def _read_unusual(sock: socket.socket, received: bytes) -> Response:
    source = SimpleNamespace(makefile=lambda mode: io.BufferedReader(_Resumed(sock, received)))
    with http.client.HTTPResponse(cast(socket.socket, source), method="POST") as response:
        response.begin()
        checksum = response.headers[CHECKSUM_HEADER]
        return Response(response.status, response.read(), checksum, response.will_close)


class _Resumed(io.RawIOBase):
    """What has been received so far, and then the rest of the socket."""

    def __init__(self, sock: socket.socket, received: bytes) -> None:
        self._sock = sock
        self._received = io.BytesIO(received)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        return self._received.readinto(buffer) or self._sock.recv_into(buffer)
