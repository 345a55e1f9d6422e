"""shardgate's own threads, which must never wait for a limiter or run a log handler.

A finalizer can fire on any thread. If it calls a limiter from one of these, the answer might
depend on the very thread that would be waiting for it.
"""

import _thread
import atexit
import logging
import queue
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
_MOST_RECORDS_PER_CALLER: Final = 2
_HOLD_SECONDS: Final = 0.1
_LAUNCH_SECONDS: Final = 0.05  # to hear of a failure; after that, the caller's timeout covers it

# A forked child gives the idents of its parent's threads to new ones, hence the process.
_own_threads: dict[int, ProcessId] = {}
_starting: dict[threading.Thread, ProcessId] = {}  # each holds up its starter
_held_records: deque[logging.LogRecord] = deque(maxlen=_MOST_HELD_RECORDS)
_emitting: set[int] = set()


class CannotStartThread(Exception):
    pass


def start_thread(name: str, work: Callable[[], object]) -> None:
    """A daemon, so that a call that hangs never holds up the interpreter's exit."""
    if sys.is_finalizing():  # it would never run
        raise CannotStartThread("the interpreter is shutting down")
    if on_own_thread():
        _start(name, work)
        return
    # An interrupt inside `Thread.start` can kill the new thread, or turn into another exception.
    # So a bare thread, which is one indivisible call to start, does that for the caller.
    failures: queue.SimpleQueue[CannotStartThread | None] = queue.SimpleQueue()

    def launch() -> None:
        try:
            _start(name, work)
            failures.put(None)
        except CannotStartThread as error:
            failures.put(error)

    try:
        _thread.start_new_thread(_as_own_thread, (launch,))
    except RuntimeError as error:
        if type(error) is not RuntimeError:  # an interrupt
            raise
        raise CannotStartThread(str(error)) from error
    with suppress(queue.Empty):
        if failure := failures.get(timeout=_LAUNCH_SECONDS):
            raise failure


def _start(name: str, work: Callable[[], object]) -> None:
    def run() -> None:
        del _starting[thread]
        work()

    thread = threading.Thread(
        target=_as_own_thread, args=[run], name=f"shardgate-{name}", daemon=True
    )
    _starting[thread] = process_id()
    try:
        thread.start()
    except (RuntimeError, OSError, MemoryError) as error:
        del _starting[thread]
        raise CannotStartThread(str(error)) from error


def _as_own_thread(work: Callable[[], object]) -> None:
    ident = threading.get_ident()
    _own_threads[ident] = process_id()
    try:
        work()
    finally:
        _own_threads.pop(ident, None)


def on_own_thread() -> bool:
    ident = threading.get_ident()
    if ident in _own_threads:
        return _own_threads[ident] == process_id()
    return bool(_starting) and any(
        thread.ident == ident and process == process_id()
        for thread, process in _starting.copy().items()
    )


def emit_held_records(most: int = _MOST_RECORDS_PER_CALLER) -> None:
    """Callers do this as they return, so that a record comes before the answer that it explains."""
    if not _held_records or (ident := threading.get_ident()) in _emitting:
        return  # a handler has called the limiter
    try:
        _emitting.add(ident)
        for _ in range(most):
            try:
                record = _held_records.popleft()
            except IndexError:
                return
            logger.handle(record)
    finally:
        _emitting.discard(ident)


def emit_all_held_records() -> None:
    if not on_own_thread():
        emit_held_records(most=_MOST_HELD_RECORDS)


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
    _emitting.discard(threading.get_ident())  # a fork may have left it there
    time.sleep(_HOLD_SECONDS)
    while _held_records:
        emit_all_held_records()


logger.addFilter(_hold_record)
atexit.register(emit_all_held_records)
