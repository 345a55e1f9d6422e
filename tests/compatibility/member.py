"""One process of a fleet, on whichever shardgate is imported. It obeys a line of JSON at a time."""

import faulthandler
import json
import os
import sys
import time
import types
from unittest import mock

import boto3

import shardgate
from shardgate import Admin, Limit, RateLimiter, RateLimitExceeded, ShardgateError
from shardgate_aggregator import handler

_LONGEST_ORDER_SECONDS = 90


class Member:
    """A limiter, an administrator and an aggregator, on a clock that each order sets."""

    def __init__(self):
        self.now = 0
        self._limiter = self._admin = self._lease = None
        self._session = boto3.Session()  # slow to make, so kept from test to test

    def source(self):
        return [shardgate.__file__, handler.__file__, sys.modules["shardgate_core"].__file__]

    def join(self, table, url, **options):
        """Start afresh on a table. It caches no refusal, so it sees others' refunds at once."""
        if self._limiter:
            self._limiter.close()
        common = {"endpoint_url": url, "clock": lambda: self.now, "timeout": 20}
        self._admin = Admin(table, session=self._session, **common)
        self._limiter = RateLimiter(
            table, session=self._session, rejection_cache_ttl=0, **common, **options
        )
        os.environ.update(SHARDGATE_TABLE=table, AWS_ENDPOINT_URL=url)

    def admin(self, method, *arguments, **options):
        """The result as text, which two releases can compare."""
        return repr(getattr(self._admin, method)(*arguments, **options))

    def set_limits(self, *limits, **scope):
        """Each limit is given as the Python that makes it."""
        self._admin.set_limits([eval(limit, {"Limit": Limit}) for limit in limits], **scope)

    def admitted(self, tries, amount=1, entity="e"):
        count = 0
        for _ in range(tries):
            try:
                self._lease = self._limiter.acquire(entity, "r", {"n": amount})
                count += 1
            except RateLimitExceeded:
                pass
        return count

    def lease(self, method, *arguments):
        """Change the last lease."""
        getattr(self._lease, method)(*arguments)

    def usage(self, entity="e"):
        return [row.consumed["n"] for row in self._admin.usage(entity)]

    def aggregate(self, records):
        frozen = types.SimpleNamespace(time=lambda: self.now, monotonic=time.monotonic)
        with mock.patch.object(handler, "time", frozen):
            return handler.lambda_handler({"Records": records}, None)["batchItemFailures"]


def main():
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # the aggregator prints its logs and metrics
    member = Member()
    for line in sys.stdin:
        faulthandler.dump_traceback_later(_LONGEST_ORDER_SECONDS, exit=True)
        member.now, method, arguments, options = json.loads(line)
        try:
            answer = {"result": getattr(member, method)(*arguments, **options)}
        except ShardgateError as error:
            answer = {"error": f"{type(error).__name__}: {error}"}
        faulthandler.cancel_dump_traceback_later()
        print(json.dumps(answer), file=answers)


if __name__ == "__main__":
    main()
