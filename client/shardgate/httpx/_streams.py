"""Response bodies that pass through as they come, and tell of their end."""

import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from typing import Any, Final

from ._library import library_of

logger = logging.getLogger("shardgate")

LARGEST_COPY_BYTES: Final = 64 * 2**20


class ResponseCopy:
    """Keeps what passes, since the caller's own response gives its body only once."""

    def __init__(self, request: Any, response: Any, *, is_wanted: bool) -> None:
        self._request = request
        self._response = response if is_wanted else None
        self._was_read = response.is_closed
        self._raw = bytearray()

    def add(self, chunk: bytes) -> None:
        if self._response is None:
            return
        self._raw += chunk
        if len(self._raw) > LARGEST_COPY_BYTES:
            logger.warning("a response of over %d bytes keeps its estimate", LARGEST_COPY_BYTES)
            self._response, self._raw = None, bytearray()

    def take(self) -> Any:
        """A response with the body so far, decoded. None after the first time, or if unwanted."""
        response, raw = self._response, bytes(self._raw)
        self._response, self._raw = None, bytearray()
        if response is None:
            return None
        if self._was_read:
            response.request = self._request
            return response
        return library_of(self._request).Response(
            response.status_code, headers=response.headers, content=raw, request=self._request
        )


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
        except Exception:
            await self._on_close()
            raise

    async def aclose(self) -> None:
        try:
            await self._stream.aclose()
        finally:
            await self._on_close()
