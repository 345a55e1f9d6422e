"""shardgate's own threads, which must never wait for a limiter or run a log handler.

A finalizer can fire on any thread. If it calls a limiter from one of these, the answer might
depend on the very thread that would be waiting for it.
"""

import logging
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Final

from .process import ProcessId, process_id

logger = logging.getLogger("shardgate")

_MOST_HELD_RECORDS: Final = 1000
_HOLD_SECONDS: Final = 0.1

# A forked child gives the idents of its parent's threads to new ones, hence the process.
_own_threads: dict[int, ProcessId] = {}
_starting: dict[threading.Thread, ProcessId] = {}
_held_records: deque[logging.LogRecord] = deque(maxlen=_MOST_HELD_RECORDS)


class CannotStartThread(Exception):
    pass


def start_thread(name: str, work: Callable[[], object]) -> None:
    """A daemon, so that a call that hangs never holds up the interpreter's exit."""

    def run() -> None:
        ident = threading.get_ident()
        _own_threads[ident] = process_id()
        _starting.pop(thread, None)
        try:
            work()
        finally:
            _own_threads.pop(ident, None)

    if sys.is_finalizing():  # `start` would wait for ever
        raise CannotStartThread("the interpreter is shutting down")
    thread = threading.Thread(target=run, name=f"shardgate-{name}", daemon=True)
    already_handling = sys.exception()
    try:
        _starting[thread] = process_id()
        thread.start()
    except BaseException as error:
        _starting.pop(thread, None)
        if type(error) is not RuntimeError:
            raise
        if error.__context__ not in (None, already_handling):
            # An interrupt inside `start` upset a lock, whose complaint hides it.
            raise error.__context__ from None
        raise CannotStartThread(str(error)) from error


def on_own_thread() -> bool:
    ident = threading.get_ident()
    if ident in _own_threads:
        return _own_threads[ident] == process_id()
    return bool(_starting) and any(
        thread.ident == ident and process == process_id()
        for thread, process in _starting.copy().items()
    )


def emit_held_records() -> None:
    """Callers do this as they return, so that a record comes before the answer that it explains."""
    while _held_records:
        try:
            record = _held_records.popleft()
        except IndexError:  # another thread took it
            return
        logger.handle(record)


def _hold_record(record: logging.LogRecord) -> bool:
    """A handler is the user's code: it may block, or call a limiter."""
    if not on_own_thread():
        return True
    _held_records.append(record)
    if len(_held_records) == 1:
        with suppress(CannotStartThread):
            start_thread("log", _emit_if_no_caller_does)
    return False


def _emit_if_no_caller_does() -> None:
    del _own_threads[threading.get_ident()]  # nothing depends on this thread, so it may wait
    time.sleep(_HOLD_SECONDS)
    emit_held_records()


logger.addFilter(_hold_record)
