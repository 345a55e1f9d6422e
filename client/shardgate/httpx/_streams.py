"""Response bodies that pass through as they come, and tell of their end."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import suppress
from io import BytesIO
from typing import Any, Final

from ._library import library_of

logger = logging.getLogger("shardgate")

LARGEST_COPY_BYTES: Final = 64 * 2**20


class ResponseCopy:
    """Keeps what passes, since the caller's own response gives its body only once."""

    def __init__(self, request: Any, response: Any, *, is_wanted: bool) -> None:
        self._request = request
        self._response = response
        self._was_read = response.is_closed
        self._raw = BytesIO() if is_wanted else None  # None once there is nothing to hand over

    def add(self, chunk: bytes) -> None:
        if self._raw is None:
            return
        self._raw.write(chunk)
        if self._raw.tell() > LARGEST_COPY_BYTES:
            logger.warning("a response of over %d bytes keeps its estimate", LARGEST_COPY_BYTES)
            self._raw = None

    def take(self) -> Any:
        """A response with the body so far, decoded. None after the first time, or if unwanted."""
        response, raw, self._raw = self._response, self._raw, None
        if raw is None:
            return None
        if self._was_read:
            response.request = self._request
            return response
        library, headers = library_of(self._request), response.headers.copy()
        body = _decoded(library, raw.getvalue(), headers.pop("content-encoding", ""))
        return library.Response(
            response.status_code, headers=headers, content=body, request=self._request
        )


def _decoded(library: Any, raw: bytes, encoding: str) -> bytes:
    """As much as can be: an SDK closes a stream at its last event, before gzip's trailer."""
    if not encoding:
        return raw
    packed = library.Response(200, headers={"content-encoding": encoding}, content=iter([raw]))
    body = BytesIO()
    with suppress(library.DecodingError):
        body.writelines(packed.iter_bytes())
    return body.getvalue()


class WatchedStream:
    def __init__(self, stream: Any, copy: ResponseCopy, on_close: Callable[[], None]) -> None:
        self._stream = stream
        self._copy = copy
        self._on_close = on_close

    def __iter__(self) -> Iterator[bytes]:
        try:
            for chunk in self._stream:
                self._copy.add(chunk)
                yield chunk
        except Exception:  # after which httpx leaves the response open
            self._on_close()
            raise

    def close(self) -> None:
        try:
            self._stream.close()
        finally:
            self._on_close()


class AsyncWatchedStream:
    def __init__(
        self, stream: Any, copy: ResponseCopy, on_close: Callable[[], Awaitable[None]]
    ) -> None:
        self._stream = stream
        self._copy = copy
        self._on_close = on_close

    async def __aiter__(self) -> AsyncIterator[bytes]:
        try:
            async for chunk in self._stream:
                self._copy.add(chunk)
                yield chunk
        except (Exception, asyncio.CancelledError):
            await self._on_close()
            raise

    async def aclose(self) -> None:
        try:
            await self._stream.aclose()
        finally:
            await self._on_close()
