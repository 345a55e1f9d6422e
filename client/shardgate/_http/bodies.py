"""The start and the end of a blocking response's body."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from itertools import chain, islice
from typing import Any


class EndingBody:
    """Calls `on_end` once: after the last byte, or when the server gives up."""

    def __init__(self, chunks: Iterable[Any], on_end: Callable[[], None]) -> None:
        self._chunks = chunks
        ending = ExitStack()
        ending.callback(on_end)
        ending.callback(_close, chunks)
        self.close = ending.close

    def __iter__(self) -> Iterator[Any]:
        try:
            for chunk in self._chunks:  # noqa: UP028 (`yield from` would close it a second time)
                yield chunk
        finally:
            self.close()


def started(body: Iterable[bytes]) -> Iterable[bytes]:
    """The same body, run as far as its first chunk. Until then a generator has done nothing."""
    try:
        chunks = iter(body)
        first = list(islice(chunks, 1))
    except BaseException:
        _close(body)
        raise
    return EndingBody(chain(first, chunks), lambda: _close(body))


def _close(body: Iterable[Any]) -> None:
    if hasattr(body, "close"):
        body.close()
