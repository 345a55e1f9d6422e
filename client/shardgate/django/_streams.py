"""Holding a request's slots until its stream has been sent or closed."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from typing import Any

from .._http.charged import Charged
from . import _freeing


def ends_with_its_stream(charged: Charged, request: Any, response: Any) -> bool:
    """If the response has a stream and the request has slots, leaves it to the stream to end."""
    if not (charged.lease.has_slots and getattr(response, "streaming", False)):
        return False
    # Django reads the whole of a stream of the other kind before it sends any.
    is_sent_as_read = response.is_async == hasattr(request, "scope")
    kind = _AsyncBody if response.is_async else _BlockingBody
    response.streaming_content = kind(response.streaming_content, charged, is_sent_as_read)
    return True


def end_if_this_task_fails(charged: Charged) -> None:
    """After a hang-up in an outer middleware, or a server's error, Django closes no stream."""

    def on_done(task: asyncio.Task[Any]) -> None:
        if task.cancelled() or task.exception():
            _freeing.end_after_blocking_code(charged)

    if task := asyncio.current_task():
        task.add_done_callback(on_done)


class _Body:
    def __init__(self, chunks: Any, charged: Charged, is_sent_as_read: bool) -> None:
        self._chunks = chunks
        self._charged = charged
        self._is_sent_as_read = is_sent_as_read

    def close(self) -> None:
        _freeing.end(self._charged)


class _BlockingBody(_Body):
    def __iter__(self) -> Iterator[bytes]:
        is_over = True
        try:
            yield from self._chunks
            is_over = self._is_sent_as_read
        finally:
            if is_over:
                self.close()


class _AsyncBody(_Body):
    async def __aiter__(self) -> AsyncIterator[bytes]:
        is_over = True
        try:
            async for chunk in self._chunks:
                yield chunk
            is_over = self._is_sent_as_read
        finally:
            if is_over:
                await self._charged.end_async()
