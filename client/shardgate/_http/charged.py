"""A request that was admitted, from then until the last byte of its response."""

import asyncio
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Final

from .. import AsyncLease, Lease, ShardgateError
from . import requests

logger = logging.getLogger("shardgate")

# In a request's variables: what an outer layer, which sees every response, answers for inner ones.
UNANSWERED_KEY: Final = "shardgate.unanswered"


class Charged:
    """The blocking methods need a blocking lease. The others take either."""

    def __init__(
        self,
        lease: Lease | AsyncLease,
        refund_if: Callable[[int], bool] | None,
        legacy_headers: bool,
    ) -> None:
        self.lease = lease
        self._refund_if = refund_if
        self._legacy_headers = legacy_headers
        self._is_refund_due = False

    @property
    def awaits_status(self) -> bool:
        return self._refund_if is not None

    def headers(self) -> dict[str, str]:
        return self.lease.headers(legacy=self._legacy_headers)

    def leave_to_outer_layer(self, request: Any) -> bool:
        """For an integration that will not see the response. False if no other will either."""
        unanswered = requests.variables(request).get(UNANSWERED_KEY)
        if unanswered is not None:
            unanswered.insert(0, self)
        return unanswered is not None

    def answer(self, status: int) -> None:
        """Call it before the response starts, so that the client's next request finds a refund."""
        if self._refunds_at_once(status):
            self.end()

    async def answer_async(self, status: int) -> None:
        if self._refunds_at_once(status):
            await self.end_async()

    def end(self) -> None:
        """Make a refund that is due, and free the slots. Safe to repeat."""
        assert isinstance(self.lease, Lease)
        is_refund_due, self._is_refund_due = self._is_refund_due, False
        with _charge_standing_on_failure():
            self.lease.release() if is_refund_due else self.lease.finish()

    async def end_async(self) -> None:
        """It goes on even if this task is being cancelled."""
        if isinstance(self.lease, AsyncLease):
            is_refund_due, self._is_refund_due = self._is_refund_due, False
            with _charge_standing_on_failure():
                await (self.lease.release() if is_refund_due else self.lease.finish())
        elif self._is_refund_due or self.lease.has_slots:
            await asyncio.shield(asyncio.get_running_loop().run_in_executor(None, self.end))

    def _refunds_at_once(self, status: int) -> bool:
        """A refund frees slots too, so a request that holds any gets its refund at its end."""
        refund_if, self._refund_if = self._refund_if, None  # only the first status counts
        if refund_if:
            self._is_refund_due = bool(refund_if(status))
        return self._is_refund_due and not self.lease.has_slots


@contextmanager
def _charge_standing_on_failure() -> Iterator[None]:
    """The response is worth more than the refund, and slots lapse by themselves."""
    try:
        yield
    except ShardgateError as error:
        logger.warning("could not end a request's lease: %s", error)
