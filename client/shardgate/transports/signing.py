"""Signature Version 4, for the one shape of request that DynamoDB takes."""

import hashlib
import hmac
import time
from functools import lru_cache
from typing import Final
from urllib.parse import quote, urlsplit

from botocore.utils import normalize_url_path

_CONTENT_TYPE: Final = "application/x-amz-json-1.0"
_ALGORITHM: Final = "AWS4-HMAC-SHA256"
_DEFAULT_PORTS: Final = {"http": 80, "https": 443}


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
        self._access_key = access_key
        self._signing_key = lru_cache(maxsize=1)(lambda day: _signing_key(secret_key, day, region))
        self._headers = {"Host": str(host), "Content-Type": _CONTENT_TYPE}
        self._token_line = ""
        self._signed_names = "content-type;host;x-amz-date;x-amz-target"
        if token:
            self._headers["X-Amz-Security-Token"] = token
            self._token_line = f"x-amz-security-token:{' '.join(token.split())}\n"
            self._signed_names = "content-type;host;x-amz-date;x-amz-security-token;x-amz-target"
        path = quote(normalize_url_path(parts.path), safe="/~")
        self._request_start = f"POST\n{path}\n\ncontent-type:{_CONTENT_TYPE}\nhost:{host}\n"

    def headers(self, operation: str, body: bytes, now: float) -> dict[str, str]:
        timestamp = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime(now))
        day, target = timestamp[:8], f"DynamoDB_20120810.{operation}"
        canonical_request = (
            f"{self._request_start}x-amz-date:{timestamp}\n{self._token_line}"
            f"x-amz-target:{target}\n\n{self._signed_names}\n{hashlib.sha256(body).hexdigest()}"
        )
        scope = f"{day}/{self._region}/dynamodb/aws4_request"
        digest = hashlib.sha256(canonical_request.encode()).hexdigest()
        text = f"{_ALGORITHM}\n{timestamp}\n{scope}\n{digest}"
        signature = self._signing_key(day).copy()
        signature.update(text.encode())
        return {
            **self._headers,
            "X-Amz-Date": timestamp,
            "X-Amz-Target": target,
            "Authorization": (
                f"{_ALGORITHM} Credential={self._access_key}/{scope}, "
                f"SignedHeaders={self._signed_names}, Signature={signature.hexdigest()}"
            ),
        }


def _signing_key(secret_key: str, day: str, region: str) -> hmac.HMAC:
    key = f"AWS4{secret_key}".encode()
    for part in (day, region, "dynamodb", "aws4_request"):
        key = hmac.digest(key, part.encode(), "sha256")
    return hmac.new(key, digestmod="sha256")
