"""Signature Version 4, for the one shape of request that DynamoDB takes."""

import hashlib
import hmac
import time
from typing import Final, NamedTuple
from urllib.parse import quote, urlsplit

from botocore.utils import normalize_url_path

from .exchange import header_lines

_CONTENT_TYPE: Final = "application/x-amz-json-1.0"
_ALGORITHM: Final = "AWS4-HMAC-SHA256"
_DEFAULT_PORTS: Final = {"http": 80, "https": 443}


class _Second(NamedTuple):
    """What all the requests of one second have in common."""

    epoch_seconds: int
    request_start: str  # of the canonical request
    signature_start: hmac.HMAC
    headers_start: str


class Signer:
    """For one endpoint and one set of credentials."""

    def __init__(
        self, url: str, region: str, access_key: str, secret_key: str, token: str | None
    ) -> None:
        parts = urlsplit(url)
        host = f"[{parts.hostname}]" if ":" in (parts.hostname or "") else parts.hostname
        if parts.port not in (None, _DEFAULT_PORTS.get(parts.scheme)):
            host = f"{host}:{parts.port}"
        self._region = region
        self._access_key = "".join(access_key.split())
        self._secret_key = secret_key
        # Each of these is signed in the order of its name.
        first = {"content-type": _CONTENT_TYPE, "host": str(host)}
        last = {"x-amz-security-token": token} if token else {}
        self._first_lines, self._last_lines = header_lines(first), header_lines(last)
        self._names = ";".join([*first, "x-amz-date", *last, "x-amz-target"])
        self._path = quote(normalize_url_path(parts.path), safe="/~")
        self._latest: _Second | None = None

    def sign(self, operation: str, body: bytes, now: float) -> str:
        """The request's header lines, its signature among them."""
        second = self._latest
        if second is None or second.epoch_seconds != int(now):
            second = self._latest = self._prepare(int(now))
        target = f"DynamoDB_20120810.{operation}"
        canonical_request = (
            f"{second.request_start}x-amz-target:{target}\n\n{self._names}\n"
            f"{hashlib.sha256(body).hexdigest()}"
        )
        signature = second.signature_start.copy()
        signature.update(hashlib.sha256(canonical_request.encode()).hexdigest().encode())
        return f"x-amz-target: {target}\r\n{second.headers_start}{signature.hexdigest()}\r\n"

    def _prepare(self, epoch_seconds: int) -> _Second:
        timestamp = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime(epoch_seconds))
        scope = timestamp[:8], self._region, "dynamodb", "aws4_request"
        key = f"AWS4{self._secret_key}".encode()
        for part in scope:
            key = hmac.digest(key, part.encode(), "sha256")
        lines = f"{self._first_lines}x-amz-date: {timestamp}\r\n{self._last_lines}"
        canonical_lines = "".join(line.replace(": ", ":", 1) + "\n" for line in lines.splitlines())
        return _Second(
            epoch_seconds,
            request_start=f"POST\n{self._path}\n\n{canonical_lines}",
            signature_start=hmac.new(
                key, f"{_ALGORITHM}\n{timestamp}\n{'/'.join(scope)}\n".encode(), "sha256"
            ),
            headers_start=(
                f"{lines}authorization: {_ALGORITHM} "
                f"Credential={self._access_key}/{'/'.join(scope)}, "
                f"SignedHeaders={self._names}, Signature="
            ),
        )
