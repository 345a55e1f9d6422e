"""How much of each write's usage a shadow limit was spared, which no item shows."""

from contextlib import ExitStack, contextmanager
from unittest.mock import patch

from shardgate._bucket import refund
from shardgate._bucket.receipts import total_of
from shardgate_core import writes
from shardgate_core.state import Delta


class _RefundedUse(dict):
    """A refund's counters, with the `amounts` that they were made from."""


@contextmanager
def noting_spared(by_write_id):
    def noting(build):
        def build_and_note(*arguments):
            write = build(*arguments)
            delta = next(each for each in arguments if isinstance(each, Delta))
            amounts = getattr(delta.counters, "amounts", delta.tokens)
            by_write_id[write.id] = {key[1:]: n for key, n in amounts.items() if key[0] == "~"}
            return write

        return build_and_note

    credit = refund._credit

    def credit_with_amounts(bucket, image, receipts, counters, **options):
        counters = _RefundedUse(counters)
        counters.amounts = total_of(receipts)
        return credit(bucket, image, receipts, counters, **options)

    with ExitStack() as patches:
        patches.enter_context(patch.object(refund, "_credit", credit_with_amounts))
        for name in ("debit", "create", "rewrite", "refund"):
            patches.enter_context(patch.object(writes, name, noting(getattr(writes, name))))
        yield
