"""A transport that makes blocking calls on threads.

Nothing else can bound such a call: socket timeouts apply to each read, and not at all to name
look-ups or to a refresh of the credentials.
"""

import queue
import time
from collections.abc import Callable
from functools import partial
from typing import Protocol

from shardgate_core.effects import Call
from shardgate_core.replies import Outcome, Reply, exception_reply
from shardgate_core.scheduler import Deliver

from .process import process_id
from .threads import CannotStartThread, start_thread

TOO_LATE = Reply(Outcome.UNREACHABLE, {}, "the call could not be sent in time", is_local=True)

_Jobs = queue.SimpleQueue[tuple[Call, Deliver] | None]


class Client(Protocol):
    """A blocking way to DynamoDB, which any number of threads may use at once."""

    def perform(self, call: Call) -> Reply: ...

    def close(self) -> None:
        """Drop idle connections. It can still be used."""


class Workers:
    """Its methods are for the owner's thread, to which `post` leads."""

    def __init__(
        self, client: Client, post: Callable[[Callable[[], object]], None], most_threads: int
    ) -> None:
        self._client = client
        self._post = post
        self._most_threads = most_threads
        self._process = process_id()
        self._jobs: _Jobs = queue.SimpleQueue()
        self._threads = 0
        self._unfinished = 0

    def send(self, call: Call, deliver: Deliver) -> None:
        if self._threads <= self._unfinished and self._threads < self._most_threads:
            try:
                start_thread("call", partial(self._work, self._jobs))
                self._threads += 1
            except CannotStartThread as error:
                if not self._threads:
                    failure = TOO_LATE._replace(detail=f"cannot start a thread: {error}")
                    self._post(partial(deliver, failure))
                    return
        self._unfinished += 1
        self._jobs.put((call, deliver))

    def dismiss(self) -> None:
        """Each thread ends after its call, if it has one. Later calls get new threads."""
        for _ in range(self._threads):
            self._jobs.put(None)
        self._jobs, self._threads, self._unfinished = queue.SimpleQueue(), 0, 0

    def _work(self, jobs: _Jobs) -> None:
        try:
            while (job := jobs.get()) and self._process == process_id():
                call, deliver = job
                self._tell_owner(partial(self._finish, jobs, deliver, self._perform(call)))
                del job, call, deliver  # or an idle thread would keep them alive
        except BaseException:
            self._tell_owner(partial(self._count_lost_thread, jobs))
            raise

    def _perform(self, call: Call) -> Reply:
        if time.monotonic() >= call.deadline:
            return TOO_LATE
        try:
            return self._client.perform(call)
        except Exception as error:
            return exception_reply(error)

    def _tell_owner(self, job: Callable[[], object]) -> None:
        try:
            self._post(job)
        except CannotStartThread:
            return  # the owner had gone to rest, so no flow is waiting

    def _finish(self, jobs: _Jobs, deliver: Deliver, reply: Reply) -> None:
        if jobs is self._jobs:
            self._unfinished -= 1
        deliver(reply)

    def _count_lost_thread(self, jobs: _Jobs) -> None:
        if jobs is self._jobs:
            self._threads -= 1
            self._unfinished = max(0, self._unfinished - 1)
