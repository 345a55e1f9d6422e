"""Freeing a request's slots from a thread or a cancelled task, with either limiter."""

import asyncio
from contextlib import suppress
from typing import Final

from asgiref.sync import async_to_sync, sync_to_async

from .. import Lease
from .._http.charged import Charged

_ending_tasks: Final[set[asyncio.Task[None]]] = set()  # the loop alone would not keep them


def end(charged: Charged) -> None:
    if isinstance(charged.lease, Lease):
        charged.end()
    elif charged.lease.has_slots:
        async_to_sync(charged.end_async)()


def end_after_blocking_code(charged: Charged) -> None:
    """The request's thread works on after a cancellation, which must not wait for it."""

    async def end_in_turn() -> None:
        try:
            with suppress(RuntimeError):  # the thread has gone
                await sync_to_async(lambda: None)()
        finally:
            await charged.end_async()

    if charged.lease.has_slots:
        _ending_tasks.add(task := asyncio.create_task(end_in_turn()))
        task.add_done_callback(_ending_tasks.discard)


async def end_after_cancellation(*charges: Charged) -> None:
    for charged in charges:
        end_after_blocking_code(charged)
    await asyncio.sleep(0)  # so that they queue while a blocking middleware still takes work
