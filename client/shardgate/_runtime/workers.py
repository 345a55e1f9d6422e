"""A transport that makes blocking calls on threads.

Nothing else can bound such a call: socket timeouts apply to each read, and not at all to name
look-ups or to a refresh of the credentials.
"""

import queue
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Protocol

from shardgate_core.effects import Call
from shardgate_core.replies import Outcome, Reply, exception_reply
from shardgate_core.scheduler import Deliver

from .process import process_id
from .threads import CannotStartThread, start_thread

TOO_LATE = Reply(Outcome.UNREACHABLE, {}, "the call could not be sent in time", is_local=True)

_Job = tuple[Call, Deliver]


class Client(Protocol):
    """A blocking way to DynamoDB, which any number of threads may use at once."""

    def perform(self, call: Call) -> Reply: ...

    def close(self) -> None:
        """Drop idle connections. It can still be used."""


class _Worker:
    def __init__(self) -> None:
        # One each: of several threads on one queue, two wake for every job.
        self.mailbox: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()


class Workers:
    """Its methods are for the owner's thread, to which `post` leads."""

    def __init__(
        self, client: Client, post: Callable[[Callable[[], object]], None], most_threads: int
    ) -> None:
        self._client = client
        self._post = post
        self._most_threads = most_threads
        self._process = process_id()
        self._workers: set[_Worker] = set()
        self._idle: list[_Worker] = []
        self._backlog: deque[_Job] = deque(maxlen=most_threads)  # older ones have timed out

    def send(self, call: Call, deliver: Deliver) -> None:
        if not self._idle and len(self._workers) < self._most_threads:
            try:
                self._hire()
            except CannotStartThread as error:
                if not self._workers:
                    failure = TOO_LATE._replace(detail=f"cannot start a thread: {error}")
                    self._post(partial(deliver, failure))
                    return
        if self._idle:
            self._idle.pop().mailbox.put((call, deliver))
        else:
            self._backlog.append((call, deliver))

    def dismiss(self) -> None:
        """Each thread ends after its call, if it has one. Later calls get new threads."""
        for worker in self._workers:
            worker.mailbox.put(None)
        self._workers, self._idle = set(), []
        self._backlog.clear()

    def _hire(self) -> None:
        worker = _Worker()
        start_thread("call", partial(self._work, worker))
        self._workers.add(worker)
        self._idle.append(worker)

    def _work(self, worker: _Worker) -> None:
        try:
            while (job := worker.mailbox.get()) and self._process == process_id():
                call, deliver = job
                self._tell_owner(partial(self._finish, worker, deliver, self._perform(call)))
                del job, call, deliver  # or an idle thread would keep them alive
        except BaseException:
            self._tell_owner(partial(self._forget, worker))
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

    def _finish(self, worker: _Worker, deliver: Deliver, reply: Reply) -> None:
        if worker in self._workers and self._backlog:
            worker.mailbox.put(self._backlog.popleft())
        elif worker in self._workers:
            self._idle.append(worker)
        deliver(reply)

    def _forget(self, worker: _Worker) -> None:
        self._workers.discard(worker)
        self._idle = [other for other in self._idle if other is not worker]
