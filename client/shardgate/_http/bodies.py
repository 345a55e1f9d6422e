"""A response body that says when it is over."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from typing import Any


class EndingBody:
    """Calls `on_end` once: after the last byte, or when the server gives up."""

    def __init__(self, chunks: Iterable[Any], on_end: Callable[[], None]) -> None:
        self._chunks = chunks
        ending = ExitStack()
        ending.callback(on_end)
        ending.callback(getattr(chunks, "close", lambda: None))
        self.close = ending.close

    def __iter__(self) -> Iterator[Any]:
        try:
            for chunk in self._chunks:  # noqa: UP028 (`yield from` would close it a second time)
                yield chunk
        finally:
            self.close()
